"""A source of weights: what every later stage knows of a model, wherever its tensors are."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pydantic
import xxhash

from workbench.checkpoint.encodings import Decoded, decoded_view
from workbench.checkpoint.families import Stack
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import HEAD, Layout, runs_of, tied_copies, untied, untied_layout
from workbench.checkpoint.placement import LOADED, loader_if_needed, placement_of
from workbench.checkpoint.recognise import build_layout, stack_of
from workbench.checkpoint.repository import Repository
from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.tensor_files import SafetensorsFiles
from workbench.runtime.cache import Cache
from workbench.util.files import LFS_POINTER, digest, require_real_file

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.checkpoint.loader import Loader


_HASHED_ELEMENTS = 2**23  # At a time.


class Lineage(pydantic.BaseModel, frozen=True):
    """This records where weights came from, for the recipe and the card."""

    revision: str | None = None  # The commit of a model or adapter on the Hub.
    base_model: str | None = None  # What an adapter was merged into, or what a model in memory was loaded from.
    base_revision: str | None = None
    form: Literal["adapter", "memory"] | None = None  # None: a checkpoint.


class WeightSource(ABC):
    name: str
    location: str  # Opens the same weights again. Empty for a model in memory.
    lineage: Lineage
    folders: Sequence[Path] = ()  # Those that it reads from, which no output may overlap.
    # An adapter in memory, which comes without the files that were or will be saved with it.
    adapter_in_memory: Literal["loaded", "trainable"] | None = None
    shards: SafetensorsFiles | None = None  # The files behind it, which may have yet to be downloaded.

    def __init__(self, cache: Cache) -> None:
        self.cache, self._tie_is_tested = cache, False
        self._hashing = False
        self._hashed: dict[str, tuple[int, xxhash.xxh3_128]] = {}  # How many of a tensor's elements, from the first.

    @property
    @abstractmethod
    def config(self) -> dict[str, Any]:
        """Return the config as config.json holds it."""

    @property
    @abstractmethod
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Return the tensors as a checkpoint stores them: under its names, and not decoded."""

    @abstractmethod
    def read(self, name: str, start: int, shape: tuple[int, ...], pinned: bool = False) -> Tensor:
        """A run of one of `tensors`, from element `start`, as a new tensor on the host. Threads call this at once."""

    @property
    @abstractmethod
    def side_files(self) -> SideFiles:
        """Those that a checkpoint of this model needs."""

    @cached_property
    def fingerprint(self) -> str:
        """Names config and weights by content. It is part of the key of every analysis."""
        return digest(self.config, self._tensors_hash)

    @property
    def stamp(self) -> str:
        """Changes whenever the weights may have, and is cheaper than the fingerprint where it can be."""
        return self.fingerprint

    @cached_property
    def content_hash(self) -> str:
        """A hash of the tensors and of what the config means, so a model in memory and its saved folder share it."""
        from workbench.checkpoint.config import effective_config

        return digest(effective_config(self.config), self._tensors_hash)

    @contextmanager
    def hashing_in_passing(self) -> Iterator[None]:
        """What one thread reads meanwhile need not be read again for `content_hash`."""
        self._hashing = "_tensors_hash" not in vars(self)
        try:
            yield
        finally:
            self._hashing = False

    def _passing(self, name: str, start: int, run: Tensor) -> Tensor:
        from workbench.checkpoint.decoding import bytes_of

        if self._hashing and start == (found := self._hashed.get(name, (0, xxhash.xxh3_128())))[0]:
            found[1].update(bytes_of(run))
            self._hashed[name] = start + run.numel(), found[1]
        return run

    @cached_property
    def _tensors_hash(self) -> str:
        return self._hash_tensors()

    def _hash_tensors(self) -> str:
        from workbench.checkpoint.decoding import bytes_of

        layout, hashes = self.layout, {}
        for name, tensor in self.tensors.items():
            if name not in layout.dropped:
                (done, state), count = self._hashed.pop(name, (0, xxhash.xxh3_128())), math.prod(tensor.shape)
                for start in range(done, count, _HASHED_ELEMENTS):
                    state.update(bytes_of(self.read(name, start, (min(_HASHED_ELEMENTS, count - start),))))
                hashes[layout.full_name(name)] = tensor.dtype, tensor.shape, state.hexdigest()
        return digest(hashes)

    @cached_property
    def decoded(self) -> Decoded:
        """The tensors that the model computes with: those in 8 or 4 bits as 16-bit ones, and no scales."""
        return decoded_view(self.name, self.config, self.tensors)

    @cached_property
    def layout(self) -> Layout:
        """A tie that config.json claims is tested here if the weights are at hand, and else by `settle_tie`."""
        layout = build_layout(self.name, self.config, self.decoded.tensors.values(), self._loader)
        copies = tied_copies(layout, self.decoded.tensors)
        at_hand = not self.unfetched.keys() & {
            shard for pair in copies for name in pair for shard in self.shards_of(name)
        }
        return self._followed(layout) if at_hand else layout

    def settle_tie(self) -> None:
        """Fetch what shows whether the head is a copy of the embedding, if that has not been seen yet."""
        if not self._tie_is_tested:
            self.layout = self._followed(self.layout)

    @property
    def is_narrowed_to_float16(self) -> bool:
        first = next(layer for layer in self.layout.layers if layer.in_decoder)
        return self.layout.dtype == "F16" and self.decoded.tensors[first.tensor].dtype == "F32"

    def widen_range(self) -> None:
        """Write bfloat16 in the place of float16."""
        stored, layout = self.decoded.tensors, self.layout
        others = (t if t.dtype == stored[t.name].dtype else t._replace(dtype="BF16") for t in layout.others)
        self.layout = replace(layout, dtype="BF16", others=tuple(others))

    def _followed(self, layout: Layout) -> Layout:
        """Use a head of the file's own even where the config says that it is tied, as transformers does."""
        tensors = self.decoded.tensors
        are_copies = all(self.are_equal(*pair) for pair in tied_copies(layout, tensors))
        self._tie_is_tested = True
        if are_copies:
            return layout
        config = untied(self.config)
        return build_layout(self.name, config, tensors.values(), loader_if_needed(self.name, config, tensors))

    def are_equal(self, head: str, embedding: str) -> bool:
        """Compare what is stored for two tensors, with their scales if they are encoded."""
        stored = [self._stored_as(name) for name in (head, embedding)]
        if [self.tensors[name].shape for name in stored[0]] != [self.tensors[name].shape for name in stored[1]]:
            return False
        return all(
            self.read(one, run.start, (len(run),)).float().equal(self.read(other, run.start, (len(run),)).float())
            for one, other in zip(*stored, strict=True)
            for run in runs_of(math.prod(self.tensors[one].shape), _HASHED_ELEMENTS)
        )

    def _stored_as(self, tensor: str) -> list[str]:
        encoding = self.decoded.encodings.get(tensor)
        return list(filter(None, (encoding.data, encoding.scale, encoding.extra))) if encoding else [tensor]

    @cached_property
    def stacks(self) -> dict[str, Stack]:
        """The stacked experts whose rows have to be put in order."""
        found = {name: stack_of(tensor, self.config, self._loader) for name, tensor in self.decoded.tensors.items()}
        return {name: stack for name, stack in found.items() if stack and (stack.transposed or stack.interleaved)}

    @cached_property
    def _loader(self) -> Loader | None:
        return loader_if_needed(self.name, self.config, self.decoded.tensors)

    @property
    def unfetched(self) -> dict[str, int]:
        """Bytes of each shard that is still only on the Hub."""
        return self.shards.unfetched if self.shards else {}

    def shards_of(self, tensor: str) -> list[str]:
        """Those that a decoded tensor is made from: a scale can lie in another shard than its weight."""
        if tensor.endswith(LOADED) and (placement := placement_of(self.layout)):
            return [shard for source in placement.rearranged[tensor].sources for shard in self.shards_of(source)]
        if tensor not in self.decoded.tensors:  # A format makes it from the config.
            return []
        return [self.tensors[name].file for name in self._stored_as(tensor)]


class SafetensorsSource(WeightSource):
    """A checkpoint in a folder or on the Hub. Opening it reads the config, and `layout` the headers."""

    shards: SafetensorsFiles

    def __init__(self, repository: Repository, cache: Cache) -> None:
        super().__init__(cache)
        self.repository, self.shards = repository, SafetensorsFiles(repository)
        self.name, self.location, self.folders = repository.name, repository.location, [repository.folder]
        self.lineage = Lineage(revision=repository.revision)
        self._config = repository.config

    @property
    def config(self) -> dict[str, Any]:
        return self._config

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        tensors = self.shards.tensors
        for path in filter(Path.is_file, self.repository.folder.glob("tokenizer*")):
            with path.open("rb") as stream:  # Else a checkpoint would get the pointer.
                require_real_file(stream.read(len(LFS_POINTER)), path)
        return tensors

    def read(self, name: str, start: int, shape: tuple[int, ...], pinned: bool = False) -> Tensor:
        return self._passing(name, start, self.shards.read(name, start, shape, pinned))

    @cached_property
    def side_files(self) -> SideFiles:
        return SideFiles.of(self.repository)

    @cached_property
    def fingerprint(self) -> str:
        """This is made from the files' hashes, which the Hub knows without a download."""
        return digest(self.config, [self.repository.sha256(shard, self.cache) for shard in self.shards.files])

    @property
    def stamp(self) -> str:
        return digest(self.config, self.repository.stamp(self.shards.files))

    def _hash_tensors(self) -> str:
        size = sum(tensor.nbytes for tensor in self.tensors.values())
        return self.cache.remembered_hash(f"weights-{self.fingerprint}", size, super()._hash_tensors)


# A tied model, seen as if its files held the embedding a second time as the head.


class UntiedSource(WeightSource):
    """It computes what the tied model does, so it keeps that one's identity, and analyses of that one hold."""

    def __init__(self, tied: WeightSource) -> None:
        super().__init__(tied.cache)
        self.name, self.location, self.lineage = tied.name, tied.location, tied.lineage
        self.folders, self.shards, self.adapter_in_memory = tied.folders, tied.shards, tied.adapter_in_memory
        self._tied, self._tie_is_tested = tied, True
        self._table = next(layer.tensor for layer in tied.layout.layers if layer.is_input_embedding)
        self.layout = untied_layout(tied.layout)

    @property
    def config(self) -> dict[str, Any]:
        return untied(self._tied.config)

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        head = f"{HEAD}.weight"
        return {**self._tied.tensors, head: self._tied.tensors[self._table]._replace(name=head)}

    def read(self, name: str, start: int, shape: tuple[int, ...], pinned: bool = False) -> Tensor:
        return self._tied.read(self._table if name == f"{HEAD}.weight" else name, start, shape, pinned)

    @property
    def side_files(self) -> SideFiles:
        return self._tied.side_files

    @cached_property
    def fingerprint(self) -> str:
        return self._tied.fingerprint

    @property
    def stamp(self) -> str:
        return self._tied.stamp

    @cached_property
    def content_hash(self) -> str:
        return self._tied.content_hash
