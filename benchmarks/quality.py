"""Size against held-out KL, with time and peak memory: ours, uniform widths and AutoRound's AutoScheme.

Every entrant writes a checkpoint in its own processes, and every checkpoint is scored on the same windows.
Finished entrants are kept under --out; delete a folder to run that one again. Name entrants to run only those.
"""

import json
import shutil
import sys
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from shared import Measured, domain_files, last_json, measure, parser

from workbench.evaluation.report import Interval
from workbench.model.checkpoint_weights import CheckpointWeights
from workbench.model.divergence import Reference
from workbench.model.model import Model, ModelReference
from workbench.runtime.settings import Runtime
from workbench.searching.search import DEFAULT_TRIALS
from workbench.targets.sizes import Sizer
from workbench.text.documents import read_domains
from workbench.text.windows import Windows, cut_windows
from workbench.util.console import table

BUDGET, BUDGET_BPW, UNIFORM_4_BPW = 127_300_000, 5.31, 4.3125
WIDE, WIDEST = "3,4,5,6,8,16", "2,3,4,5,6,8,16"
WINDOWS = 12
SLOW = "autoscheme-tuned"
# (entrant, the one that it should beat)
PAIRS = [
    ("ours-wide-4.31", "uniform-4-gptq"),
    ("ours-wide-4.31-g64", "uniform-4-gptq"),
    ("ours", "ours-trial-0"),
    ("ours-wide", "ours-wide-trial-0"),
    ("ours-wide-3.5", "ours-wide-3.5-trial-0"),
    ("ours", SLOW),
    ("ours-defaults", "autoscheme"),
]


class Entrants:
    """Each method writes `folder/checkpoint` and returns what it measured; nothing, if it reused earlier work."""

    def __init__(self, model: str, data: Path, out: Path) -> None:
        self.model, self.text, self.out = model, data / "wiki.valid.raw", out

    def all(self) -> dict[str, Callable[[Path], list[Measured]]]:
        return {
            "ours-defaults": self.defaults,
            "ours": self.timed,
            "ours-wide": partial(self.ours, BUDGET, WIDE),
            "ours-wide-4.31": partial(self.ours, f"{UNIFORM_4_BPW}bpw", WIDE, groups="32,64,128,-1"),
            "ours-wide-4.31-g64": partial(self.ours, f"{UNIFORM_4_BPW}bpw", WIDE, trials=1),
            "ours-wide-3.5": partial(self.ours, "3.5bpw", WIDEST),
            **{f"{name}-trial-0": partial(self.trial_0, name) for name in ("ours", "ours-wide", "ours-wide-3.5")},
            "uniform-4-gptq": partial(self.uniform, 4, "gptq"),
            **{f"uniform-{bits}-rtn": partial(self.uniform, bits, "rtn") for bits in (4, 5, 8)},
            "autoscheme": partial(self.peer, "4,8", "optimised"),
            "autoscheme-wide": partial(self.peer, "3,4,5,6,8", "optimised"),
            SLOW: partial(self.peer, "4,8", "tuned"),
        }

    def _workbench(self, cache: Path, *arguments: object) -> Measured:
        return measure(sys.executable, "-m", "workbench", *arguments, env={"WORKBENCH_CACHE": str(cache / "cache")})

    def _analyze(self, folder: Path) -> Measured:
        options = ("--text", self.text, "--samples", 64, "--group-sizes", 64, "--out", folder / "sensitivity.npz")
        return self._workbench(folder, "analyze", self.model, *options)

    @cached_property
    def _shared(self) -> Path:
        """An analysis and a cache for the entrants that are not timed."""
        if not (self.out / "shared" / "sensitivity.npz").exists():
            self._analyze(self.out / "shared")
        return self.out / "shared"

    def _search_and_write(self, home: Path, folder: Path, *options: object) -> list[Measured]:
        file, recipe = home / "sensitivity.npz", folder / "recipe.json"
        options += ("--storage", folder / "study.db", "--out", recipe)
        writing = ("--recipe", recipe, "--sensitivity", file, "--out", folder / "checkpoint")
        return [
            self._workbench(home, "search", file, *options),
            self._workbench(home, "quantize", self.model, *writing),
        ]

    def defaults(self, folder: Path) -> list[Measured]:
        """The demo. Its time includes the evaluation."""
        return [self._workbench(folder, "run", self.model, "--budget", BUDGET, "--out", folder)]

    def timed(self, folder: Path) -> list[Measured]:
        return [self._analyze(folder), *self._search_and_write(folder, folder, "--budget", BUDGET, "--group-sizes", 64)]

    def ours(
        self, budget: object, bits: str, folder: Path, trials: int = DEFAULT_TRIALS, groups: str = "64"
    ) -> list[Measured]:
        options = ("--budget", budget, "--bits", bits, "--group-sizes", groups, "--trials", trials)
        self._search_and_write(self._shared, folder, *options)
        return []

    def trial_0(self, entrant: str, folder: Path) -> list[Measured]:
        """The plain knapsack at the size and with the menu of a finished entrant."""
        facts = json.loads((self.out / entrant / "recipe.json").read_text())["provenance"]
        return self.ours(facts["budget"], ",".join(map(str, facts["bits"])), folder, trials=1)

    def uniform(self, bits: int, rounding: str, folder: Path) -> list[Measured]:
        config = folder / "config.json"
        config.write_text(json.dumps({"quant_method": "auto-round", "bits": bits, "group_size": 64}))
        options = ["--recipe", config, "--rounding", rounding, "--out", folder / "checkpoint"]
        if rounding == "rtn":
            return [self._workbench(folder, "quantize", self.model, *options)]
        self._workbench(
            self._shared, "quantize", self.model, *options, "--sensitivity", self._shared / "sensitivity.npz"
        )
        return []

    def peer(self, bits: str, rounding: str, folder: Path) -> list[Measured]:
        text = self.text.read_text(encoding="utf-8")
        starts = [index * (len(text) // 64) for index in range(64)]
        (folder / "windows.json").write_text(json.dumps([text[start : start + 3000] for start in starts]))
        options = ["--windows", folder / "windows.json", "--bits", bits, "--bpw", BUDGET_BPW, "--rounding", rounding]
        script = Path(__file__).with_name("peer_autoscheme.py")
        done = measure(sys.executable, script, self.model, *options, "--out", folder / "written")
        next((folder / "written").iterdir()).rename(folder / "checkpoint")
        return [done._replace(seconds=last_json(done.output)["seconds"])]


class Scorer:
    """Evenly spaced windows of wiki.test.raw, and 6 of each other domain."""

    def __init__(self, model: str, files: dict[str, Path], windows: int) -> None:
        self._model, self._files, self._windows = Model(ModelReference(model), Runtime.of()), files, windows
        self.domains = np.array([domain for domain in files for _ in range(windows if domain == "wiki" else 6)])

    @cached_property
    def _reference(self) -> Reference:
        tokenizer, wiki = self._model.tokenizer, self._files["wiki"].read_text(encoding="utf-8")
        starts = [index * (len(wiki) // self._windows) for index in range(self._windows)]
        rows = [tokenizer(wiki[start : start + 12 * 256]).input_ids[:256] for start in starts]
        for path in list(self._files.values())[1:]:
            rows += cut_windows(read_domains(path), tokenizer, 6, 256, seed=0).tokens.tolist()
        return Reference(self._model.runner, Windows(np.array(rows), ("held out",) * len(rows)))

    def score(self, checkpoint: Path) -> dict:
        written = CheckpointWeights(checkpoint, self._model)
        # By arithmetic, since the peer saves its unquantized tensors in float32 here.
        size = Sizer(self._model.layout, written.target).size(written.assignment)
        return {**size._asdict(), "kl": self._reference.compare(written).kl.mean(1).tolist()}


def report(results: dict[str, dict], domains: np.ndarray) -> str:
    names, rows = list(dict.fromkeys(domains)), []
    for name, result in results.items():
        kl = [np.array(result["kl"])[domains == domain].mean() for domain in names]
        cost = ["", "", ""]
        if "seconds" in result:
            cost = [f"{result['seconds']:.0f}", result["threads"], f"{result['peak_bytes'] / 1e9:.2f}"]
        figures = (f"{value:.4f}" for value in (*kl, np.mean(kl)))
        rows.append((name, f"{result['bytes'] / 1e6:.2f}", f"{result['bpw']:.3f}", *figures, *cost))
    gains = []
    for name, other in (pair for pair in PAIRS if set(pair) <= results.keys()):
        gain = np.array(results[other]["kl"]) - results[name]["kl"]
        intervals = (Interval.of(part) for part in (gain[domains == "wiki"], gain))
        gains.append((name, other, *("{:+.4f} [{:+.4f}, {:+.4f}]".format(*interval) for interval in intervals)))
    return "\n\n".join(
        [
            table(("entrant", "MB", "bits", *names, "mean", "seconds", "threads", "peak GB"), rows),
            table(("entrant", "over", "gain in KL on wiki [95%, paired]", "on all windows"), gains),
        ]
    )


def main() -> None:
    options = parser(__doc__)
    options.add_argument("entrants", nargs="*", help=f"default: all but {SLOW}, which takes about an hour")
    options.add_argument("--no-score", action="store_true", help="only write the checkpoints")
    options.add_argument("--windows", type=int, default=WINDOWS, help="of wiki; more score the named entrants alone")
    args = options.parse_args()
    out = args.out / "quality"
    entrants, results = Entrants(args.model, args.data, out).all(), {}
    scorer = Scorer(args.model, domain_files(args.data, out), args.windows)
    for name, write in entrants.items():
        saved = out / name / "result.json"
        if not saved.exists() and (name in args.entrants or (not args.entrants and name != SLOW)):
            shutil.rmtree(saved.parent, ignore_errors=True)
            saved.parent.mkdir()
            result = {"threads": torch.get_num_threads()}
            if costs := write(saved.parent):
                result |= {"seconds": sum(c.seconds for c in costs), "peak_bytes": max(c.peak_bytes for c in costs)}
            saved.write_text(json.dumps(result))
        if args.windows != WINDOWS:
            if name in args.entrants:
                results[name] = scorer.score(saved.parent / "checkpoint")
        elif saved.exists() and not args.no_score:
            results[name] = json.loads(saved.read_text())
            if "kl" not in results[name]:
                results[name] |= scorer.score(saved.parent / "checkpoint")
                saved.write_text(json.dumps(results[name]))
    print(report(results, scorer.domains))


if __name__ == "__main__":
    main()
