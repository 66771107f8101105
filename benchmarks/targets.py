"""One analysis for every written target, and our MLX recipes against `mlx_lm.convert`'s at no more bytes.

`make benchmark-targets` installs mlx-lm first. Every checkpoint is scored on the windows of quality.py.
Finished entrants are kept under --out; delete a folder to run that one again.
"""

import json
import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
from quality import BUDGET, WINDOWS, Scorer
from shared import domain_files, measure, parser

import workbench as wb
from workbench.checkpoint.opening import open_source
from workbench.evaluation.report import Interval
from workbench.util.console import table

MLX_PYTHON = Path(__file__).parents[1] / ".venv-mlx/bin/python"
PEERS = {"mlx_lm-uniform-4": (), "mlx_lm-mixed_4_6": ("--quant-predicate", "mixed_4_6")}
ROUNDINGS = ("rtn", "gptq")
AT_ONE_BUDGET = {
    "autoround": {"target": "autoround"},
    "mlx": {"target": "mlx"},
    "compressed-tensors": {"target": "compressed-tensors"},
    "modelopt": {"target": "modelopt"},
    "modelopt-8.9": {"target": "modelopt", "capability": 8.9},
    "modelopt-a4": {"target": "modelopt", "capability": 8.9, "act_bits": 4},
}


def written_bytes(checkpoint: Path) -> int:
    return sum(file.stat().st_size for file in checkpoint.rglob("*.safetensors"))


def convert(model: str, options: tuple[str, ...], checkpoint: Path) -> dict:
    source = open_source(model)
    for file in (*source.shards.files, *source.side_files):
        source.repository.fetch(file)
    paths = ("--hf-path", source.repository.folder, "--mlx-path", checkpoint)
    measure(MLX_PYTHON, "-m", "mlx_lm", "convert", *paths, "--quantize", *options)
    return {}


def ours(analysis: Callable[[], wb.Sensitivity], budget: int | Path, checkpoint: Path, **options: object) -> dict:
    """`budget` is a number of bytes, or the checkpoint whose size it is."""
    limit = budget if isinstance(budget, int) else written_bytes(budget)
    found = wb.search(analysis(), limit, trials=0, **options)
    wb.quantize(found.sensitivity.location, found.recipe, checkpoint, sensitivity=found.sensitivity)
    return {"budget": limit, "predicted_kl": found.predicted_kl}


def report(results: dict[str, dict], domains: np.ndarray) -> str:
    names, rows, gains = list(dict.fromkeys(domains)), [], []
    for name, result in results.items():
        kl = [np.array(result["kl"])[domains == domain].mean() for domain in names]
        filled = f"{result['bytes'] / result['budget']:.2%}" if "budget" in result else ""
        predicted = f"{result['predicted_kl']:.4f}" if "predicted_kl" in result else ""
        rows.append((name, f"{result['bytes']:,}", filled, *(f"{x:.4f}" for x in (*kl, np.mean(kl))), predicted))
    for name, peer in ((f"ours-{rounding}-at-{peer}", peer) for peer in PEERS for rounding in ROUNDINGS):
        if name in results:
            gain = Interval.of(np.array(results[peer]["kl"]) - results[name]["kl"])
            gains.append((name, "{:+.4f} [{:+.4f}, {:+.4f}]".format(*gain)))
    measured = table(("entrant", "bytes", "of budget", *names, "mean", "predicted"), rows)
    return f"{measured}\n\n{table(('entrant', 'gain in KL over the peer [95%, paired]'), gains)}"


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--sensitivity", type=Path, help="default: analyze the model's own text")
    args = options.parse_args()
    out = args.out / "targets"
    analysis = cache(lambda: wb.Sensitivity.load(args.sensitivity) if args.sensitivity else wb.analyze(args.model))
    entrants: dict[str, Callable[[Path], dict]] = {}
    for peer, flags in PEERS.items():
        entrants[peer] = partial(convert, args.model, flags)
        for rounding in ROUNDINGS:
            rival = out / peer / "checkpoint"
            entrants[f"ours-{rounding}-at-{peer}"] = partial(ours, analysis, rival, target="mlx", rounding=rounding)
    entrants |= {
        name: partial(ours, analysis, BUDGET, rounding="rtn", **rules) for name, rules in AT_ONE_BUDGET.items()
    }
    scorer, results = Scorer(args.model, domain_files(args.data, out), WINDOWS), {}
    for name, write in entrants.items():
        saved, checkpoint = out / name / "result.json", out / name / "checkpoint"
        if not saved.exists():
            shutil.rmtree(saved.parent, ignore_errors=True)
            facts = write(checkpoint) | scorer.score(checkpoint) | {"bytes": written_bytes(checkpoint)}
            saved.write_text(json.dumps(facts))
        results[name] = json.loads(saved.read_text())
    print(report(results, scorer.domains))


if __name__ == "__main__":
    main()
