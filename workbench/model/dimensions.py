"""The sizes of a model that memory, disk and time follow from. Importing this does not import torch."""

import sys
from collections import Counter, defaultdict
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from workbench.checkpoint.attention import cache_bytes
from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import WorkbenchError
from workbench.schemes.roundings import GPTQ
from workbench.schemes.scheme import Scheme


class Shape(NamedTuple):
    """Layers that gptq can round together. They sort in the order in which it takes them: the widest last."""

    columns: int
    rows: int
    kind: str

    @classmethod
    def of(cls, layer: Layer) -> "Shape":
        return cls(layer.columns, layer.rows, layer.kind)

    def batch(self, elements: int) -> int:
        """How many have about this many numbers in their weights and matrices. Even, for an expert's gate and up."""
        count = elements // (self.columns * (self.rows + self.columns) + self.rows**2 * (self.kind == "linear"))
        return max(1, count - count % 2)


class Block(NamedTuple):
    shapes: tuple[tuple[Shape, int, int], ...]  # In order, with the number of layers and of those that have a G.
    active_share: float  # Of its experts, for one token.

    @property
    def weights(self) -> int:
        return sum(count * shape.rows * shape.columns for shape, count, _ in self.shapes)

    @property
    def layers(self) -> int:
        return sum(count for _, count, _ in self.shapes)

    @property
    def active(self) -> list[tuple[Shape, float]]:
        """How many layers of each shape a token goes through."""
        return [(x, count * (self.active_share if x.kind == "expert" else 1)) for x, count, _ in self.shapes]

    @property
    def numbers(self) -> float:
        """That go into and come out of its layers, for one token."""
        return sum(count * (shape.rows + shape.columns) for shape, count in self.active)


class Dimensions(NamedTuple):
    blocks: dict[Block, int]  # Each different one, and how often it occurs.
    outside: int  # Weights of the embeddings and the head.
    vocabulary: int
    hidden: int
    statistics: int  # Numbers in an analysis, but for the weights of tokens.
    scored_heads: int  # Attention heads whose scores are held whole. torch's fused attention holds none.

    @property
    def depth(self) -> int:
        return sum(self.blocks.values())

    @property
    def weights(self) -> int:
        return self.outside + sum(count * block.weights for block, count in self.blocks.items())

    @property
    def active(self) -> float:
        """The weights that one token is multiplied by."""
        in_blocks = (count * n * x.rows * x.columns for block, count in self.blocks.items() for x, n in block.active)
        return self.vocabulary * self.hidden + sum(in_blocks)

    @property
    def matrix_terms(self) -> float:
        """The operations that one token adds to the sums of H and G."""
        return 1.3 * sum(
            count * (reached * shape.columns**2 + two_sided * shape.rows**2)
            for block, count in self.blocks.items()
            for (shape, _, two_sided), (_, reached) in zip(block.shapes, block.active, strict=True)
        )


@lru_cache(maxsize=4)
def dimensions(layout: Layout) -> Dimensions:
    layers = [layer for layer in layout.layers if layer.kind not in ("tower", "extra")]
    by_block: dict[int | None, list[Layer]] = defaultdict(list)
    for layer in layers:
        by_block[layer.block].append(layer)
    outside = by_block.pop(None, [])

    def block(own: list[Layer]) -> Block:
        two_sided = Counter(Shape.of(x) for x in own if GPTQ.needs_output_hessian(x, Scheme(4, 32), sys.maxsize))
        counts = sorted(Counter(map(Shape.of, own)).items())
        return Block(tuple((shape, count, two_sided[shape]) for shape, count in counts), layout.active_share)

    with_sinks = any(tensor.name.endswith(".sinks") for tensor in layout.others)
    return Dimensions(
        Counter(map(block, by_block.values())),
        sum(layer.weights for layer in outside),
        max((layer.rows for layer in outside), default=1),
        layout.count("hidden_size", "n_embd", default=min((layer.columns for layer in outside), default=1)),
        sum(layer.rows + 10 * layer.columns for layer in layers),  # The columns of each fold.
        layout.count("num_attention_heads") * with_sinks,
    )


def cached_numbers(layout: Layout, length: int) -> int:
    """Keys and values of one window."""
    with suppress(WorkbenchError):  # No attention, so no cache that grows.
        return sum(cache_bytes(layout, length)) // 2
    return 0
