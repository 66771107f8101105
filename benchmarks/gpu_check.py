"""Check a GPU against the CPU, and time the default run on a random model of Llama-8B's width beside the rehearsal.

Needs no network, 24 GB of GPU memory and 30 GB of disk. Each part prints as it goes. Exits with 1 if a check fails.
`--device cpu --blocks 1 --shrink 16` tries the script itself on a machine without a GPU.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import shapes
import torch
from shapes import tiny

import workbench as wb
from tests.support import gguf_models
from tests.support.layers import GRIDS, most_unlike_rows, unlike_rows
from workbench.model.runner import Runner
from workbench.runtime.devices import choose_device
from workbench.runtime.settings import Runtime
from workbench.schemes.grids import TORCH
from workbench.schemes.kernels import kernels_for, require_reference_results
from workbench.targets import TARGETS
from workbench.util.console import Table

W4 = {"bits": 4, "group_size": 64, "extra_config": {}}
Gaps = Iterator[
    tuple[str, float, float]
]  # What was compared, how far it is from the CPU's result, and how far it may be.


def kernels(device: str, _: Path) -> Gaps:
    compiled = kernels_for(torch.device(device))
    yield f"{compiled.name}'s kernels are in use", float(compiled is TORCH), 0
    for grid in GRIDS:  # Each raises if it differs.
        require_reference_results(compiled, torch.device(device), [grid], (3, 300, 320))
        yield (
            f"rows of {grid.scheme.label} unlike the reference's",
            unlike_rows(compiled, grid, device=device),
            most_unlike_rows(grid),
        )


def targets(device: str, folder: Path) -> Gaps:
    for target in TARGETS:
        model = (
            gguf_models.build("llama", folder / target) if target == "gguf" else tiny.build("llama", folder / target)
        )
        kl = {}
        for where in dict.fromkeys(("cpu", device)):
            os.environ["WORKBENCH_CACHE"] = str(folder / f"cache-{target}-{len(kl)}")
            options = {"text": tiny.TEXT, "samples": 16, "seq_len": 32, "trials": 2, "target": target, "device": where}
            kl[where] = wb.run(model, "7bpw", out=folder / f"run-{target}-{len(kl)}", **options).kl
        yield f"KL of a run for {target}", abs(kl[device] / kl["cpu"] - 1), 0.3


def recovery(device: str, folder: Path) -> Gaps:
    """The plan is told of more memory than there is. A CPU is made to fail as a GPU would."""
    model = shapes.drawn(folder / "model", shrunk(*((2, 16) if device == "cpu" else (8, 4))), device)
    analyze = partial(wb.analyze, model, tiny.TEXT * 8, 32, 256, device, cache=False, max_memory="70GB")
    expected, plans, start = analyze().to_frame()["kl"], set(), Runner.start

    def watching(runner: Runner, sequences: Any) -> Any:
        plans.add(runner.plan)
        if device == "cpu" and len(sequences) > 1:
            raise torch.OutOfMemoryError
        return start(runner, sequences)

    with mock.patch.object(Runner, "start", watching), limited_to(device, 1_000_000_000):
        found = analyze().to_frame()["kl"]
    yield "memory ran out", float(len(plans) < 2), 0
    yield "scores after running out", float((found - expected).abs().sum() / expected.sum()), 0.1


@contextmanager
def limited_to(device: str, size: int) -> Iterator[None]:
    def allow(share: Callable[[int], float]) -> None:
        if device != "cpu":
            torch.cuda.empty_cache()
            index = torch.device(device).index or 0
            torch.cuda.set_per_process_memory_fraction(share(torch.cuda.mem_get_info(index)[1]), index)

    allow(lambda total: size / total)
    try:
        yield
    finally:
        allow(lambda _: 1.0)


def agreement(family: str, device: str, folder: Path) -> Gaps:
    model = tiny.build(family, folder / "model")

    def analysis(where: str, dtype: str, **options: Any) -> Any:
        os.environ["WORKBENCH_DTYPE"] = dtype
        return wb.analyze(model, tiny.TEXT, 8, 32, where, cache=False, **options)

    def gap(found: Any) -> float:
        expected, scores = (table.to_frame()["kl"].to_numpy() for table in (reference, found))
        return float(np.abs(scores - expected).sum() / expected.sum())

    reference = analysis("cpu", "float32")
    yield f"{family}: scores, bfloat16", gap(analysis(device, "bfloat16")), 0.25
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


def sampling(device: str, folder: Path) -> Gaps:
    """Each token is drawn by the same chances, so the texts part only where rounding moves a draw."""
    model, texts = tiny.build("llama", folder / "model"), []
    for where, dtype in (("cpu", "float32"), (device, "float32"), (device, "bfloat16")):
        os.environ |= {"WORKBENCH_DTYPE": dtype, "WORKBENCH_CACHE": str(folder / f"cache-{len(texts)}")}
        texts.append(wb.analyze(model, samples=16, seq_len=64, device=where))
    tokens = [own.text["calibration"].tokens for own in texts]
    yield "sampled tokens unlike the CPU's, float32", float(np.mean(tokens[0] != tokens[1])), 0.15
    # In bfloat16 they part early. Corrupt attention would show as text that the model itself finds unlikely.
    losses = [np.mean(wb.evaluate(model, W4, own, baselines=False, device="cpu").source.loss) for own in texts[::2]]
    yield "the CPU's loss on text sampled in bfloat16", abs(float(losses[1] / losses[0]) - 1), 0.05


def shrunk(blocks: int, shrink: int) -> dict:
    config = shapes.config_of("Llama-8B", num_hidden_layers=blocks)
    widths = ("hidden_size", "intermediate_size", "vocab_size", "num_attention_heads", "num_key_value_heads")
    return config | {key: max(1, config[key] // shrink) for key in widths}


def timings(config: dict, device: str, folder: Path, samples: int | None) -> None:
    """The stages are told apart by their progress bars."""
    model, on_gpu = shapes.drawn(folder / "model", config, device), device.startswith("cuda")
    seconds, peaks, progress = Counter[str](), Counter[str](), Runtime.progress

    @contextmanager
    def timing(runtime: Runtime, label: str, *rest: Any) -> Iterator[Any]:
        began = time.perf_counter()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        with progress(runtime, label, *rest) as bar:
            yield bar
        seconds[label] += time.perf_counter() - began
        peaks[label] = max(peaks[label], torch.cuda.max_memory_allocated(device) if on_gpu else 0)
        print(f"{label}: {seconds[label]:.0f} s, {peaks[label] / 1e9:.1f} GB", flush=True)

    began = time.perf_counter()
    with mock.patch.object(Runtime, "progress", timing):
        wb.run(model, "5.3bpw", out=folder / "run", device=device, samples=samples)
    whole, began = time.perf_counter() - began, time.perf_counter()
    wb.analyze(model, tiny.TEXT * 4, 16, 256, device, cache=False)
    short = time.perf_counter() - began

    import gpu_rehearsal as rehearsal

    job, modelled = rehearsal.rehearse(config, torch.cuda.mem_get_info(device)[1] if on_gpu else "24GB")
    stages = {"Generating text": rehearsal.SAMPLING, "Measuring sensitivity": rehearsal.PROBE}
    stages |= {"Scoring schemes": rehearsal.SCORING, "Rounding (gptq)": rehearsal.ROUNDING}
    rows = []
    for label in seconds:
        own = modelled.get(stages.get(label, ""))
        theirs = (f"{own.seconds:.0f}", f"{own.peak_bytes / 1e9:.1f}") if own else ("", "")
        rows.append((label, f"{seconds[label]:.0f}", theirs[0], f"{peaks[label] / 1e9:.1f}", theirs[1]))
    rows.append(("the whole run", f"{whole:.0f}", f"{rehearsal.run_seconds(job, modelled):.0f}", "", ""))
    short_modelled = modelled[rehearsal.SHORT_PROBE].seconds + modelled[rehearsal.SCORING].seconds
    rows.append(("analysis of 16 x 256 tokens", f"{short:.0f}", f"{short_modelled:.0f}", "", ""))
    print(Table(("", "measured s", "modelled s (H100)", "measured GB", "modelled GB"), rows))


PARTS: dict[str, list[Callable[[str, Path], Gaps]]] = {
    "kernels": [kernels],
    "agreement": [partial(agreement, "llama"), partial(agreement, "qwen3_moe"), sampling],
    "targets": [targets],
    "recovery": [recovery],
}
TIMING = "timing"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: {' '.join(PARTS)} {TIMING}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--blocks", type=int, default=8, help="of the timed model, where 32 needs 60 GB of disk; 0 leaves it out"
    )
    parser.add_argument("--shrink", type=int, default=1, choices=(1, 2, 4, 8, 16), help="divides every width")
    parser.add_argument("--samples", type=int, help="for the timed run")
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    if unknown := set(parts := args.parts or [*PARTS, TIMING]) - {*PARTS, TIMING}:
        parser.error(f"there is no part {unknown.pop()}")
    try:
        device = str(choose_device(args.device))
    except wb.WorkbenchError as error:
        sys.exit(f"error: {error}")
    print(torch.cuda.get_device_name(device) if device.startswith("cuda") else device, "torch", torch.__version__)
    args.out.mkdir(exist_ok=True)
    failed = False

    @contextmanager
    def scratch() -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=args.out) as name, mock.patch.dict(os.environ):
            os.environ |= {"WORKBENCH_CACHE": str(Path(name, "cache")), "WORKBENCH_PROGRESS": "0"}
            yield Path(name)

    for check in (check for part in parts for check in PARTS.get(part, ())):
        try:
            with scratch() as folder:
                for label, gap, limit in check(device, folder):
                    failed |= not gap <= limit
                    print(f"{'ok' if gap <= limit else 'FAILED':<7}{label}: {gap:.1e} (limit {limit:g})", flush=True)
        except Exception:  # A GPU is seldom at hand, so the other checks still run.
            failed = True
            traceback.print_exc()
    if args.blocks and TIMING in parts:
        with scratch() as folder:
            timings(shrunk(args.blocks, args.shrink), device, folder, args.samples)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
