"""Files of tensors: where each tensor lies, and reading it from there."""

from __future__ import annotations

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from workbench.checkpoint.header import TensorInfo, read_header
from workbench.checkpoint.repository import CONFIG, Repository, matches
from workbench.errors import WorkbenchError
from workbench.runtime.cache import Cache
from workbench.util.files import digest, read_json_object

if TYPE_CHECKING:
    from torch import Tensor

INDEX = "model.safetensors.index.json"
PICKLES = ("pytorch_model*.bin", "*.pth", "*.pt", "*.ckpt")


class TensorFiles(ABC):
    """A container's files, read with plain calls: a memory map would count them towards the process's memory."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository

    @property
    @abstractmethod
    def files(self) -> list[str]:
        """Those of the repository's files that hold the tensors."""

    @property
    @abstractmethod
    def tensors(self) -> dict[str, TensorInfo]:
        """List the tensors from the headers alone."""

    def locate(self, tensor: str) -> tuple[Path, TensorInfo]:
        """A tensor's file on this machine, and its place there."""
        info = self.tensors[tensor]
        return self.repository.fetch(info.file), info

    def read(self, name: str, start: int, shape: tuple[int, ...], pinned: bool = False) -> Tensor:
        """A run of a tensor's elements, from element `start`, on the host."""
        from workbench.checkpoint.decoding import bytes_of, host_buffer

        path, info = self.locate(name)
        result = host_buffer(shape, info.dtype, pinned)
        with path.open("rb") as stream:
            stream.seek(info.start + start * result.element_size())
            if result.nbytes and stream.readinto(bytes_of(result)) != result.nbytes:
                raise WorkbenchError(f"{info.file} was cut short while being read. Download it again.")
        return result

    @property
    def nbytes(self) -> int:
        return sum(self.repository.fetch(file).stat().st_size for file in self.files)

    def content_hash(self, cache: Cache) -> str:
        """Return a hash of these files and of the config that says how to read them, wherever they lie."""
        repository = self.repository
        is_described = self.files[0].endswith(".safetensors") and CONFIG in repository.files
        return digest([repository.sha256(file, cache) for file in self.files], is_described and repository.config)

    @property
    def unfetched(self) -> dict[str, int]:
        """Bytes of each file that is still only on the Hub."""
        sizes = {file: 0 for file in self.files if self.repository.is_remote(file)}
        for tensor in self.tensors.values() if sizes else ():
            if tensor.file in sizes:
                sizes[tensor.file] += tensor.nbytes
        return sizes


class SafetensorsFiles(TensorFiles):
    def __init__(self, repository: Repository, unindexed: Iterable[str] = ()) -> None:
        """`unindexed` are further files to read, if they are there."""
        super().__init__(repository)
        self._unindexed = [file for file in unindexed if file in repository.files]
        self._scratch: Path | None = None
        self._local_headers: dict[str, dict[str, TensorInfo]] = {}
        self._lock = threading.Lock()

    @cached_property
    def files(self) -> list[str]:
        return [*self._shards(), *self._unindexed]

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        name, found = self.repository.name, dict[str, TensorInfo]()
        for shard in self.files:
            for tensor in self.repository.header(shard):
                if tensor.name in found:
                    raise WorkbenchError(
                        f"{name} holds {tensor.name} twice, in {found[tensor.name].file} and {shard}. "
                        "Remove the file that does not belong."
                    )
                found[tensor.name] = tensor
        if missing := self._index.keys() - found.keys():
            raise WorkbenchError(
                f"{name}: {INDEX} lists {min(missing)}, which no shard holds. Download the model again."
            )
        return found

    def locate(self, tensor: str) -> tuple[Path, TensorInfo]:
        if (info := self.tensors[tensor]).start:
            return self.repository.folder / info.file, info
        with self._lock:  # The header came over the network, without file positions.
            path = self.repository.fetch(info.file, self._scratch)
            if info.file not in self._local_headers:
                self._local_headers[info.file] = {found.name: found for found in read_header(path.parent, path.name)}
        return path, self._local_headers[info.file][tensor]

    @contextmanager
    def downloading_into(self, scratch: Path) -> Iterator[None]:
        """Download shards into `scratch`, from where `drop` deletes them. The Hub's cache is left alone."""
        self._scratch = scratch
        try:
            yield
        finally:
            self._scratch = None

    @property
    def drops_shards(self) -> bool:
        return self._scratch is not None

    def is_at_hand(self, shard: str) -> bool:
        return not self.repository.is_remote(shard) or bool(self._scratch and (self._scratch / shard).exists())

    def drop(self, keep: Collection[str]) -> None:
        if self._scratch:
            for shard in set(self.files).difference(keep):
                (self._scratch / shard).unlink(missing_ok=True)

    @cached_property
    def _index(self) -> dict[str, str]:
        if INDEX not in self.repository.files:
            return {}
        index = read_json_object(self.repository.fetch(INDEX)).get("weight_map")
        if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
            raise WorkbenchError(f"{self.repository.name}: {INDEX} has no valid weight_map. Download it again.")
        for file in set(index.values()):
            if not file.isprintable():
                raise WorkbenchError(
                    f"{self.repository.name}: {INDEX} has the invalid file name {file!r}. Download it again."
                )
            if PurePosixPath(file).is_absolute() or ".." in file.replace("\\", "/").split("/") or ":" in file:
                raise WorkbenchError(
                    f"{self.repository.name}: {INDEX} points outside its folder, to {file!r}. Get a clean copy."
                )
        return index

    def _shards(self) -> list[str]:
        if self._index:
            return sorted(set(self._index.values()))
        if "model.safetensors" in self.repository.files:
            return ["model.safetensors"]
        if found := [file for file in self.repository.files if re.fullmatch(r"[^./][^/]*\.safetensors", file)]:
            if (series := re.search(r"-of-(\d{1,6})\.", found[0])) and len(found) < int(series[1]):
                raise WorkbenchError(
                    f"{self.repository.name} has {len(found)} of its {int(series[1])} shards. Download the rest."
                )
            return found
        if any(matches(file, PICKLES) for file in self.repository.files):
            raise WorkbenchError(
                f"{self.repository.name} has only pickled weights, which can run code when opened. "
                "Convert them to safetensors first."
            )
        raise WorkbenchError(f"{self.repository.name} has no .safetensors file. Download the weights into the folder.")
