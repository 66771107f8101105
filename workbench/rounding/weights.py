"""A model under a recipe: what the writer, the trials and the baselines all consume."""

from collections.abc import Hashable, Mapping
from typing import Protocol

from torch import Tensor

from workbench.checkpoint.attention import CacheScales
from workbench.checkpoint.layout import Layer
from workbench.model.model import Model
from workbench.model.weights import Weights
from workbench.schemes.grids import Grid, Quantized
from workbench.schemes.inputs import input_grid
from workbench.schemes.scheme import FULL, Assignment, Scheme


class QuantizedLayers(Protocol):
    """Gives any prepared layer under any prepared scheme. Threads call it at once."""

    @property
    def key(self) -> Hashable:
        """Equal keys give equal layers."""

    def quantized(self, layer: Layer, scheme: Scheme, rows: range | None = None) -> Quantized: ...

    def input_scale(self, layer: Layer, scheme: Scheme) -> float | None: ...


class QuantizedWeights(Weights):
    """The source's weights, with the assigned layers exactly as they are written. Made by `Quantizer.weights`."""

    def __init__(
        self, model: Model, assignment: Assignment, layers: QuantizedLayers, cache: Mapping[int, CacheScales]
    ) -> None:
        """`cache` has the blocks whose KV cache is in FP8."""
        super().__init__(model.reader)
        self.assignment, self.cache, self._layers = assignment, cache, layers

    def quantized(self, layer: Layer, rows: range | None = None) -> Quantized | None:
        """Codes and scales; None for a layer that stays at 16 bits."""
        scheme = self.assignment.get(layer.name)
        return self._layers.quantized(layer, scheme, rows) if scheme else None

    def input_scale(self, layer: Layer) -> float | None:
        """Of a layer whose inputs are rounded under a stored scale."""
        return self._layers.input_scale(layer, self.assignment.get(layer.name, FULL))

    def tag(self, content: Layer | str) -> Hashable:
        scheme = self.assignment.get(content.name) if isinstance(content, Layer) else None
        return scheme and (self._layers.key, scheme)

    def layer(self, layer: Layer) -> Tensor:
        quantized = self.quantized(layer)
        return super().layer(layer) if quantized is None else quantized.values()

    def input_grid(self, layer: Layer) -> Grid | None:
        return input_grid(self.assignment.get(layer.name, FULL), self.input_scale(layer))

    def cache_scales(self, block: int) -> CacheScales | None:
        return self.cache.get(block)
