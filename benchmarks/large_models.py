"""Time and memory on models that are large, wide or deep. Every figure is of a whole process.

The synthetic FP8 sources come from make_fp8_moe.py, and are kept under --out.
"""

import filecmp
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from shared import Measured, measure, parser
from texts import WIKI_VALID, Texts

import workbench as wb

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import tiny

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WORKBENCH = (sys.executable, "-m", "workbench")
TWO_RANKS = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "workbench")
TENFOLD = ("--layers", 5, "--experts", 256, "--split-scales", "--model-type", "something_new")


def show(label: str, run: Measured) -> Measured:
    print(f"{label:<46} {run.seconds:7.1f} s {run.peak_bytes / 1e9:6.2f} GB", flush=True)
    return run


def difference(one: Path, other: Path) -> str:
    first, second = (wb.Sensitivity.load(path).to_frame()["kl"].to_numpy() for path in (one, other))
    return f"largest relative difference of any score {np.max(np.abs(first - second) / first):.1e}"


class Parts:
    def __init__(self, texts: Texts, out: Path) -> None:
        self.texts, self.out = texts, out
        out.mkdir(parents=True, exist_ok=True)

    def _source(self, *options: object) -> Path:
        folder = self.out / "-".join(("source", *(str(option).strip("-") for option in options)))
        if not (folder / "config.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            measure(sys.executable, Path(__file__).with_name("make_fp8_moe.py"), folder, *options)
        return folder

    def _fresh(self, name: str) -> Path:
        shutil.rmtree(self.out / name, ignore_errors=True)
        return self.out / name

    def _quantize(self, source: Path, name: str = "written") -> tuple[object, ...]:
        return "quantize", source, "--recipe", "w4a16_mixed", "--out", self._fresh(name)

    def _analyze(self, model: object, name: str, *options: object) -> tuple[object, ...]:
        settings = (
            "--text",
            self.texts.file(WIKI_VALID),
            "--samples",
            4,
            "--group-sizes",
            64,
            "--bits",
            4,
            "--no-cache",
        )
        return "analyze", model, *settings, *options, "--out", self.out / name

    def speed(self) -> None:
        source = self._source("--layers", 16)
        measure("cp", "-r", source, self._fresh("written"))  # So that all three read from the page cache.
        copy = show("cp -r", measure("cp", "-r", source, self._fresh("written")))
        ours = show("workbench quantize", measure(*WORKBENCH, *self._quantize(source)))
        options = (
            "--scheme",
            "w4a16_mixed",
            "--iters",
            0,
            "--disable_opt_rtn",
            "--model_free",
            "--format",
            "auto_round",
        )
        command = (Path(sys.executable).with_name("auto-round"), "--model", source, *options)
        peer = show("auto-round --model_free", measure(*command, "--output_dir", self._fresh("written")))
        print(f"{peer.seconds / ours.seconds:.1f} times as fast; {ours.seconds / copy.seconds:.1f} times a copy's time")

    def memory(self) -> None:
        """Both are of an unknown type, so that transformers' own memory does not hide ours."""
        small = show("default source", measure(*WORKBENCH, *self._quantize(self._source(*TENFOLD[-2:]))))
        large = show("ten times its size", measure(*WORKBENCH, *self._quantize(self._source(*TENFOLD))))
        print(f"{large.peak_bytes / small.peak_bytes - 1:+.1%}")

    def layers(self) -> None:
        source = self._source("--layers", 69, "--experts", 384, "--hidden", 128, "--width", 128)
        scores, recipe, config = (self.out / name for name in ("many.npz", "many.recipe.json", "many.config.json"))
        show("inspect", measure(*WORKBENCH, "inspect", source))
        show("analyze --data-free", measure(*WORKBENCH, "analyze", source, "--data-free", "--out", scores))
        show("search", measure(*WORKBENCH, "search", scores, "--budget", "5.5bpw", "--trials", 0, "--out", recipe))
        show("export", measure(*WORKBENCH, "export", recipe, "--model", source, "--out", config))
        show("check", measure(*WORKBENCH, "check", config, "--model", source))
        print(f"The exported config has {config.stat().st_size:,} bytes")

    def granite(self) -> None:
        resident = show("resident", measure(*WORKBENCH, *self._analyze(GRANITE, "a.npz", "--max-memory", "99GB")))
        streamed = show("streamed", measure(*WORKBENCH, *self._analyze(GRANITE, "b.npz", "--max-memory", "3GB")))
        share = streamed.peak_bytes / resident.peak_bytes
        print(f"{share:.0%} of the memory; {difference(self.out / 'a.npz', self.out / 'b.npz')}")

    def _runnable(self, depth: int) -> Path:
        source = self._source("--layers", depth, "--experts", 8, "--hidden", 1024, "--width", 512)
        tiny.tokenizer().save_pretrained(source)
        return source

    def depth(self) -> None:
        for depth in (8, 16):
            command = self._analyze(self._runnable(depth), "a.npz", "--max-memory", "700MB")
            show(f"streamed analysis of {depth} blocks", measure(*WORKBENCH, *command))

    def ranks(self) -> None:
        source = self._source()
        show("one rank", measure(*WORKBENCH, *self._quantize(source, "plain")))
        show("two ranks", measure(*TWO_RANKS, *self._quantize(source)))
        print("The same bytes:", self._same())
        command = [str(word) for word in (*WORKBENCH, *self._quantize(source))]
        with subprocess.Popen(command) as process:
            while process.poll() is None and sum(len(log.read_bytes().split()) for log in self._journals()) < 200:
                time.sleep(0.01)
            process.kill()
        print("Killed while unfinished:", not (self.out / "written").exists())
        resumed = show("resumed", measure(*command, "--json"))
        print(f"The same bytes: {self._same()}; {json.loads(resumed.output)['resumed_bytes']:,} were kept")
        source = self._runnable(8)
        show("analysis on one rank", measure(*WORKBENCH, *self._analyze(source, "a.npz")))
        show("analysis on two ranks", measure(*TWO_RANKS, *self._analyze(source, "b.npz")))
        print(difference(self.out / "a.npz", self.out / "b.npz"))

    def _journals(self) -> list[Path]:
        return list(self.out.glob(".written.partial/.work/*.log"))

    def _same(self) -> bool:
        plain, other = self.out / "plain", self.out / "written"
        return all(filecmp.cmp(file, other / file.name, shallow=False) for file in plain.iterdir())


def main() -> None:
    options = parser(__doc__)
    names = ("speed", "memory", "layers", "granite", "depth", "ranks")
    options.add_argument("parts", nargs="*", help=f"default: {' '.join(names)}")
    args = options.parse_args()
    parts = Parts(Texts(args.data, args.out), args.out / "large")
    for name in args.parts or names:
        print(f"\n{name}")
        getattr(parts, name)()


if __name__ == "__main__":
    main()
