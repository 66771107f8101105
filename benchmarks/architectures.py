"""Take a real mixture of experts, vision-language model or Conv1D model through `run`, then into transformers."""

import json
import sys
from pathlib import Path

from shared import measure, parser
from texts import WIKI_VALID, Texts

import workbench as wb

MODELS = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "gpt2": "openai-community/gpt2",
}


def describe_image(checkpoint: Path) -> str:
    import torch
    import transformers
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (384, 384), "white")
    ImageDraw.Draw(image).ellipse((70, 70, 314, 314), fill="red")
    processor = transformers.AutoProcessor.from_pretrained(checkpoint, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint, device_map="cpu")
    torch.nn.Module.float(model)  # bfloat16 is slow on most CPUs.
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this image."}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], return_tensors="pt")
    answer = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(answer, skip_special_tokens=True)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("name", choices=MODELS)
    args = options.parse_args()
    model, out = MODELS[args.name], args.out / args.name
    if not (out / "report.json").exists():
        wb.run(model, "5.3bpw", out=out, text=Texts(args.data, args.out).file(WIKI_VALID))
    report = wb.Report.load(out / "report.json")
    print(f"{report!r}\n{report.results[0].bytes:,} of {report.recipe.provenance['budget_bytes']:,} bytes", flush=True)
    loader = Path(__file__).parents[1] / "tests" / "support" / "real_loader.py"
    print(
        "In transformers:",
        json.loads(measure(sys.executable, loader, model, report.checkpoint).output.splitlines()[-1]),
    )
    if args.name == "smolvlm":
        print("A red disc on white:", describe_image(report.checkpoint))


if __name__ == "__main__":
    main()
