"""AutoRound checkpoints."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.families import (
    HEADS,
    NUMBERED_PROJECTIONS,
    family_of,
    first_expert,
    is_read_in_initialisation,
)
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Absmax, Layer, Layout, full_name
from workbench.checkpoint.placement import Placement
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets.autoround.config import AutoRoundConfig
from workbench.targets.codec import TensorCodec
from workbench.targets.container import TensorSpec
from workbench.targets.layer_map import LayerMap
from workbench.targets.loading import VLLM, UsageSnippets, checked_in, in_transformers
from workbench.targets.replacement import TransformersLoader
from workbench.targets.target import Target
from workbench.targets.vllm import MARLIN_WIDTHS, NUMBERED_EXPERTS, Experts
from workbench.targets.vllm_rules import Lookup, VllmRules, in_autoround
from workbench.util.names import regex_matcher

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.checkpoint.loader import Loader
    from workbench.schemes.grids import Grid, Quantized


# What auto-round (0.16) does to a model before transformers loads the tensors.


class AutoRoundReplacement(TransformersLoader):
    name = "autoround"
    packed = "qweight"

    def why_not_replaced(self, path: str, loader: Loader) -> str | None:
        if (kind := type(loader.modules[path]).__name__) not in ("Linear", "Conv1D"):
            return f"auto-round replaces plain Linears only, and not {kind}"
        if (parent := loader.modules[path.rpartition(".")[0]])._non_persistent_buffers_set:
            return f"auto-round would leave the buffers of {type(parent).__name__} unset"
        if re.search(r"\.\d+\.", path) and any(re.search(key, path) for key in _never_converted(loader)):
            return "auto-round never replaces a model's last layer"
        return None

    def why_experts_not_replaced(self, layer: Layer, placement: Placement) -> str | None:
        path = placement.containers[layer.fused or ""]
        if placement.loader.model.config.model_type == "llama4":
            return "auto-round weighs the outputs of its experts, where Llama 4 weighs their inputs"
        if not _is_unstacked(path, placement.loader):
            return f"auto-round does not replace {type(placement.loader.modules[path]).__name__}"
        if is_read_in_initialisation(placement.loader.modules, path, by_parent_only=True):
            return "it reads the stacked experts while it sets up the model, and auto-round has removed them"
        if f"{placement.module(layer)}.weight" not in placement.loader.unstacked:
            return f"auto-round has no place for an expert's {layer.name.rpartition('.')[2]}"
        return None

    def why_loading_fails(self, placement: Placement, layout: Layout) -> str | None:
        patched = layout.model_type == "mimo_v2_flash" and "auto_map" not in layout.config
        return "auto-round patches its attention for the model's own code, which breaks it" if patched else None

    def converters(self, loader: Loader) -> list[Any]:
        """It unregisters those of the outermost model_type, so that experts are not stacked again."""
        dropped = [rule.source_patterns for rule in _rules_of(loader.model.config.model_type)]
        return [rule for rule in loader.converters if rule.source_patterns not in dropped]

    def parameters(self, loader: Loader) -> Mapping[str, tuple[int, ...]]:
        return loader.unstacked if all(_is_unstacked(path, loader) for path in loader.experts) else loader.shapes

    def schemes(self, layer_map: LayerMap, loader: Loader) -> Callable[[str], Scheme]:
        renamed = _key_renaming(loader)
        prefixes = tuple(map(renamed, layer_map.prefixes))
        entries = {renamed(key): scheme for key, scheme in layer_map.entries.items()}
        linears = {name.removesuffix(".weight") for name in self.parameters(loader)}
        inexact = (key for key in entries if first_expert(key) not in linears)
        patterns = [(regex_matcher(key), entries[key]) for key in inexact]

        def is_covered(path: str) -> bool:
            return path.startswith(prefixes) if prefixes else bool(re.search(r"\.\d+\.", path))

        def scheme(path: str) -> Scheme:
            if path in loader.modules and self.why_not_replaced(path, loader):
                return FULL
            if path in entries:
                return entries[path]
            # A pattern reaches outside the blocks only if it matches nothing inside them.
            reaching = (
                own
                for matches, own in patterns
                if matches(path) and (is_covered(path) or not any(map(matches, filter(is_covered, linears))))
            )
            return next(reaching, layer_map.default if is_covered(path) else FULL)

        return scheme


def _is_unstacked(path: str, loader: Loader) -> bool:
    return hasattr(loader.modules[path], "is_transposed")


@lru_cache(maxsize=4)
def _never_converted(loader: Loader) -> list[str]:
    from transformers.quantizers.base import get_keys_to_not_convert

    return get_keys_to_not_convert(loader.model)


@lru_cache(maxsize=8)
def _rules_of(model_type: str | None) -> list[Any]:
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    return get_checkpoint_conversion_mapping(model_type) or []


def _key_renaming(loader: Loader) -> Callable[[str], str]:
    """It passes config keys through the model_type's renamings, unless a module's name already starts like one."""
    from transformers.core_model_loading import WeightRenaming

    config = loader.model.config
    own = _rules_of(config.model_type)
    text = _rules_of(getattr(getattr(config, "text_config", None), "model_type", None))
    rules = [rule for rule in own if isinstance(rule, WeightRenaming)] if own else text
    targets = {source: rule.target_patterns[0] for rule in rules for source in rule.source_patterns}
    if any(re.match(source, path) for path in loader.modules for source in targets):
        targets = {}

    def renamed(key: str) -> str:
        for source, target in targets.items():
            with suppress(re.error):
                key = re.sub(source, target, key)
        return key

    return renamed


REPLACEMENT = AutoRoundReplacement()


# Which AutoRound schemes run on which layers.


class AutoRoundRules(VllmRules):
    name = "autoround"
    replacement = REPLACEMENT
    packs_head, humming_from = True, "0.30"
    widths = (2, 3, 4, 5, 6, 8)
    group_sizes = (32, 64, 128, -1)

    def why_model_unsupported(self, layout: Layout) -> str | None:
        return REPLACEMENT.why_model_unsupported(layout)

    def why_name_not_runnable(self, name: str, scheme: Scheme) -> str | None:
        if scheme.bits not in MARLIN_WIDTHS and name.rpartition(".")[2] in HEADS and ".layers." not in name:
            return "vLLM loads an AutoRound head only at 4 or 8 bits"
        if scheme.bits not in MARLIN_WIDTHS and scheme.group_size == -1:
            return "vLLM reads AutoRound's per-row scales only at 4 and 8 bits"
        return super().why_name_not_runnable(name, scheme)

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        if layer.kind == "head" and layer.rows % 64:
            return f"vLLM loads an AutoRound head only for a vocabulary in multiples of 64, not {layer.rows}"
        return super().why_not_runnable(layer, scheme, layout, tensor_parallel)

    def why_not_splittable(self, layer: Layer, scheme: Scheme, tensor_parallel: int) -> str | None:
        if layer.kind == "expert" and scheme.bits in MARLIN_WIDTHS and scheme.group_size > 32:
            scheme = scheme._replace(group_size=32)  # The fallback kernel halves the groups until they fit.
        return super().why_not_splittable(layer, scheme, tensor_parallel)

    def why_unsupported(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int = 1) -> str | None:
        """Halved groups run, but we do not give up Marlin for them."""
        experts = Experts.of(layer, scheme._replace(group_size=32), tensor_parallel)
        reason = super().why_unsupported(layer, scheme, layout, tensor_parallel)
        if not reason and experts and experts.fit_marlin and experts.width % scheme.group_size:
            return f"{experts.shape} would miss Marlin with groups of {scheme.group_size}"
        return reason

    def why_not_in_vllm(self, layout: Layout, written: bool = False) -> str | None:
        expert = next((layer for layer in layout.layers if layer.container), None)
        if expert and layout.decoder_type in NUMBERED_EXPERTS:
            leaf = (expert.name if written else REPLACEMENT.module_name(expert, True, layout)).rpartition(".")[2]
            if leaf not in NUMBERED_PROJECTIONS:
                return (
                    f"auto-round needs names such as {leaf} for the experts of {layout.model_type}, and vLLM, which "
                    "knows only w1, w2 and w3, may skip them without an error."
                )
        return super().why_not_in_vllm(layout, written)

    def lookup(self, layer_map: LayerMap, layout: Layout) -> Lookup:
        return in_autoround(layer_map, layout)

    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        from workbench.schemes.grids import SymmetricGrid

        return SymmetricGrid(scheme)


class AutoRoundCodec(TensorCodec):
    def quantized_specs(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[TensorSpec]:
        name, groups = self.module_name(layer, True, layout), layer.columns // scheme.group(layer.columns)
        return [
            TensorSpec(f"{name}.qweight", "I32", (layer.columns * scheme.bits // 32, layer.rows), row_axis=1),
            TensorSpec(f"{name}.scales", "F16", (groups, layer.rows), row_axis=1),
            TensorSpec(f"{name}.qzeros", "I32", (groups, layer.rows * scheme.bits // 32), row_axis=1),
        ]

    def encode(self, quantized: Quantized, layer: Layer, layout: Layout, input_scale: float | None) -> list[Tensor]:
        import torch

        from workbench.schemes.grids import pack

        bits, scales = quantized.grid.scheme.bits, quantized.scales.scale[..., 0].T
        stored_zero = quantized.codes.new_full((scales.shape[1],), (1 << (bits - 1)) - 1)  # Zero point minus one.
        zeros = pack(stored_zero, bits).view(torch.int32).expand(len(scales), -1)
        return [pack(quantized.codes, bits).view(torch.int32).T, scales.half(), zeros]

    def decode(self, tensors: Sequence[Tensor], scheme: Scheme) -> Tensor:
        from workbench.schemes.grids import unpack

        packed, scales, zeros = tensors
        codes = unpack(packed.T, scheme.bits).float().unflatten(1, (len(scales), -1))
        zero_points = unpack(zeros, scheme.bits).float().T + 1
        return codes.sub_(zero_points[..., None]).mul_(scales.float().T[..., None]).flatten(1)

    def unpacked(
        self, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
    ) -> tuple[list[TensorInfo], dict[str, Scheme]]:
        from workbench.checkpoint.loader import loader_of

        plain, schemes, loader = [], {}, loader_of(config)
        for name, tensor in tensors.items():
            module, _, leaf = name.rpartition(".")
            if leaf == "qweight":
                scales, zeros = tensors.get(f"{module}.scales"), tensors.get(f"{module}.qzeros")
                if not (scales and zeros and all(len(t.shape) == 2 and t.nbytes for t in (tensor, scales, zeros))):
                    raise WorkbenchError(f"{module} lacks valid scales or zero points. Write it again.")
                groups, rows = scales.shape
                bits = max(1, 32 * zeros.shape[1] // rows)
                packed_along_rows = tensor.shape[1] != rows  # As AWQ's packing is.
                columns = tensor.shape[0] if packed_along_rows else 32 * tensor.shape[0] // bits
                shape = (columns, rows) if _is_conv1d(config, loader, module) else (rows, columns)
                plain.append(TensorInfo(f"{module}.weight", "BF16", shape))
                schemes[full_name(config, module)] = Scheme(bits, -(-columns // groups))
            elif leaf not in ("scales", "qzeros", "g_idx"):
                plain.append(tensor)
        return plain, schemes


def _is_conv1d(config: Mapping[str, Any], loader: Loader | None, module: str) -> bool:
    if loader is None:
        return family_of(config.get("model_type")).conv1d
    return type(loader.module_of(f"{module}.weight")).__name__ == "Conv1D"


AUTOROUND = Target.of(
    AutoRoundRules(),
    AutoRoundConfig,
    AutoRoundCodec,
    UsageSnippets(
        "transformers",
        ("auto-round",),
        (in_transformers("auto-round"), VLLM),
        runtimes="vLLM, transformers",
        checked=checked_in("transformers with auto-round"),
    ),
)
