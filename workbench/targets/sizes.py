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

    def read_share(self, layer: Layer) -> float:
        """How much of a layer generating one token reads. Of an embedding it is one row, unless it is also the head."""
        if layer.kind == "expert":
            return self.layout.active_share
        if layer.kind == "embedding":
            return 1.0 if layer.is_input_embedding and self.layout.tied else 1 / layer.rows
        return 0.0 if layer.kind == "tower" or self.layout.is_extra(layer.name) else 1.0

    def read_per_token(self, assignment: Assignment) -> int:
        """Bytes of weights that generating one token for one sequence reads, which bounds its speed."""
        counts = self._counts(assignment).items()
        return round(sum(n * self.read_share(x) * self._layer_bytes(x, s)[0] for (x, s), n in counts))

    def _counts(self, assignment: Assignment) -> dict[tuple[Layer, Scheme], int]:
        names = self.layout.representatives
        counts = Counter(zip(names.values(), map(assignment.get, names), strict=True))
        found = Counter[tuple[Layer, Scheme]]()
        for (name, scheme), count in counts.items():
            found[self.layout.by_name[name], scheme or FULL] += count
        return found

    def size(self, assignment: Assignment) -> Size:
        total, counted, weights = self.fixed, 0, 0
        for (layer, scheme), count in self._counts(assignment).items():
            data, header = self._layer_bytes(layer, scheme)
            total += count * (data + header)
            if scheme.quantized or self.target.rules.searches(layer):
                counted, weights = counted + count * data, weights + count * layer.weights
        return Size(total, 8 * counted / max(weights, 1))
