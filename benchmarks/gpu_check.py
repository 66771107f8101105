"""Compare CUDA with the CPU on small models, then time it on a random model of Llama-8B's shape.

Needs no network, about 40 GB of GPU memory to run resident, and 35 GB of disk. Exits with 1 if a check fails.
`--device cpu --blocks 1 --shrink 16` rehearses the script itself on a machine without a GPU.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

import workbench as wb
from workbench.runtime.devices import choose_device

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import tiny

W4 = {"bits": 4, "group_size": 64, "extra_config": {}}


def agreement(model: Path, device: str, folder: Path) -> Iterator[tuple[str, float, float]]:
    """What was compared, how far it is from the CPU's result, and how far it may be."""

    def analysis(where: str, dtype: str, **options: Any) -> Any:
        os.environ["WORKBENCH_DTYPE"] = dtype
        return wb.analyze(model, tiny.TEXT, 8, 32, where, cache=False, **options)

    def gap(found: Any) -> float:
        expected, scores = (table.to_frame()["kl"].to_numpy() for table in (reference, found))
        return float(np.abs(scores - expected).sum() / expected.sum())

    reference = analysis("cpu", "float32")
    yield "scores, bfloat16", gap(analysis(device, "bfloat16")), 0.25
    yield "scores, streamed", gap(analysis(device, "float32", max_memory="1kB")), 0.01
    on_device = analysis(device, "float32")
    yield "scores, float32", gap(on_device), 0.01
    written, kl = {}, {}
    for side, where, found in (("cpu", "cpu", reference), ("device", device, on_device)):
        os.environ["WORKBENCH_CACHE"] = str(folder / f"cache-{side}")
        plain = wb.quantize(model, W4, folder / side, device=where).path
        written[side] = np.fromfile(plain / "model.safetensors", np.uint8)
        fitted = wb.quantize(model, W4, folder / side, rounding="gptq", sensitivity=found, device=where)
        kl[side] = wb.evaluate(model, fitted, sensitivity=found, baselines=False, device=where).kl
    yield "share of rtn bytes", float(np.mean(written["cpu"] != written["device"])), 1e-4
    yield "KL after gptq", abs(kl["device"] / kl["cpu"] - 1), 0.15
    del os.environ["WORKBENCH_DTYPE"]


def random_llama(folder: Path, blocks: int, shrink: int, device: str) -> Path:
    hidden, width, shared, vocabulary = 4096 // shrink, 14336 // shrink, max(128, 1024 // shrink), 128256 // shrink
    shapes = {"self_attn.q_proj": (hidden, hidden), "self_attn.o_proj": (hidden, hidden)}
    shapes |= {f"self_attn.{name}_proj": (shared, hidden) for name in "kv"}
    shapes |= {"mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden), "mlp.down_proj": (hidden, width)}
    shapes |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
    shards = [{f"model.layers.{block}.{name}": shape for name, shape in shapes.items()} for block in range(blocks)]
    shards += [{"model.embed_tokens": (vocabulary, hidden), "lm_head": (vocabulary, hidden), "model.norm": (hidden,)}]
    tiny.tokenizer().save_pretrained(folder)
    for number, shard in enumerate(shards):
        drawn = {name: 0.02 * torch.randn(shape, device=device) + (len(shape) == 1) for name, shape in shard.items()}
        save_file({f"{name}.weight": t.bfloat16().cpu() for name, t in drawn.items()}, folder / f"{number}.safetensors")
    config = {"model_type": "llama", "hidden_size": hidden, "intermediate_size": width, "vocab_size": vocabulary}
    config |= {"num_attention_heads": hidden // 128, "num_key_value_heads": shared // 128, "num_hidden_layers": blocks}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    return folder


def timed(label: str, device: str, work: Callable[[], Any]) -> Any:
    on_gpu, began = device.startswith("cuda"), time.perf_counter()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    result = work()
    peak = f", {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB on the GPU" if on_gpu else ""
    print(f"{label}: {time.perf_counter() - began:.1f} s{peak}", flush=True)
    return result


def timings(model: Path, device: str, folder: Path) -> None:
    def analyze(**options: Any) -> Any:
        return wb.analyze(model, tiny.TEXT * 4, 16, 256, device, cache=False, **options)

    timed("analysis, first time (with hashing the files)", device, analyze)
    found = timed("analysis of 16 x 256 tokens, 4 and 8 bits in three group sizes", device, analyze)
    timed("the same, streamed", device, lambda: analyze(max_memory="12GB"))
    timed("core, rtn", device, lambda: wb.quantize(model, "w4a16", folder / "written", device=device))
    options = {"rounding": "gptq", "sensitivity": found, "device": device}
    timed("gptq and core", device, lambda: wb.quantize(model, "w4a16", folder / "written", **options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--shrink", type=int, default=1, choices=(1, 2, 4, 8, 16), help="divides every width")
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    try:
        device = str(choose_device(args.device))
    except wb.WorkbenchError as error:
        sys.exit(f"error: {error}")
    print(torch.cuda.get_device_name(device) if device.startswith("cuda") else device, "torch", torch.__version__)
    args.out.mkdir(exist_ok=True)
    failed = False
    with tempfile.TemporaryDirectory(dir=args.out) as name:
        folder = Path(name)
        os.environ["WORKBENCH_CACHE"] = str(folder / "cache")
        for family in ("llama", "qwen3_moe"):
            for label, gap, limit in agreement(tiny.build(family, folder / family), device, folder):
                failed |= not gap <= limit
                print(f"{'ok' if gap <= limit else 'FAILED':<7}{family}, {label}: {gap:.1e} (limit {limit:g})")
        timings(random_llama(folder / "large", args.blocks, args.shrink, device), device, folder)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
