"""Which of llama.cpp's types a layer can take."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING

from workbench.checkpoint.layout import Absmax, Layer, Layout
from workbench.schemes.scheme import TYPES, Pin, Scheme
from workbench.targets.gguf.context import Limit, context_limit
from workbench.targets.gguf.names import (
    gguf_name,
)
from workbench.targets.gguf.template import (
    template_of,
)
from workbench.targets.rules import CostlyTypes, SchemeRules

if TYPE_CHECKING:
    from workbench.schemes.grids import Grid

# No CPU repacks these for its fast products, and the codebooks are also slow to look up there.
_SLOW_TYPES = (
    CostlyTypes("The slower iq2 and iq3 types", frozenset(x for x in TYPES if TYPES[x].scheme.has_codebook), 0.05),
    CostlyTypes("The slower iq4_xs, q4_1 and q5_1", frozenset({"iq4_xs", "q4_1", "q5_1"}), 0.05),
)
_DRAFTING_BITS = 4


class GgufRules(SchemeRules):
    name = "gguf"
    widths = (2, 3, 4, 5, 6, 8)
    group_sizes = (16, 32)
    chooses_groups = False
    fuses = False
    default_bits = (3, 4, 5, 6, 8, 16)
    low_bits = (2,)
    types = MappingProxyType({name: block.scheme for name, block in TYPES.items()})

    def schemes(self, bits: int, group_sizes: Sequence[int]) -> list[Scheme]:
        """Each type has its own block size, so `group_sizes` has no say."""
        return [block.scheme for block in TYPES.values() if block.scheme.bits == bits]

    def searches(self, layer: Layer) -> bool:
        return layer.in_decoder or (layer.kind in ("embedding", "head") and gguf_name(layer.name) is not None)

    def decisions(self, layout: Layout, fuse: bool = True) -> dict[str, list[Layer]]:
        return _layers_by_tensor(layout)

    def choices(self, layout: Layout, fuse: bool, pinned: Mapping[str, Pin]) -> dict[str, list[Layer]]:
        """Gate and up take one type, which llama.cpp's fused CUDA kernel needs, unless pins set them apart."""
        groups = self.decisions(layout)
        by_role = {(layers[0].block, layers[0].role): name for name, layers in groups.items() if layers[0].in_decoder}
        together = {}
        for (block, role), gate in by_role.items() if fuse else ():
            if role.endswith("gate") and (up := by_role.get((block, role.removesuffix("gate") + "up"))):
                pins = {pinned[x.name] for x in (*groups[gate], *groups[up]) if x.name in pinned}
                if len(pins) < 2 and groups[gate][0].columns == groups[up][0].columns:
                    together[gate] = together[up] = f"{gate.rpartition('.')[0]}.gate_up_proj"
        merged: dict[str, list[Layer]] = {}
        for name, layers in groups.items():
            merged.setdefault(together.get(name, name), []).extend(layers)
        return merged

    def why_model_unsupported(self, layout: Layout) -> str | None:
        """The template says where the rows of any stacked experts go."""
        return None

    def why_not_written(self, layer: Layer, scheme: Scheme) -> str | None:
        if layer.kind in ("tower", "router"):
            return "GGUF keeps routers in float32, and towers in another file"
        return "the converter splits and transposes kv_b_proj" if layer.role == "kv_b" else None

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        block = TYPES.get(scheme.data_type)
        if block and layer.columns % block.weights:
            return f"width {layer.columns} is no multiple of the {block.weights} weights in a {scheme.data_type} block"
        return None

    def why_unsupported(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int = 1) -> str | None:
        if reason := super().why_unsupported(layer, scheme, layout, tensor_parallel):
            return reason
        template, size = template_of(layout), TYPES[scheme.data_type].weights
        if not (parts := template.parts.get(layer.name)):
            return "the converter leaves it out of the file"
        if any(template.tensors[part.tensor].wide for part in parts):
            return "the converter keeps it in float32"
        if template.keeps_mxfp4(layer.name):
            return "its source is in MXFP4, which llama.cpp runs as it is"
        places = template.columns.get(layer.name, ())
        if any(place != places[at - at % size] // size * size + at % size for at, place in enumerate(places)):
            return f"the converter reorders its columns, in shorter runs than a {scheme.data_type} block"
        return None

    def advice(self, schemes: Iterable[Scheme], layout: Layout | None) -> list[str]:
        notes = [note] if layout and (note := template_of(layout).no_mmproj) else []
        # Shapes alone say nothing of a window.
        if layout and not layout.from_shapes and (limit := _declared_limit(layout)):
            notes.append(
                f"The logits of llama.cpp are this model's only within a context of {limit.tokens:,} tokens, since "
                f"{limit.reason}. A file that we write declares no more."
            )
        return notes

    @property
    def costly_types(self) -> Sequence[CostlyTypes]:
        return _SLOW_TYPES

    def unmeasured_width(self, layer: Layer, bits: Sequence[int], layout: Layout) -> int | None:
        """A multi-token predictor only drafts tokens, which the model then checks, so its errors change no answer."""
        if layer.kind != "extra" or layer.name not in template_of(layout).parts:
            return None
        if not (gguf_name(layer.name, blocks=layout.blocks) or "").startswith("blk."):  # No type file could name it.
            return None
        return next((width for width in sorted(bits) if _DRAFTING_BITS <= width < 16), _DRAFTING_BITS)

    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        from workbench.schemes.block_bytes import block_grid

        return block_grid(scheme)


def _declared_limit(layout: Layout) -> Limit | None:
    base = template_of(layout).base
    return context_limit(layout, base.architecture, base.settings) if base else context_limit(layout)


@lru_cache(maxsize=4)
def _layers_by_tensor(layout: Layout) -> dict[str, list[Layer]]:
    """A tensor has one type. Each group is named after its first layer."""
    parts, names, groups = template_of(layout).parts, dict[str, str](), dict[str, list[Layer]]()
    for layer in layout.layers:
        tensors, own = [part.tensor for part in parts.get(layer.name, ())], layer.projection or layer.name
        name = next((names[tensor] for tensor in tensors if tensor in names), own)
        names |= dict.fromkeys(tensors, name)
        groups.setdefault(name, []).append(layer)
    return groups
