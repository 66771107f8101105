"""Our GGUF files beside llama.cpp's own mixes of the same size: KL here and in llama.cpp, and tokens per second.

The peer is llama-quantize with an imatrix from all the text that our calibration and search see. Finished steps are
kept under --out; delete a file to make it again. Run `make .venv-llama/installed` first.
"""

import json
import re
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import numpy as np
from shared import measure, parser

import workbench as wb
from workbench.checkpoint.places import open_repository
from workbench.evaluation.report import Interval
from workbench.model.divergence import Reference
from workbench.model.gguf_weights import GgufWeights
from workbench.model.model import Model, ModelReference
from workbench.runtime.settings import Runtime
from workbench.searching.search import DEFAULT_TRIALS
from workbench.text.windows import Windows
from workbench.util.console import table

ROOT = Path(__file__).parents[1]
WINDOWS, LENGTH = 8, 256  # Of each domain.
STAGES = ("write", "kl", "llama-kl", "speed")


class Comparison:
    def __init__(self, given: Namespace) -> None:
        self.name, self.data, self.out = given.model, given.data, given.out / "gguf" / given.model.rpartition("/")[2]
        self.trials, self.threads, self.chunks, self.samples = given.trials, given.threads, given.chunks, given.samples
        self.batch = given.batch
        self.model = Model(ModelReference(self.name), Runtime.of())
        self.out.mkdir(parents=True, exist_ok=True)

    def kept(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (path := self.out / name).exists():
            make(draft := path.with_name(f"draft-{name}"))
            draft.rename(path)
        return path

    def figures(self, name: str, find: Callable[[], object]) -> list:
        return json.loads(self.kept(f"{name}.json", lambda path: path.write_text(json.dumps(find()))).read_text())

    def llama(self, program: str, *arguments: object) -> str:
        return measure(ROOT / ".venv-llama" / "bin" / f"llama-{program}", *arguments).output

    def workbench(self, *arguments: object) -> None:
        measure(sys.executable, "-m", "workbench", *arguments)

    @property
    def analysis(self) -> Path:
        command = ("analyze", self.name, "--samples", self.samples, "--out")
        return self.kept("sensitivity.npz", lambda path: self.workbench(*command, path))

    def converted(self, outtype: str) -> Path:
        """conda-forge's build runs float32 several times as fast as 16 bits."""
        sys.path.append(str(ROOT))
        from tests.gguf_converter import convert

        repository = open_repository(self.name)
        for file in (*self.model.side_files, *self.model.source.shards.files):
            repository.fetch(file)
        return self.kept(f"{outtype}.gguf", lambda path: convert(repository.folder, path, outtype))

    def imatrix(self, path: Path) -> None:
        windows = wb.Sensitivity.load(self.analysis).fitted_text
        texts = (self.model.tokenizer.decode(part.text_tokens(i)) for part in windows for i in range(len(part)))
        (text := self.out / "calibration.txt").write_text("".join(texts), encoding="utf-8")
        options = ("-c", LENGTH, "--no-ppl", "--parse-special", "--process-output", "-t", self.threads)
        self.llama("imatrix", "-m", self.converted("f32"), "-f", text, *options, "-o", path)

    def peer(self, mix: str) -> Path:
        def quantize(path: Path) -> None:
            imatrix = self.kept("imatrix.gguf", self.imatrix)
            base = self.converted(self.model.layout.dtype.lower())
            self.llama("quantize", "--imatrix", imatrix, base, path, mix, self.threads)

        return self.kept(f"{mix}.gguf", quantize)

    def ours(self, mix: str) -> Path:
        def search(path: Path) -> None:
            options = ("--target", "gguf", "--budget", self.peer(mix).stat().st_size, "--trials", self.trials)
            self.workbench("search", self.analysis, *options, "--model", self.name, "--out", path)

        def write(path: Path) -> None:
            recipe = self.kept(f"ours-{mix}-recipe.json", search)
            self.workbench("quantize", self.name, "--recipe", recipe, "--sensitivity", self.analysis, "--out", path)

        return self.kept(f"ours-{mix}", write) / "model.gguf"

    def windows(self) -> Windows:
        """Evenly spaced, from wiki, chat, maths and code."""
        tokenizer = self.model.tokenizer

        def chats(name: str) -> str:
            rows = [json.loads(row)["messages"] for row in (self.data / name).read_text("utf-8").split("\n") if row]
            if tokenizer.chat_template:
                return "".join(tokenizer.apply_chat_template(messages, tokenize=False) for messages in rows)
            return "".join(message["content"] + "\n\n" for messages in rows for message in messages)

        library, modules = Path(sysconfig.get_path("stdlib")), ("argparse", "difflib", "fractions", "statistics")
        texts = {
            "wiki": (self.data / "wiki.test.raw").read_text("utf-8"),
            "chat": chats("chat-oasst.jsonl"),
            "maths": chats("math-gsm8k.jsonl"),
            "code": "".join((library / f"{name}.py").read_text("utf-8") for name in modules),
        }
        pieces = (text[len(text) // WINDOWS * i :][: 12 * LENGTH] for text in texts.values() for i in range(WINDOWS))
        tokens = np.array([tokenizer(piece).input_ids[:LENGTH] for piece in pieces])
        return Windows(tokens, tuple(name for name in texts for _ in range(WINDOWS)))

    def kl(self, file: Path) -> list[float]:
        """By window, of the decoded weights in float32."""
        if "reference" not in vars(self):
            self.reference = Reference(self.model.runner, self.windows())
        return self.reference.compare(GgufWeights(file, self.model)).kl.mean(1).tolist()

    def kl_in_llama_cpp(self, file: Path) -> list[float]:
        """By chunk, from the running means that it prints."""
        common, text = ("-c", 512, "-t", self.threads, "--kl-divergence-base"), self.data / "wiki.test.raw"
        base = self.kept(
            "base.kld",
            lambda path: self.llama(
                "perplexity", "-m", self.converted("f32"), "-f", text, "--chunks", self.chunks, *common, path
            ),
        )
        printed = self.llama("perplexity", "-m", file, "-ub", self.batch, *common, base, "--kl-divergence")
        means = [float(line.split("±")[2].split()[-1]) for line in printed.splitlines() if re.match(r" *\d+ .*±", line)]
        return np.diff([0, *(np.arange(1, len(means) + 1) * means)]).tolist()

    def speed(self, file: Path) -> list[float]:
        """Tokens per second in reading a prompt, and in generating."""
        printed = self.llama("bench", "-m", file, "-p", 256, "-n", 32, "-t", self.threads, "-r", 3, "-o", "json")
        return [float(np.median(test["samples_ts"])) for test in json.loads(printed)]

    def rows(self, mix: str, stages: list[str]) -> list[list[str]]:
        files = {mix: self.peer(mix), f"ours-{mix}": self.ours(mix)}
        rows = [[name, f"{file.stat().st_size:,}"] for name, file in files.items()]
        for stage, find in (("kl", self.kl), ("llama-kl", self.kl_in_llama_cpp), ("speed", self.speed)):
            if stage in stages:
                found = [self.figures(f"{name}-{stage}", lambda: find(file)) for name, file in files.items()]  # noqa: B023
                cells = _speeds(*found) if stage == "speed" else _paired(*map(np.array, found))
                rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
        return rows


def _paired(peer: np.ndarray, ours: np.ndarray) -> tuple[str, str]:
    gain = Interval.of(peer - ours)
    ratio = f"{ours.mean() / peer.mean():.2f} of the peer's; gain {gain.low:.4f} to {gain.high:.4f}"
    return f"{peer.mean():.4f}", f"{ours.mean():.4f} ({ratio})"


def _speeds(peer: list[float], ours: list[float]) -> list[str]:
    return [f"{prompt:.0f} prompt, {generating:.1f} generating" for prompt, generating in (peer, ours)]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("mixes", nargs="*", default=["IQ4_XS", "Q4_K_M", "Q5_K_M"])
    arguments.add_argument("--trials", type=int, default=DEFAULT_TRIALS)
    arguments.add_argument(
        "--samples", type=int, default=32, help="windows of calibration text; give each its own --out"
    )
    arguments.add_argument("--threads", type=int, default=1, help="of llama.cpp")
    arguments.add_argument("--chunks", type=int, default=8, help="of 512 tokens of wiki, for llama-perplexity")
    arguments.add_argument("--batch", type=int, default=512, help="below 32, a build with BLAS uses its own kernels")
    arguments.add_argument("--stages", default=",".join(STAGES))
    given = arguments.parse_args()
    comparison, stages = Comparison(given), given.stages.split(",")
    rows = [row for mix in given.mixes for row in comparison.rows(mix, stages)]
    print(table(("file", "bytes", *(stage for stage in STAGES[1:] if stage in stages)), rows))


if __name__ == "__main__":
    main()
