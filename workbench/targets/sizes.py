"""Exact sizes from shapes alone."""

from collections.abc import Iterable
from typing import NamedTuple

from workbench.checkpoint.layout import Layer, Layout
from workbench.console import size_text
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.targets.base import Target


class Size(NamedTuple):
    bytes: int  # Of all safetensors files, headers included.
    bpw: float  # Over the searched or quantized layers, scales and zero points included.

    def __str__(self) -> str:
        return f"{size_text(self.bytes)}, {self.bpw:.3f} bits a weight"


class Sizer:
    def __init__(self, layout: Layout, target: Target) -> None:
        self.layout, self.target = layout, target
        self.fixed = target.fixed_bytes(layout)
        self._known: dict[tuple[object, ...], tuple[int, int]] = {}

    def split(self, layers: Iterable[Layer], scheme: Scheme) -> tuple[int, int]:
        """Bytes of data and of header for these layers."""
        data = header = 0
        for layer in layers:
            # Tens of thousands of experts share a few sizes.
            alike = (len(layer.name), layer.role, layer.expert == 0) if layer.kind == "expert" else layer.name
            key = (alike, layer.rows, layer.columns, scheme)
            if key not in self._known:
                self._known[key] = self.target.layer_bytes(layer, scheme, self.layout)
            data, header = data + self._known[key][0], header + self._known[key][1]
        return data, header

    def bytes(self, layers: Iterable[Layer], scheme: Scheme) -> int:
        return sum(self.split(layers, scheme))

    def size(self, assignment: Assignment) -> Size:
        total, counted, weights = self.fixed, 0, 0
        for layer in self.layout.layers:
            scheme = assignment.get(layer.name, FULL)
            data, header = self.split([layer], scheme)
            total += data + header
            if scheme.quantized or self.target.searches(layer):
                counted, weights = counted + data, weights + layer.weights
        return Size(total, 8 * counted / max(weights, 1))
