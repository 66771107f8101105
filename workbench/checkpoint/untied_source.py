"""A tied model, seen as if its files held the embedding a second time as the head."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.source import WeightSource
from workbench.checkpoint.ties import HEAD, untied, untied_layout

if TYPE_CHECKING:
    from torch import Tensor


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
