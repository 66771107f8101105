"""The sets of weights that a model can be run with."""

from collections.abc import Collection, Hashable, Mapping
from functools import cached_property
from types import MappingProxyType

import torch
from torch import Tensor

from workbench.checkpoint.attention import CacheScales
from workbench.checkpoint.layout import Layer, Layout, without_tensors
from workbench.checkpoint.reader import Reader
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.schemes.grids import Grid
from workbench.schemes.scheme import Scheme
from workbench.targets.target import Target


class Weights:
    """The source's own."""

    def __init__(self, reader: Reader, device: torch.device | None = None) -> None:
        self.reader, self.device = reader, device

    def tag(self, content: Layer | str) -> Hashable:
        """Equal tags mean equal values, which need not be loaded again."""
        return None

    def layer(self, layer: Layer) -> Tensor:
        """[rows, columns]"""
        return self.reader.weight(layer, self.device)

    def tensor(self, name: str) -> Tensor:
        return self.reader.plain(name)

    def own_head(self) -> Tensor | None:
        """Return the head of a checkpoint that unties the head from the embedding."""
        return None

    def input_grid(self, layer: Layer) -> Grid | None:
        """What the runtime rounds the layer's inputs to, if anything."""
        return None

    def cache_scales(self, block: int) -> CacheScales | None:
        """Return the scales of a block whose keys and values the runtime keeps in FP8."""
        return None


class ReplacedWeights(Weights):
    """The source's, but for some layers whose values are given."""

    def __init__(self, reader: Reader, values: Mapping[str, Tensor], device: torch.device | None = None) -> None:
        super().__init__(reader, device)
        self._values = values

    def tag(self, content: Layer | str) -> Hashable:
        return self if isinstance(content, Layer) and content.name in self._values else None

    def layer(self, layer: Layer) -> Tensor:
        return self._values[layer.name] if layer.name in self._values else super().layer(layer)


class WrittenWeights(Weights):
    """A checkpoint's weights, decoded, under the names of its source's layout."""

    files: TensorFiles
    layout: Layout  # The source's, with all that sizes another mix in this checkpoint's files.
    target: Target
    assignment: dict[str, Scheme]
    dtype: str  # What loaders run it in.
    cache: Mapping[int, CacheScales] = MappingProxyType({})  # Of the blocks whose KV cache is served in FP8.
    absent: Collection[str] = ()  # The source's layers and other tensors that it may lack, and does.

    @cached_property
    def held_layout(self) -> Layout:
        """The layout without what the checkpoint lacks, so that other mixes are sized over the same tensors."""
        return without_tensors(self.layout, self.absent)

    def cache_scales(self, block: int) -> CacheScales | None:
        return self.cache.get(block)

    def tag(self, content: Layer | str) -> Hashable:
        return self

    def stored(self, name: str) -> Tensor:
        return self.files.read(name, 0, self.files.tensors[name].shape)

    def rows_held(self, layer: Layer) -> int:
        """A format may leave out the last rows of an embedding, which no token names."""
        return layer.rows
