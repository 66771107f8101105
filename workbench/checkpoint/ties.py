"""Heads that a config ties to the embedding, and layouts in which they are untied."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout

if TYPE_CHECKING:
    pass

HEAD = "lm_head"  # Of a model that we untie.


def tied_copies(layout: Layout, tensors: Mapping[str, TensorInfo]) -> list[tuple[str, str]]:
    """Each head that is dropped as a copy, with the embedding."""
    embeddings = [layer.tensor for layer in layout.layers if layer.is_input_embedding]
    return [(name, embeddings[0]) for name in layout.dropped if layout.tied and len(tensors[name].shape) == 2]


def untied(config: Mapping[str, Any]) -> dict[str, Any]:
    """For a model whose head differs from its embedding."""
    text = config.get("text_config")
    return {**config, "tie_word_embeddings": False} | ({"text_config": untied(text)} if isinstance(text, dict) else {})


@lru_cache(maxsize=4)
def untied_layout(layout: Layout) -> Layout:
    """With a head of its own, so that it and the embedding can take different schemes."""
    if not layout.tied:
        return layout
    table = next(layer for layer in layout.layers if layer.is_input_embedding)
    head = Layer(HEAD, "head", "head", table.rows, table.columns, f"{HEAD}.weight")
    end = 1 + max(number for number, layer in enumerate(layout.layers) if layer.in_decoder)
    layers = (*layout.layers[:end], head, *layout.layers[end:])
    dropped = {name: reason for name, reason in layout.dropped.items() if name != head.tensor}
    return replace(layout, config=untied(layout.config), tied=False, untied=True, layers=layers, dropped=dropped)


@lru_cache(maxsize=8)
def as_written(layout: Layout, untie: bool, fp8_cache: tuple[int, ...]) -> Layout:
    """A source's layout with the changes that a recipe makes besides its schemes."""
    layout = untied_layout(layout) if untie else layout
    return layout if layout.fp8_cache == fp8_cache else replace(layout, fp8_cache=fp8_cache)
