"""The file that a llama.cpp checkout's converter would write, with each tensor made only when it is read."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from torch import Tensor

from workbench.checkpoint.decoding import bytes_of, host_buffer
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layout
from workbench.checkpoint.reader import Reader
from workbench.checkpoint.source import SafetensorsSource
from workbench.errors import WorkbenchError
from workbench.targets.codec import Origin
from workbench.targets.gguf.files import GgufFiles, Header, read_header
from workbench.targets.gguf.names import FLOATS
from workbench.targets.gguf.template import Generated, Mmproj

_SCRIPT = Path(__file__).with_name("converter_process.py")


class _Process:
    """One run of the converter. The tensors that it has made last as long as this object does."""

    def __init__(self, layout: Layout, origin: Origin, with_vocabulary: bool, *options: str) -> None:
        self._name, self._checkout, folder = layout.name, origin.llama_cpp, _fetched(origin)
        scratch = Path(tempfile.mkdtemp(prefix="workbench-gguf-"))
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        self.header, self._log = scratch / "header.gguf", scratch / "log.txt"
        has_predictor = any(layout.is_extra(layer.name) for layer in layout.layers)
        stated = {"has_predictor": has_predictor, "with_vocabulary": with_vocabulary}
        settings = json.dumps(stated | {"trust_remote_code": origin.trust_remote_code})
        arguments = (folder.resolve(), "--outfile", self.header, "--outtype", layout.dtype.lower(), *options)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-B", "-P", _SCRIPT, str(self._checkout), settings, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | {"HF_HUB_OFFLINE": "1"},
            )

    def ask(self, tensor: str | None = None) -> None:
        """Wait until a tensor is written, or without one the header."""
        assert self._process.stdin and self._process.stdout
        if tensor:
            with suppress(OSError):  # If it has ended, its log says why.
                os.write(self._process.stdin.fileno(), f"{tensor}\n".encode())
        if not self._process.stdout.readline():
            last = (self._log.read_text(errors="replace").strip() or "it was ended").splitlines()[-1][:300]
            raise WorkbenchError(
                f"The converter in {self._checkout} cannot convert {self._name}: {last.rstrip('.')}. If llama.cpp has "
                "learnt this model since, update the checkout with `git pull`. Otherwise use another target."
            )

    def place(self, number: int) -> Path:
        return self.header.with_name(f"{self.header.name}.{number}")

    def end(self) -> None:
        self._process.kill()
        self._process.communicate()


def _fetched(origin: Origin) -> Path:
    if not isinstance(source := origin.source, SafetensorsSource):
        raise WorkbenchError(
            f"llama.cpp's converter reads a folder of whole weights, and {source.name} is an adapter or in memory. "
            "Save it with `save_pretrained`, an adapter after `merge_and_unload()`, and give that folder."
        )
    for file in (*source.side_files.needed(source.config), *source.shards.files):
        source.repository.fetch(file)
    return source.repository.folder


class ConvertedFiles(GgufFiles):
    def __init__(self, process: _Process) -> None:
        super().__init__(process.header)
        self.label, self._process, self._made = "the output of llama.cpp's converter", process, set[str]()
        self._numbers = {name: number for number, name in enumerate(self.listed)}

    def _read_header(self, path: Path) -> Header:
        return read_header(path, alone=True)

    def locate(self, tensor: str) -> tuple[Path, TensorInfo]:
        if tensor not in self._made:
            self._process.ask(tensor)
            self._made.add(tensor)
        return self._process.place(self._numbers[tensor]), self.tensors[tensor]._replace(start=0)

    def release(self, tensors: Iterable[str]) -> None:
        for tensor in tensors:
            self._process.place(self._numbers[tensor]).unlink(missing_ok=True)


@contextmanager
def _running(process: _Process) -> Iterator[_Process]:
    try:
        process.ask()
        yield process
    finally:
        process.end()


@contextmanager
def converted_files(layout: Layout, origin: Origin, with_vocabulary: bool) -> Iterator[GgufFiles]:
    """Yield the model's file. After the block, the tensors that were not released can still be read."""
    with _running(_Process(layout, origin, with_vocabulary)) as process:
        yield (files := ConvertedFiles(process))
        for tensor in files.listed:
            files.locate(tensor)


def converted_mmproj(layout: Layout, origin: Origin) -> Mmproj:
    with _running(_Process(layout, origin, False, "--mmproj")) as process:
        header, tensors = read_header(process.header, alone=True), {}
        for number, tensor in enumerate(header.tensors):
            if tensor.type not in FLOATS:
                raise WorkbenchError(f"The converter writes {tensor.name} as {tensor.type}, which we do not copy.")
            process.ask(tensor.name)
            make = partial(_stored, process, number, FLOATS[tensor.type], tensor.shape)
            tensors[tensor.name] = Generated(FLOATS[tensor.type], tensor.shape, "", make)
    kept = {key: x for key, x in header.fields.items() if key.startswith(("clip.", "general.architecture"))}
    return Mmproj(kept, tensors)


def _stored(process: _Process, number: int, dtype: str, shape: tuple[int, ...], reader: Reader) -> Tensor:
    with process.place(number).open("rb") as stream:
        stream.readinto(bytes_of(values := host_buffer(shape, dtype, False)))
    return values
