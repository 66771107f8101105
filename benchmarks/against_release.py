"""CPU time and memory beside an earlier commit, on the same threads: the demo, GGUF, gptq on granite, and FP8.

Finished measurements are kept under --out. Delete a side's folder to measure it again.
"""

import io
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
from scoring import Scorer, gain
from shared import MODEL, ROOT, Measured, kept, kept_figures, measure, parser
from texts import WIKI_VALID, Texts, spaced_sequences

from workbench.model.model import Model, ModelReference
from workbench.runtime.settings import Runtime
from workbench.util.console import Table

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PARTS = {"demo": MODEL, "gguf": MODEL, "gptq": GRANITE, "fp8": None}  # With the model whose KL is measured.


class Side:
    """One commit's code, with a cache of its own."""

    def __init__(self, code: Path, out: Path, texts: Texts) -> None:
        self._code, self._out, self._texts = code, out.absolute(), texts

    def checkpoint(self, part: str) -> Path:
        return self._out / part / "checkpoint"

    def cost(self, part: str) -> Measured:
        def run() -> Measured:
            shutil.rmtree(self._out / part, ignore_errors=True)
            return getattr(self, f"_{part}")()._replace(output="")

        return Measured(*kept_figures(self._out / f"{part}.json", run))

    def _workbench(self, part: str, *arguments: object) -> Measured:
        env = {"WORKBENCH_CACHE": str(self._out / part / "cache"), "PYTHONPATH": str(self._code.absolute())}
        return measure(sys.executable, "-P", "-m", "workbench", *arguments, env=env)

    def _demo(self) -> Measured:
        return self._workbench("demo", "run", MODEL, "--budget", 127_300_000, "--out", self._out / "demo")

    def _gguf(self) -> Measured:
        options = ("--target", "gguf", "--budget", "105.5MB", "--out", self._out / "gguf")
        return self._workbench("gguf", "run", MODEL, *options)

    def _gptq(self) -> Measured:
        analysis, text = self._out / "gptq" / "sensitivity.npz", self._texts.file(WIKI_VALID)
        self._workbench("gptq", "analyze", GRANITE, "--text", text, "--samples", 32, "--bits", 4, "--out", analysis)
        options = ("--recipe", "w4a16", "--rounding", "gptq", "--sensitivity", analysis)
        return self._workbench("gptq", "quantize", GRANITE, *options, "--out", self.checkpoint("gptq"))

    def _fp8(self) -> Measured:
        script = Path(__file__).with_name("make_fp8_moe.py")
        source = kept(self._out.parent / "fp8-source", lambda to: measure(sys.executable, script, to, "--layers", 16))
        command = ("quantize", source, "--recipe", "w4a16_mixed", "--out")
        self._workbench("fp8", *command, self._out / "fp8" / "warm")  # So that both sides read from the page cache.
        return self._workbench("fp8", *command, self.checkpoint("fp8"))


def unpack(commit: str, folder: Path) -> None:
    packed = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "workbench"])
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extractall(folder, filter="data")


def quality(name: str, checkpoints: list[Path], texts: Texts) -> list[str]:
    model = Model(ModelReference(name), Runtime.of())
    scorer = Scorer(model, spaced_sequences(texts.domains(model.tokenizer), model.tokenizer))
    then, now = (kept_figures(x.with_name("kl.json"), lambda x=x: scorer.kl(x)) for x in checkpoints)
    return [f"{np.mean(then):.4f}", f"{np.mean(now):.4f}", gain(then, now)]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", help=f"default: {' '.join(PARTS)}")
    options.add_argument("--commit", default="cfeaaba")
    options.add_argument("--earlier-only", action="store_true", help="measure only that commit, and keep the result")
    given = options.parse_args()
    out, texts = given.out / "against-release", Texts(given.data, given.out)
    code = kept(out / f"code-{given.commit}", lambda folder: unpack(given.commit, folder))
    sides, rows = (Side(code, out / given.commit, texts), Side(ROOT, out / "now", texts)), []
    for part in given.parts or PARTS:
        then = sides[0].cost(part)
        if given.earlier_only:
            continue
        now, model = sides[1].cost(part), PARTS[part]
        costs = [f"{cost.cpu_seconds:.0f} s, {cost.peak_bytes / 1e9:.2f} GB" for cost in (then, now)]
        kl = quality(model, [side.checkpoint(part) for side in sides], texts) if model else ["-"] * 3
        rows.append((part, *costs, f"{now.cpu_seconds / then.cpu_seconds:.2f}", *kl))
    print(Table(("", given.commit, "now", "time ratio", "KL then", "KL now", "gain (95%, paired)"), rows))


if __name__ == "__main__":
    main()
