"""The sets of weights that a model can be run with."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from workbench.checkpoint.layout import Layer
from workbench.checkpoint.reader import Reader
from workbench.schemes.floats import float_grid
from workbench.schemes.grids import Grid
from workbench.schemes.scheme import Assignment, Scheme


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

    def input_grid(self, layer: Layer) -> Grid | None:
        """What the runtime rounds the layer's inputs to, if anything."""
        return None


class RoundedWeights(Weights):
    """The source's, with the assigned layers as they would be written."""

    def __init__(
        self,
        reader: Reader,
        assignment: Assignment,
        values: Callable[[Layer, Scheme], Tensor],
        input_scale: Callable[[Layer, Scheme], float | None] = lambda *_: None,
    ) -> None:
        super().__init__(reader)
        self.assignment, self.values, self._input_scale = assignment, values, input_scale

    def tag(self, content: Layer | str) -> Hashable:
        scheme = self.assignment.get(content.name) if isinstance(content, Layer) else None
        return scheme and (self.values, scheme)

    def layer(self, layer: Layer) -> Tensor:
        scheme = self.assignment.get(layer.name)
        return self.values(layer, scheme) if scheme else super().layer(layer)

    def input_grid(self, layer: Layer) -> Grid | None:
        scheme = self.assignment.get(layer.name)
        return float_grid(scheme, self._input_scale(layer, scheme)) if scheme and scheme.act_bits < 16 else None
