"""Ours and the peers, each writing a checkpoint in processes of its own, from the same calibration text."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from shared import ROOT, Measured, kept, kept_figures, last_json, measure

import workbench as wb
from workbench.checkpoint.hub import open_repository
from workbench.model.model import Model, ModelReference
from workbench.runtime.settings import Runtime

CHECKPOINT = "checkpoint"  # In an entrant's folder.
MLX_PYTHON, LLAMA_CPP = ROOT / ".venv-mlx/bin/python", ROOT / ".venv-llama-cpp/build/bin"


class Entrants:
    """Each of `ours`, `autoscheme`, `mlx_lm` and `llama_cpp` fills a folder, and returns what that cost."""

    def __init__(self, name: str, out: Path, analyze: Sequence[object] = ("--samples", 64)) -> None:
        """`analyze` are that command's options. The default samples would depend on the device."""
        self.name, self.out, self._analyze = name, out, analyze
        self.model = Model(ModelReference(name), Runtime.of())

    def folder(self, entrant: str, write: Callable[[Path], list[Measured]]) -> Path:
        """Kept once it is written, with cost.json in it."""

        def make(folder: Path) -> None:
            folder.mkdir()
            costs = write(folder)
            cost = {"seconds": sum(c.seconds for c in costs), "peak_bytes": max(c.peak_bytes for c in costs)}
            (folder / "cost.json").write_text(json.dumps(cost | {"threads": torch.get_num_threads()}))

        return kept(self.out / entrant, make)

    @property
    def analysis(self) -> Path:
        return self.out / "sensitivity.npz"

    def analysed(self) -> Measured:
        command = ("analyze", self.name, *self._analyze, "--out", self.analysis)
        return Measured(*kept_figures(self.out / "analysis.json", lambda: self.workbench(*command)))

    def workbench(self, *arguments: object) -> Measured:
        """All share one cache, so only the first of a target pays for all of its roundings."""
        return measure(sys.executable, "-m", "workbench", *arguments, env={"WORKBENCH_CACHE": str(self.out / "cache")})

    def ours(self, options: Sequence[object], folder: Path) -> list[Measured]:
        analysed, recipe = self.analysed(), folder / "recipe.json"
        searched = self.workbench("search", self.analysis, *options, "--model", self.name, "--out", recipe)
        (folder / "search.txt").write_text(searched.output, encoding="utf-8")
        return [analysed, searched, *self.replayed(recipe, folder)]

    def replayed(self, recipe: Path, folder: Path) -> list[Measured]:
        options = ("--recipe", recipe, "--sensitivity", self.analysis, "--out", folder / CHECKPOINT)
        return [self.workbench("quantize", self.name, *options)]

    def autoscheme(self, rounding: str, bpw: float, folder: Path) -> list[Measured]:
        """AutoRound's, with the widths and group sizes of our default."""
        self.analysed()
        calibration = wb.Sensitivity.load(self.analysis).text["calibration"]
        # It takes text and cuts it to length. A few more words guard against a shorter second tokenization.
        texts = [self.model.tokenizer.decode(row) + " and so on" * 4 for row in calibration.tokens]
        (folder / "sequences.json").write_text(json.dumps(texts))
        options = (
            "--sequences",
            folder / "sequences.json",
            "--bits",
            "4,8,16",
            "--group-sizes",
            "32,64,128",
            "--bpw",
            bpw,
        )
        script = Path(__file__).with_name("peer_autoscheme.py")
        done = measure(sys.executable, script, self.name, *options, "--rounding", rounding, "--out", folder)
        (folder / "packed").rename(folder / CHECKPOINT)
        return [done._replace(seconds=last_json(done.output)["seconds"])]

    def mlx_lm(self, options: Sequence[str], folder: Path) -> list[Measured]:
        """`mlx_lm.convert`, which takes no text."""
        paths = ("--hf-path", self._downloaded(), "--mlx-path", folder / CHECKPOINT)
        return [measure(MLX_PYTHON, "-m", "mlx_lm", "convert", *paths, "--quantize", *options)]

    def llama_cpp(self, mix: str, folder: Path, options: Sequence[object] = ()) -> list[Measured]:
        """llama-quantize, with an imatrix from all the text that our calibration and search see."""
        imatrix, base = kept(self.out / "imatrix.gguf", self._imatrix), self.converted(self.model.layout.dtype.lower())
        (folder / CHECKPOINT).mkdir()
        file = folder / CHECKPOINT / "model.gguf"
        arguments = (*options, "--imatrix", imatrix, base, file, mix, torch.get_num_threads())
        written = measure(LLAMA_CPP / "llama-quantize", *arguments)
        return [Measured(*json.loads((self.out / "imatrix.json").read_text())), written]

    def converted(self, outtype: str) -> Path:
        sys.path.append(str(ROOT))
        from tests.support.gguf_converter import convert

        return kept(self.out / f"{outtype}.gguf", lambda path: convert(self._downloaded(), path, outtype))

    def _imatrix(self, path: Path) -> None:
        """A CPU without instructions for bfloat16 runs float32 faster than 16 bits."""
        self.analysed()
        sequences = wb.Sensitivity.load(self.analysis).fitted_text
        texts = (self.model.tokenizer.decode(part.text_tokens(i)) for part in sequences for i in range(len(part)))
        (text := self.out / "calibration.txt").write_text("".join(texts), encoding="utf-8")
        options = ("-c", 256, "--no-ppl", "--parse-special", "--process-output", "-t", torch.get_num_threads())
        cost = measure(LLAMA_CPP / "llama-imatrix", "-m", self.converted("f32"), "-f", text, *options, "-o", path)
        (self.out / "imatrix.json").write_text(json.dumps(cost._replace(output="")))

    def _downloaded(self) -> Path:
        repository = open_repository(self.name)
        for file in (*self.model.side_files, *self.model.source.shards.files):
            repository.fetch(file)
        return repository.folder
