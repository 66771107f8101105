"""Heads that a config ties to the embedding, and whether the weights bear that out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layout
from workbench.util.runs import runs_of

if TYPE_CHECKING:
    from workbench.checkpoint.source import WeightSource

_ROWS = 4096  # Compared at a time.


def tied_copies(layout: Layout, tensors: Mapping[str, TensorInfo]) -> list[tuple[str, str]]:
    """Each head that is dropped as a copy, with the embedding."""
    embeddings = [layer.tensor for layer in layout.layers if layer.is_input_embedding]
    return [(name, embeddings[0]) for name in layout.dropped if layout.tied and len(tensors[name].shape) == 2]


def are_equal(source: WeightSource, head: str, embedding: str) -> bool:
    from workbench.checkpoint.reader import Reader

    shape, read = source.decoded.tensors[head].shape, Reader(source).plain
    runs = runs_of(shape[0], _ROWS)
    same_shape = shape == source.decoded.tensors[embedding].shape
    return same_shape and all(read(head, rows).float().equal(read(embedding, rows).float()) for rows in runs)


def untied(config: Mapping[str, Any]) -> dict[str, Any]:
    """For a model whose head differs from its embedding."""
    text = config.get("text_config")
    return {**config, "tie_word_embeddings": False} | ({"text_config": untied(text)} if isinstance(text, dict) else {})
