"""llama.cpp's stock file of a size, made with the programs of a checkout, to be measured beside ours."""

import os
import shutil
import subprocess
from functools import cached_property
from pathlib import Path

import gguf
import torch

from workbench.errors import WorkbenchError, collected_notes, warn
from workbench.model.model import Model
from workbench.sensitivity.table import Sensitivity
from workbench.targets import GGUF
from workbench.targets.gguf.files import read_header
from workbench.targets.gguf.names import FILE, find_gguf
from workbench.targets.gguf.sizes import NAMES
from workbench.writer.quantization import quantize

STOCK = "llama.cpp's "  # Before the size's name, in the name of its baseline.
_QUANTIZE, _IMATRIX = "llama-quantize", "llama-imatrix"
_UNQUANTIZED = {"format": "workbench-recipe", "format_version": 1, "bits": 16, "target": GGUF.name}


def size_class_in(file: Path) -> str | None:
    """Return the name of the size that a GGUF file's header states, such as Q4_K_M or BF16."""
    stated = read_header(file).fields.get("general.file_type")
    return next((own.name.partition("_")[2] for own in gguf.LlamaFileType if stated and own == stated.value), None)


def programs_in(checkout: Path) -> dict[str, str]:
    """Return the paths of the programs that make a stock file. If one is not built, there are none, with a note."""
    places = os.pathsep.join(str(checkout / folder) for folder in ("build/bin", "build/bin/Release"))
    found = {name: path for name in (_QUANTIZE, _IMATRIX) if (path := shutil.which(name, path=places))}
    if missing := [name for name in (_QUANTIZE, _IMATRIX) if name not in found]:
        warn(
            f"llama.cpp's stock files are not measured, since {checkout / 'build/bin'} lacks {' and '.join(missing)}. "
            f"In that checkout, run `cmake -B build && cmake --build build --config Release -t {' '.join(missing)}`."
        )
    return {} if missing else found


class StockFiles:
    """Makes one file at a time in a scratch folder, all from one 16-bit file and one imatrix."""

    def __init__(
        self, model: Model, programs: dict[str, str], scratch: Path, analysis: Sensitivity | None, base: Path | None
    ) -> None:
        self._model, self._programs, self._scratch = model, programs, scratch
        self._analysis, self._base = analysis, base
        self.close()  # A killed run leaves its files.

    def beside(self, checkpoint: Path) -> dict[str, Path]:
        """Return the stock file of a GGUF checkpoint's size by its name as a baseline, until the next is asked for."""
        if not (ours := find_gguf(checkpoint)) or (name := size_class_in(ours)) not in NAMES:
            return {}
        self._model.runtime.say(f"Making llama.cpp's own {name}, to measure it beside ours.")
        self._model.unload()
        file = self._scratch / "stock" / FILE
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._run(_QUANTIZE, *self._imatrix_option, self._unquantized, file, name, torch.get_num_threads())
        except WorkbenchError as error:
            warn(f"llama.cpp's own {name} is not measured. " + error.message)
            return {}
        return {f"{STOCK}{name}": file}

    def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    @cached_property
    def _unquantized(self) -> Path | None:
        with collected_notes():  # Our own checkpoint has given them.
            return find_gguf(quantize(self._model, _UNQUANTIZED, self._scratch / "source", gguf_base=self._base).path)

    @cached_property
    def _imatrix_option(self) -> tuple[object, ...]:
        """llama-imatrix gets all the text that our calibration and search saw."""
        if not (self._analysis and self._analysis.text):
            return ()
        parts, text, imatrix = self._analysis.fitted_text, self._scratch / "text.txt", self._scratch / "imatrix.gguf"
        sequences = (self._model.tokenizer.decode(part.text_tokens(i)) for part in parts for i in range(len(part)))
        text.write_text("".join(sequences), encoding="utf-8")
        length, threads = parts[0].tokens.shape[1], torch.get_num_threads()
        options = "-c", length, "-t", threads, "--no-ppl", "--parse-special", "--no-escape", "--process-output"
        self._run(_IMATRIX, "-m", self._unquantized, "-f", text, "-o", imatrix, *options)
        return "--imatrix", imatrix

    def _run(self, program: str, *arguments: object) -> None:
        command = [self._programs[program], *map(str, arguments)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode:
            last = " ".join(done.stderr.strip().splitlines()[-2:])
            raise WorkbenchError(f"{program} ended with status {done.returncode}: {last}")
