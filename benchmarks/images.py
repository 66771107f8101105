"""Does calibrating with images help a vision-language model on image chats?

Checkpoints of equal size are calibrated on chats with their images, on the same chats without them, and on the
model's own text. Each is measured as written, on held-out chats with images.
The script draws the images, and the model writes the answers.
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
import torch
from matplotlib import cbook, font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

import workbench as wb
from workbench.evaluation.measurement import Interval
from workbench.model.checkpoint_weights import CheckpointWeights
from workbench.model.divergence import Reference
from workbench.model.model import opened
from workbench.runtime.settings import Runtime
from workbench.text.documents import read_domains
from workbench.text.sequences import cut_sequences, split_sizes

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE = 512
ANSWER_TOKENS = 40  # With 64 for its image, a chat then about fills a sequence.
SEQ_LEN = 128
RECIPE = {"bits": 4, "group_size": 64, "extra_config": {}}

COLOURS = ("red", "blue", "green", "orange", "purple", "black", "brown", "pink", "gray", "gold", "teal")
GOODS = (
    "apples", "bread", "coffee", "paint", "tickets", "books", "rice", "shoes", "lamps", "tea", "bricks", "wool",
    "salt", "maps", "chairs", "soap", "honey", "nails", "paper", "cheese",
)  # fmt: skip
HEADINGS = ("Sales", "Stock", "Orders", "Prices", "Exports", "Returns", "Invoice", "Receipt", "Delivery", "Budget")
NOTICES = (
    "Closed on",
    "Sale ends",
    "Market every",
    "No parking on",
    "Fresh stock each",
    "Concert this",
    "Open late on",
)
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
OPENERS = ("", "Look closely. ", "I cannot see this. ", "Please help. ", "For my notes: ", "Be thorough. ")
REQUESTS = (
    "Describe this image in detail.", "What does this show? Explain fully.", "Write a long caption for this.",
    "List everything that you can see here.", "Describe the colours and the layout.", "Can you describe this image?",
)  # fmt: skip


def _font(chance: random.Random, size: int) -> ImageFont.FreeTypeFont:
    family = chance.choice(("DejaVu Sans", "DejaVu Serif", "DejaVu Sans Mono"))  # They come with matplotlib.
    return ImageFont.truetype(font_manager.findfont(family), size)


def _canvas(chance: random.Random) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (SIDE, SIDE), tuple(chance.randint(200, 255) for _ in range(3)))
    return image, ImageDraw.Draw(image)


def shapes(chance: random.Random) -> Image.Image:
    image, pen = _canvas(chance)
    for _ in range(chance.randint(1, 5)):
        circle, colour = (
            (chance.randint(90, 420), chance.randint(90, 420), chance.randint(30, 90)),
            chance.choice(COLOURS),
        )
        pen.regular_polygon(circle, chance.choice((3, 4, 6, 60)), chance.choice((0, 0, 30)), fill=colour)
    return image


def chart(chance: random.Random) -> Image.Image:
    figure = Figure(figsize=(SIDE / 100, SIDE / 100), layout="constrained")
    axes, count = figure.subplots(), chance.randint(3, 6)
    names, values = chance.sample(GOODS, count), [chance.randint(5, 95) for _ in range(count)]
    if (kind := chance.choice(("bar", "barh", "plot", "pie"))) == "pie":
        axes.pie(values, labels=names, autopct="%d%%")
    else:
        getattr(axes, kind)(names, values, color=chance.choice(COLOURS))
    axes.set_title(f"{chance.choice(HEADINGS)} in {chance.randint(1990, 2024)}", size=18)
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    return Image.frombytes("RGBA", size, pixels).convert("RGB")


def receipt(chance: random.Random) -> Image.Image:
    image, pen = _canvas(chance)
    font = _font(chance, 30)
    pen.text((40, 25), f"{chance.choice(HEADINGS)} {chance.randint(100, 9999)}", "black", _font(chance, 42))
    for line, name in enumerate(chance.sample(GOODS, chance.randint(3, 7))):
        pen.text((40, 110 + 52 * line), f"{chance.randint(1, 9)} x {name}", "black", font)
        pen.text((360, 110 + 52 * line), f"${chance.uniform(1, 90):.2f}", "black", font)
    return image


def sign(chance: random.Random) -> Image.Image:
    image, pen = _canvas(chance)
    pen.rounded_rectangle((25, 90, 487, 420), chance.randint(0, 60), chance.choice(COLOURS))
    lines = (chance.choice(GOODS).upper(), chance.choice(NOTICES), chance.choice(DAYS), f"{chance.randint(1, 12)} pm")
    pen.multiline_text((256, 256), "\n".join(lines), "white", _font(chance, 44), "mm", 16, "center")
    return image.rotate(chance.uniform(-8, 8), Image.Resampling.BICUBIC, fillcolor="white")


def landscape(chance: random.Random) -> Image.Image:
    image, pen = _canvas(chance)
    horizon = chance.randint(260, 380)
    pen.rectangle((0, 0, SIDE, horizon), chance.choice(("skyblue", "midnightblue", "salmon", "lightgray")))
    pen.circle((chance.randint(50, 460), chance.randint(40, 120)), 36, chance.choice(("yellow", "white")))
    pen.rectangle((0, horizon, SIDE, SIDE), chance.choice(("forestgreen", "khaki", "snow", "olive")))
    for x in chance.sample(range(10, 420, 100), chance.randint(2, 4)):
        top = horizon - chance.randint(50, 110)
        if chance.random() < 0.5:  # A house, or else a tree.
            pen.rectangle((x, top, x + 85, horizon + 20), chance.choice(COLOURS))
            pen.polygon((x - 8, top, x + 93, top, x + 42, top - 50), "darkred")
            pen.rectangle((x + 30, horizon - 25, x + 55, horizon + 20), "white")
        else:
            pen.rectangle((x + 34, top, x + 50, horizon + 20), "saddlebrown")
            pen.circle((x + 42, top), 45, "darkgreen")
    return image


def photograph(chance: random.Random) -> Image.Image:
    """A crop of the U.S. Navy's portrait of Grace Hopper, from matplotlib's sample data."""
    image = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    side = chance.randint(260, 500)
    left, top = chance.randint(0, image.width - side), chance.randint(0, image.height - side)
    image = image.crop((left, top, left + side, top + side)).resize((SIDE, SIDE))
    return ImageOps.mirror(image) if chance.random() < 0.5 else image


DRAWN = (shapes, chart, receipt, sign, landscape)


@torch.no_grad()
def write_chats(name: str, processor: AutoProcessor, kinds: list, seed: int, file: Path) -> None:
    chance, rows = random.Random(seed), []
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(seed)
    for start in range(0, len(kinds), 8):
        images = [kind(chance) for kind in kinds[start : start + 8]]
        questions = [chance.choice(OPENERS) + chance.choice(REQUESTS) for _ in images]
        turns = [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": x}]}] for x in questions]
        texts = processor.apply_chat_template(turns, add_generation_prompt=True)
        inputs = processor(
            text=texts, images=[[x] for x in images], padding=True, padding_side="left", return_tensors="pt"
        )
        tokens = model.generate(**inputs, do_sample=True, min_new_tokens=ANSWER_TOKENS, max_new_tokens=ANSWER_TOKENS)
        answers = processor.batch_decode(tokens[:, -ANSWER_TOKENS:], skip_special_tokens=True)
        for image, question, answer in zip(images, questions, answers, strict=True):
            image.save(file.parent / (saved := f"{file.stem}-{len(rows)}.png"))
            rows.append(
                {"image": saved, "question": question, "answer": answer.strip(), "type": kinds[len(rows)].__name__}
            )
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def calibrate(name: str, processor: AutoProcessor, chats: Path, samples: int, out: Path) -> dict[str, Path]:
    rows = [json.loads(line) for line in chats.read_text(encoding="utf-8").splitlines()]
    words = [{key: row[key] for key in ("question", "answer")} for row in rows]
    # An image takes 55% of a sequence, so as much text fills fewer sequences without them.
    arms = {"with": (chats, samples), "without": (words, round(0.45 * samples)), "own": (None, samples)}
    for arm, (text, sequences) in arms.items():
        if not (out / arm).exists():
            options = {"tokenizer": processor, "text": text, "samples": sequences, "seq_len": SEQ_LEN}
            wb.quantize(name, RECIPE, out / arm, rounding="gptq", **options)
    return {arm: out / arm for arm in arms}


def measure(name: str, processor: AutoProcessor, chats: Path, count: int, checkpoints: dict[str, Path]) -> None:
    with opened(name, processor, Runtime.of("auto")) as model:
        sequences = cut_sequences(read_domains(chats), model.tokenizer, count, SEQ_LEN, 0, processor=model.processor)
        print(f"{sum(map(len, sequences.images))} held-out images, {sequences.counted.sum()} tokens of text")
        reference, kl = Reference(model.runner, sequences), dict[str, np.ndarray]()
        for arm, folder in checkpoints.items():
            written = CheckpointWeights(folder, model)
            kl[arm] = reference.compare(written).kl.mean(1)
            own, loss = Interval.of(kl[arm]), Interval.of(kl[arm] - kl["with"])
            print(
                f"{arm:8} {written.files.nbytes:,} bytes, KL {own.mean:.4f} ({own.low:.4f} to {own.high:.4f}), "
                f"minus that with images {loss.mean:+.4f} ({loss.low:+.4f} to {loss.high:+.4f}), "
                f"higher in {(kl[arm] > kl['with']).sum()} of {len(sequences)} sequences",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=24, help="calibration sequences, of one image each")
    parser.add_argument("--sequences", type=int, default=24, help="held-out chats")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks/images"))
    options = parser.parse_args()
    out = options.out / f"{options.samples}-{options.sequences}"  # What is there already is kept.
    out.mkdir(parents=True, exist_ok=True)
    processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)
    for file, kinds, count, seed in (
        (out / "calibration.jsonl", DRAWN, sum(split_sizes(options.samples).values()), 0),
        (out / "held-out.jsonl", (*DRAWN, photograph), options.sequences, 1),
    ):
        if not file.exists():
            write_chats(MODEL, processor, [kinds[number % len(kinds)] for number in range(count)], seed, file)
    checkpoints = calibrate(MODEL, processor, out / "calibration.jsonl", options.samples, out)
    measure(MODEL, processor, out / "held-out.jsonl", options.sequences, checkpoints)


if __name__ == "__main__":
    main()
