"""Run as a script, in the loader's environment: `judge TARGET CHECKPOINT ...` saves each one's logits beside it.

Each is loaded in a forked process, since auto-round changes transformers' tables as it loads.
"""

import gc
import json
import os
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import numpy as np

SECONDS = 120
IN_MLX_VLM_ALONE = ("idefics3", "lfm2_vl", "smolvlm")


def in_transformers(folder, tokens):
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model, complaints = auto.from_pretrained(folder, device_map="cpu", output_loading_info=True)
    assert not any(complaints.values()), complaints
    with torch.no_grad():
        tokens = torch.tensor(tokens).long()
        model(input_ids=tokens[:1], use_cache=False)  # As users run it. compressed-tensors unpacks at this call.
        # In float32, so that rounding noise cannot hide a wrong layer or flip an expert.
        if config.quantization_config["quant_method"] == "compressed-tensors":
            model = auto.from_pretrained(folder, device_map="cpu")  # Not yet unpacked to 16 bits.
            with suppress(RuntimeError):  # A few layers are unpacked to 16 bits all the same.
                torch.nn.Module.float(model)(input_ids=tokens[:1], use_cache=False)
        return torch.nn.Module.float(model)(input_ids=tokens, use_cache=False).logits.float().numpy()


def in_mlx_lm(folder, tokens):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    if folder.parent.name in IN_MLX_VLM_ALONE:
        from mlx_vlm.utils import load_model

        (model := load_model(folder).language_model).set_dtype(mx.float32)
        return np.array(model(mx.array(tokens)).logits)
    model, _ = load_model(folder, strict=True)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(tokens)))


def in_llama_cpp(folder, tokens):
    from tests.support import llama_cpp

    os.environ["GGML_NO_BACKTRACE"] = "1"

    # llama.cpp decodes the file to float32 first, since with any other type it rounds activations.
    command = [llama_cpp.HOME / "bin/llama-quantize", "--allow-requantize", folder / "model.gguf", f"{folder}.gguf"]
    done = subprocess.run([*command, "F32", "1"], capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stderr[-300:]
    return np.stack([llama_cpp.evaluate(f"{folder}.gguf", own.tolist(), len(own)) for own in tokens])


def main(target, *folders):
    # Imported once, before the forks.
    if target in ("mlx", "gguf"):
        import transformers.models.auto.tokenization_auto
    else:
        import transformers.models.llama.modeling_llama

        __import__("auto_round.inference.convert_model" if target == "autoround" else "compressed_tensors")
    transformers.logging.set_verbosity_error()
    gc.freeze()
    for folder in map(Path, folders):
        if os.fork() == 0:
            signal.alarm(SECONDS)
            try:
                load = {"mlx": in_mlx_lm, "gguf": in_llama_cpp}.get(target, in_transformers)
                np.save(f"{folder}.loaded.npy", load(folder, np.load(f"{folder}.npz")["tokens"]))
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                place = f"{Path(frame.filename).name}:{frame.lineno}"
                Path(f"{folder}.error.json").write_text(json.dumps(f"{error!r}"[-400:] + f" [{place}]"))
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
