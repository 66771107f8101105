"""The sets of weights that a model can be run with."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from workbench.checkpoint.attention import CacheScales
from workbench.checkpoint.layout import Layer
from workbench.checkpoint.reader import Reader
from workbench.schemes.grids import Grid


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
