"""Which schemes a runtime can run on which layers. Importing this does not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from workbench.checkpoint.families import family_of
from workbench.checkpoint.layout import Absmax, Layer, Layout
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import DEFAULT_BITS, Assignment, Pin, Scheme
from workbench.targets.findings import Finding
from workbench.targets.layer_map import LayerMap
from workbench.targets.loading import OLDEST
from workbench.targets.replacement import TransformersLoader

if TYPE_CHECKING:
    from workbench.schemes.grids import Grid


class CostlyTypes(NamedTuple):
    """Types that have a price beside their bytes, so that a search takes them only for a clear gain."""

    words: str
    data_types: frozenset[str]
    least_gain: float  # As a share of the predicted KL.


class SchemeRules(ABC):
    name: str
    widths: tuple[int, ...]  # Below 16 bits.
    group_sizes: tuple[int, ...]
    chooses_groups = True  # False: each width or type has a block size of its own.
    fuses = True  # Whether the runtime needs one scheme for each of vLLM's fused modules.
    default_bits: tuple[int, ...] = DEFAULT_BITS
    low_bits: tuple[int, ...] = ()  # These join the default widths when the budget is low.
    types: Mapping[str, Scheme] = MappingProxyType({})  # The schemes that a pin can name.
    input_widths: tuple[int, ...] = ()  # Of the activations that a search can ask for.
    fp8_cache = False  # Whether the runtime can keep the KV cache in FP8.
    cache_scales = False  # Whether the format then stores scales for it. If not, they are 1.
    replacement: TransformersLoader | None = None  # For a format that transformers loads.
    runtimes: tuple[str, ...] = ()  # Those that `runtime` can name.
    packs_head = False  # Whether all its runtimes are known to load a packed head, which is then searched unasked.
    written = True  # False: it has no files, and so can hold custom schemes.

    custom: tuple[Scheme, ...] = ()  # The custom schemes that `schemes` offers.
    custom_only: frozenset[int] = frozenset()  # The widths at which it offers nothing else.
    runtime: str | None = None  # The one that a file was asked for. By default it is for all.
    act_bits = 16  # Which of them `schemes` offers.
    everything = False  # Whether `schemes` offers every grid of a width, or only the usual one.
    capability = OLDEST  # Of the oldest GPU to serve. Every later one is served too.
    calibrates = True  # False: no text will be run, so `schemes` offers input scales only if `act_bits` asks for them.

    def schemes(self, bits: int, group_sizes: Sequence[int]) -> list[Scheme]:
        """The target's schemes of one of its widths."""
        return [Scheme(bits, size) for size in group_sizes if size in self.group_sizes]

    def menu(self, bits: Iterable[int], group_sizes: Sequence[int]) -> list[Scheme]:
        return [scheme for b in sorted(set(bits) & set(self.widths)) for scheme in self.schemes(b, group_sizes)]

    @property
    def pins(self) -> tuple[Pin, ...]:
        """All that a layer can be pinned at."""
        return *self.widths, 16, *self.types

    def holds(self, scheme: Scheme) -> bool:
        return scheme in self.menu([scheme.bits], self.group_sizes)

    def capability_for(self, schemes: Collection[Scheme]) -> float:
        """The floor under which a checkpoint's baselines take no calibration that it did without."""
        return self.capability

    def searches(self, layer: Layer) -> bool:
        """Whether a search decides this layer without being asked to."""
        return layer.in_decoder

    def searches_head(self, layout: Layout, menu: Sequence[Scheme], tensor_parallel: int) -> bool:
        """Whether a search of this menu also decides an untied head unasked. Baselines then share its scheme."""
        heads = [layer for layer in layout.layers if layer.kind == "head"] if self.packs_head else []
        return any(not self.why_unsupported(x, scheme, layout, tensor_parallel) for x in heads for scheme in menu)

    def why_embedding_kept(self, layout: Layout) -> str | None:
        """Why the input embedding of this model has to stay at 16 bits, even if it is untied."""
        return None

    def unties(self, layout: Layout) -> bool:
        """Whether a tied embedding can be quantized only once the head has a copy of its own."""
        return False

    def why_model_unsupported(self, layout: Layout) -> str | None:
        """Why this model cannot go to this target at all, with the remedy."""
        if family_of(layout.model_type).plain_stacks or all(layer.stack_row is None for layer in layout.layers):
            return None
        return f"How {self.name} lays out the experts of {layout.model_type} is not known. Use the autoround target."

    def why_model_wrong(self, layout: Layout) -> str | None:
        """Return the part of `why_model_unsupported` that holds whichever tool writes the checkpoint."""
        return self.replacement.why_model_unsupported(layout) if self.replacement else None

    @abstractmethod
    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        """Why the runtime cannot run this layer under this scheme."""

    def why_not_written(self, layer: Layer, scheme: Scheme) -> str | None:
        """Why we do not write this layer under this scheme, although the runtime could run it."""
        unreached = scheme.calibrated and layer.kind in ("tower", "extra")
        return "no calibration text reaches it to give an input scale" if unreached else None

    def why_unsupported(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int = 1) -> str | None:
        """Why this layer cannot take a scheme that the target holds; None if it can."""
        reason = self.why_not_written(layer, scheme) or self.why_not_runnable(layer, scheme, layout, tensor_parallel)
        return reason or (self.replacement.why_kept(layer, layout) if self.replacement else None)

    def decisions(self, layout: Layout, fuse: bool = True) -> dict[str, list[Layer]]:
        """All layers, in groups that must share a scheme. A block's routed experts do, at least by projection."""
        return _grouped(layout, ("fused" if fuse else "container") if self.fuses else "projection")

    def choices(self, layout: Layout, fuse: bool, pinned: Mapping[str, Pin]) -> dict[str, list[Layer]]:
        """The groups to which a search gives one scheme, when some layers are pinned at these widths."""
        return self.decisions(layout, fuse)

    def offered(self, layers: Sequence[Layer], schemes: list[Scheme], layout: Layout) -> list[Scheme]:
        """Those of a group's legal schemes that a search may choose."""
        return schemes

    @property
    def costly_types(self) -> Sequence[CostlyTypes]:
        """In the order in which a search tries to do without them."""
        return ()

    def unmeasured_width(self, layer: Layer, bits: Sequence[int], layout: Layout) -> int | None:
        """Return the width, of a menu's `bits`, that a search gives a layer which no text reaches. None keeps it."""
        return None

    def why_only_vllm(self, schemes: Assignment, layout: Layout) -> str | None:
        """Why transformers, which loads this format, would misread or refuse this mix."""
        return self.why_misread(schemes, layout)

    def why_misread(self, schemes: Assignment, layout: Layout) -> str | None:
        """The part of `why_only_vllm` in which transformers may give no error."""
        return None

    def needs(self, schemes: Iterable[Scheme]) -> str | None:
        """Return what these schemes ask of a runtime beyond what the target's default menu does."""
        return None

    @property
    def needed_by_all(self) -> str | None:
        """The same for a mix of all its widths."""
        return self.needs(self.menu(self.widths, self.group_sizes))

    def advice(self, schemes: Iterable[Scheme], layout: Layout | None) -> list[str]:
        """What users should know about running these schemes."""
        return []

    @abstractmethod
    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        """The grid for all of a layer's rows. `absmax` is called only by grids that have a global scale."""

    def kernel_findings(self, schemes: Assignment, layout: Layout, tensor_parallel: int) -> list[Finding]:
        """Layers that miss the runtime's fast kernels."""
        return []

    def why_not_in_vllm(self, layout: Layout, written: bool = False) -> str | None:
        """Return why vLLM gets this model wrong under any schemes. With `written`, `layout` is a checkpoint's."""
        return None

    def why_not_on_other_counts(self, schemes: Assignment, layout: Layout, tensor_parallel: int) -> str | None:
        """A warning of other numbers of GPUs, on which the runtime would go wrong without an error."""
        return None

    def key_findings(self, layer_map: LayerMap, layout: Layout, schemes: Assignment) -> list[Finding]:
        """Keys of a config in this format that the runtime reads otherwise than the format's own tool does."""
        return []

    def name_findings(self, layer_map: LayerMap) -> list[Finding]:
        """What `why_not_runnable` can tell from a map alone, when no model is at hand."""
        return []


@lru_cache(maxsize=4)
def _grouped(layout: Layout, by: str) -> dict[str, list[Layer]]:
    groups: dict[str, list[Layer]] = {}
    for layer in layout.layers:
        groups.setdefault(getattr(layer, by) or layer.name, []).append(layer)
    return groups


def require_tensor_parallel(size: int) -> None:
    if size < 1:
        raise WorkbenchError(f"The tensor-parallel size is {size}. Give the number of GPUs, 1 or more.")
