"""Exact sizes from shapes alone."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import NamedTuple

from workbench.checkpoint.layout import Layer, Layout
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.targets.codec import Codec
from workbench.targets.target import Target
from workbench.util.console import size_text


class Size(NamedTuple):
    bytes: int  # Of all files of tensors, headers included.
    bpw: float  # Over the searched or quantized layers, scales and zero points included.

    def __str__(self) -> str:
        return f"{size_text(self.bytes)}, {self.bpw:.3f} bits per weight"


@lru_cache(maxsize=8)
def _remembered(layout: Layout, codec: Codec) -> tuple[int, Callable[[Layer, Scheme], tuple[int, int]]]:
    """Shared by all sizers of a model, since every search, fit and click in the explorer makes one."""
    return codec.fixed_bytes(layout), cache(lambda layer, scheme: codec.layer_bytes(layer, scheme, layout))


class Sizer:
    def __init__(self, layout: Layout, target: Target) -> None:
        self.layout, self.target = layout, target
        self.fixed, self._layer_bytes = _remembered(layout, target.codec)

    def split(self, layers: Iterable[Layer], scheme: Scheme) -> tuple[int, int]:
        """Bytes of data and of header for these layers."""
        data = header = 0
        for layer, count in self.layout.tally(layers).items():
            own_data, own_header = self._layer_bytes(layer, scheme)
            data, header = data + count * own_data, header + count * own_header
        return data, header

    def bytes(self, layers: Iterable[Layer], scheme: Scheme) -> int:
        return sum(self.split(layers, scheme))

    def size(self, assignment: Assignment) -> Size:
        total, counted, weights = self.fixed, 0, 0
        representatives = self.layout.representatives
        for (name, given), count in Counter(
            zip(representatives.values(), map(assignment.get, representatives), strict=True)
        ).items():
            layer, scheme = self.layout.by_name[name], given or FULL
            data, header = self._layer_bytes(layer, scheme)
            total += count * (data + header)
            if scheme.quantized or self.target.rules.searches(layer):
                counted, weights = counted + count * data, weights + count * layer.weights
        return Size(total, 8 * counted / max(weights, 1))
