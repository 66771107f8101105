"""compressed-tensors checkpoints: integer groups with or without zero points, FP8 and NVFP4, mixed freely."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.attention import attention_modules
from workbench.checkpoint.families import is_read_in_initialisation
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Absmax, Layer, Layout, full_name
from workbench.checkpoint.placement import Placement, placement_of
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.errors import Wording, WorkbenchError
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES, FP8, FULL, NVFP4, NVFP4_A4, Assignment, Pin, Scheme
from workbench.targets import vllm
from workbench.targets.codec import TensorCodec
from workbench.targets.compressed_tensors import config as maps
from workbench.targets.config_format import ConfigFormat, quantization_section, schemes_by_key
from workbench.targets.container import TensorSpec
from workbench.targets.findings import Finding, findings_by
from workbench.targets.layer_map import LayerMap, Resolution
from workbench.targets.loading import (
    FP8_KERNELS,
    IN_VLLM,
    TRANSFORMERS,
    VLLM,
    UsageSnippets,
    checked_in,
    in_transformers,
)
from workbench.targets.replacement import TransformersLoader
from workbench.targets.target import Target
from workbench.targets.vllm import PACKED_EMBEDDINGS
from workbench.targets.vllm_rules import (
    Lookup,
    VllmRules,
    decode_nvfp4,
    encode_nvfp4,
    in_compressed_tensors,
    scale_findings,
    weight_grid,
)
from workbench.util.names import brief

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.checkpoint.loader import Loader
    from workbench.schemes.grids import Grid, Quantized


# What compressed-tensors does to a model before transformers loads the tensors.


class CompressedTensorsReplacement(TransformersLoader):
    name = maps.NAME
    packed = "weight_packed"
    stays_packed = False

    def why_not_replaced(self, path: str, loader: Loader) -> str | None:
        if type(loader.modules[path]).__name__ == "Conv1D":
            return "it does not replace Conv1D layers"
        if any(key in f"{path}.weight" for key in loader.model._keep_in_fp32_modules_strict or ()):
            return "transformers runs it in float32, and would unpack it to 16 bits"
        if is_read_in_initialisation(loader.modules, path):
            return "transformers reads its weight while it sets up the model, and a packed layer has none"
        return None

    def why_experts_not_replaced(self, layer: Layer, placement: Placement) -> str | None:
        """It unpacks experts on their way through the converter that stacks them, so there has to be one."""
        loader, path = placement.loader, placement.containers[layer.fused or ""]
        if _is_split(path, loader) or loader.experts_of(f"{layer.name}.weight") == path:
            return None
        return f"it reads {type(loader.modules[path]).__name__} only as 16-bit stacks"

    def why_loading_fails(self, placement: Placement, layout: Layout) -> str | None:
        if layout.model_type == "ctrl":
            return "its forward pass changes the dtype of a buffer, which compressed-tensors undoes"
        splits = (rule for rule in placement.loader.converters if len(rule.target_patterns) > 1)
        rule = next((rule for rule in splits if self.fails(rule, "", placement.loader)), None)
        return rule and f"it cannot convert {rule.source_patterns[0]}, which it splits as it loads"

    def fails(self, rule: Any, parameter: str, loader: Loader) -> bool:
        """It puts an unpacking step before each converter of weights, and that step drops what is not packed."""
        of_weights = all(source.endswith(".weight") for source in rule.source_patterns)
        return of_weights and parameter.rpartition(".")[0] not in loader.experts  # `why_misread` speaks of those.

    def parameters(self, loader: Loader) -> Mapping[str, tuple[int, ...]]:
        return loader.unstacked if any(_is_split(path, loader) for path in loader.experts) else loader.shapes

    def schemes(self, layer_map: LayerMap, loader: Loader) -> Callable[[str], Scheme]:
        from torch import nn

        lookup = maps.name_lookup(layer_map.entries)

        def scheme(path: str) -> Scheme:
            module = loader.modules.get(path)
            by_class = (layer_map.entries.get(kind.__name__) for kind in type(module).__mro__)
            default = layer_map.default if module is None or isinstance(module, nn.Linear) else FULL
            return lookup(path) or next(filter(None, by_class), default)

        return scheme


def _is_split(path: str, loader: Loader) -> bool:
    """transformers puts separate MLPs in the place of a few kinds of experts."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(loader.modules[path]).__name__)
    return patch is not None and maps.NAME in patch["quantization_methods"]


def unpacked_together(layout: Layout) -> list[str]:
    """The expert containers that transformers unpacks with one scheme, whatever the config says of each."""
    if (placement := placement_of(layout)) is None:
        return []
    return [name for name, path in placement.containers.items() if not _is_split(path, placement.loader)]


def is_read_in_experts(scheme: Scheme) -> bool:
    """Whether transformers unpacks experts of this scheme rightly. NVFP4 comes out wrong, and the others raise."""
    return scheme == FP8 or (scheme.quantized and scheme.data_type == "int" and scheme.sym)


REPLACEMENT = CompressedTensorsReplacement()


# Which compressed-tensors schemes run on which layers.

_NVFP4_BLOCK = NVFP4.group_size


class CompressedTensorsRules(VllmRules):
    packs_head, humming_from = True, "0.25"
    name = maps.NAME
    replacement = REPLACEMENT
    widths = (2, 3, 4, 5, 6, 7, 8)
    group_sizes = (_NVFP4_BLOCK, 32, 64, 128, -1)
    input_widths = (4, 8)
    cache_scales = True
    pads_experts = True

    def schemes(self, bits: int, group_sizes: Sequence[int]) -> list[Scheme]:
        """A group size of 16 means NVFP4, as do 4-bit activations."""
        if bits == 4 and self.act_bits == 4:
            return [NVFP4_A4]
        sizes = [size for size in group_sizes if size in self.group_sizes[1:]]
        nvfp4 = [NVFP4] if _NVFP4_BLOCK in group_sizes and bits == 4 and self.act_bits != 8 else []
        if _NVFP4_BLOCK in group_sizes and not nvfp4:
            sizes = sizes or list(DEFAULT_GROUP_SIZES)
        if self.act_bits == 8:  # Older GPUs load FP8 too, but multiply it at 16 bits.
            fp8 = [FP8] if bits == 8 and self.capability >= FP8_KERNELS else []
            return fp8 or [Scheme(bits, size, act_bits=8) for size in sizes]
        usual = [*nvfp4, *(Scheme(bits, size) for size in sizes)]
        if not self.everything:
            return usual
        return [*usual, *(Scheme(bits, size, sym=False) for size in sizes), *([FP8] if bits == 8 else [])]

    def holds(self, scheme: Scheme) -> bool:
        if scheme.data_type != "int":
            return scheme in (NVFP4, NVFP4_A4, FP8)
        inputs = (8, 16) if scheme.sym else (16,)
        return scheme.bits in self.widths and scheme.group_size in self.group_sizes[1:] and scheme.act_bits in inputs

    def why_embedding_kept(self, layout: Layout) -> str | None:
        if self.runtime == TRANSFORMERS:
            return "transformers loads no packed embedding"
        if layout.model_type not in PACKED_EMBEDDINGS:
            return f"vLLM is not known to load a packed embedding for {layout.model_type}"
        return None

    def unties(self, layout: Layout) -> bool:
        return layout.tied and not self.why_embedding_kept(layout)

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        if layer.is_input_embedding and not self.why_embedding_kept(layout):
            if layout.tied:
                return Wording("a tied embedding loads only at 16 bits ({embedding} unties it)")
            if scheme != Scheme(scheme.bits, scheme.group_size) or 32 % scheme.bits:
                return "vLLM looks up an embedding only in symmetric integers of 2, 4 or 8 bits"
        if scheme.act_bits == 8 and (layer.kind == "head" or (layer.kind == "expert" and scheme.integer_inputs)):
            return f"vLLM has no kernel for 8-bit inputs of this kind in the {layer.kind}s"
        if layer.kind == "expert" and scheme.bits == 8 and not scheme.sym:
            return "vLLM has no kernel for 8-bit experts with zero points"
        return super().why_not_runnable(layer, scheme, layout, tensor_parallel)

    def why_model_unsupported(self, layout: Layout) -> str | None:
        if placement_of(layout):
            return REPLACEMENT.why_model_unsupported(layout)
        return super().why_model_unsupported(layout) or vllm.why_model_unsupported(self.name, layout)

    def choices(self, layout: Layout, fuse: bool, pinned: Mapping[str, Pin]) -> dict[str, list[Layer]]:
        """All experts take one scheme, unless the checkpoint is for vLLM alone."""
        groups, together = self.decisions(layout, fuse), unpacked_together(layout)
        if len(together) < 2 or self.runtime == IN_VLLM:
            return groups
        widths = {next((pinned[x.name] for x in groups[name] if x.name in pinned), None) for name in together}
        if len(widths) > 1:
            raise WorkbenchError(
                "These pins let the experts differ between blocks, and transformers would load such compressed-tensors "
                "experts wrongly without an error. Pin all experts alike, use --target autoround, or pass --runtime "
                "vllm for a checkpoint that is for vLLM alone."
            )
        experts = [layer for container in together for layer in groups[container]]
        return {name: layers for name, layers in groups.items() if name not in together} | {brief(together): experts}

    def offered(self, layers: Sequence[Layer], schemes: list[Scheme], layout: Layout) -> list[Scheme]:
        """Offer, for experts, those that transformers reads.

        A width that has none of them stays, and is then refused.
        """
        if self.runtime == IN_VLLM or layers[0].container not in unpacked_together(layout):
            return schemes
        read = {scheme.bits for scheme in schemes if is_read_in_experts(scheme)}
        return [s for s in schemes if s.quantized and (is_read_in_experts(s) or s.bits not in read)] or schemes

    def why_only_vllm(self, schemes: Assignment, layout: Layout) -> str | None:
        packed = any(layer.kind == "embedding" and schemes.get(layer.name, FULL).quantized for layer in layout.layers)
        refused = Wording(
            "Only vLLM loads a packed embedding. Without {embedding}, transformers loads the checkpoint too."
        )
        return self.why_misread(schemes, layout) or (refused if packed else None)

    def why_misread(self, schemes: Assignment, layout: Layout) -> str | None:
        return _why_misread({schemes.get(layout.fused[name][0].name, FULL) for name in unpacked_together(layout)})

    def name_findings(self, layer_map: LayerMap) -> list[Finding]:
        findings = super().name_findings(layer_map)
        experts = {scheme for key, scheme in layer_map.entries.items() if key.endswith(".experts")}
        # transformers gives each of Llama 4's experts Linears of its own.
        together = layer_map.is_explicit and not layer_map.context.model_type.startswith("llama4")
        if together and self.runtime != IN_VLLM and (reason := _why_misread(experts)):
            findings.append(Finding("error", "the model", reason, "For vLLM alone, pass --runtime vllm."))
        return findings

    def lookup(self, layer_map: LayerMap, layout: Layout) -> Lookup:
        return in_compressed_tensors(layer_map, layout)

    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        from workbench.checkpoint.decoding import torch_dtype
        from workbench.schemes.floats import Fp8Grid
        from workbench.schemes.grids import SymmetricGrid, ZeroPointGrid

        if scheme.data_type == "int":
            return (SymmetricGrid if scheme.sym else ZeroPointGrid)(scheme, torch_dtype(layout.dtype))
        if scheme == FP8:
            return Fp8Grid(scheme, None, torch_dtype(layout.dtype))
        return weight_grid(layer, scheme, layout, absmax)


def _why_misread(experts: set[Scheme]) -> str | None:
    if len(experts) <= 1 and all(map(is_read_in_experts, experts)):
        return None
    return (
        "Only vLLM loads these experts rightly: transformers needs FP8 or one symmetric integer scheme for all of "
        f"them, and they have {' and '.join(scheme.label for scheme in sorted(experts))}."
    )


_COMPANION = re.compile(r"weight_(shape|g_idx)|(weight|input|output|[qkv])_(global_)?(scale|zero_point)")


class CompressedTensorsConfig(ConfigFormat):
    def recognises(self, data: Mapping[str, Any]) -> bool:
        return str(quantization_section(data).get("quant_method")).lower().replace("_", "-") == self.rules.name

    def read(self, data: Mapping[str, Any], origin: object) -> LayerMap:
        return maps.read(data, origin)

    def resolve(self, layer_map: LayerMap, layout: Layout) -> Resolution:
        return maps.resolve(layer_map, layout)

    def export(self, layer_map: LayerMap) -> dict[str, Any]:
        return maps.export(layer_map, self.rules.holds)

    def written_map(self, layout: Layout, assignment: Assignment, with_fused: bool = False) -> LayerMap:
        """vLLM applies `kv_cache_scheme` to every block, so a cache that is partly FP8 is left to the serve line."""
        whole = layout.fp8_cache and len(layout.fp8_cache) == len(attention_modules(layout))
        return (
            super().written_map(layout, assignment, with_fused).with_context(kv_cache=maps.FP8_CACHE if whole else "")
        )

    def fused_keys(self, fused: Mapping[str, Scheme]) -> Mapping[str, Scheme]:
        return {maps.fused_target(module) if scheme.quantized else module: scheme for module, scheme in fused.items()}

    def lookup(self, layer_map: LayerMap) -> Callable[[str], Scheme | None]:
        return maps.name_lookup(layer_map.entries)

    def config_findings(self, layer_map: LayerMap, layout: Layout | None) -> list[Finding]:
        used = schemes_by_key(layer_map)
        unknown = {
            key: f"{s.label} has rules that we do not know" for key, s in used.items() if not self.rules.holds(s)
        }
        findings = findings_by("warning", unknown, "Only its shapes and fused modules are checked.")
        return findings + _overlap_findings(layer_map.entries)


class CompressedTensorsCodec(TensorCodec):
    def quantized_specs(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[TensorSpec]:
        name, rows, columns = self.module_name(layer, True, layout), layer.rows, layer.columns
        if scheme.data_type == "int":
            groups = columns // scheme.group(columns)
            zeros = TensorSpec(f"{name}.weight_zero_point", "I32", (rows * scheme.bits // 32, groups))
            return [
                TensorSpec(f"{name}.weight_packed", "I32", (rows, columns * scheme.bits // 32)),
                TensorSpec(f"{name}.weight_scale", layout.dtype, (rows, groups)),
                TensorSpec(f"{name}.weight_shape", "I64", (2,), row_axis=None),
                *([] if scheme.sym else [zeros]),
            ]
        if scheme == FP8:
            return [
                TensorSpec(f"{name}.weight", "F8_E4M3", (rows, columns)),
                TensorSpec(f"{name}.weight_scale", layout.dtype, (rows, 1)),
            ]
        specs = [
            TensorSpec(f"{name}.weight_packed", "U8", (rows, columns // 2)),
            TensorSpec(f"{name}.weight_scale", "F8_E4M3", (rows, columns // _NVFP4_BLOCK)),
            TensorSpec(f"{name}.weight_global_scale", "F32", (1,), row_axis=None),
        ]
        if scheme.calibrated:
            specs.append(TensorSpec(f"{name}.input_global_scale", "F32", (1,), row_axis=None))
        return specs

    def encode(self, quantized: Quantized, layer: Layer, layout: Layout, input_scale: float | None) -> list[Tensor]:
        import torch

        from workbench.checkpoint.decoding import torch_dtype
        from workbench.schemes.grids import ZeroPointGrid, pack

        grid, scheme = quantized.grid, quantized.grid.scheme
        if scheme.data_type == "nv_fp":
            packed, block_scales, global_scale = encode_nvfp4(quantized)
            stored = (1 / scale for scale in (global_scale, input_scale) if scale)  # This format holds reciprocals.
            return [packed, block_scales, *(torch.tensor([scale], dtype=torch.float32) for scale in stored)]
        scales = quantized.scales.scale[..., 0].to(torch_dtype(layout.dtype))
        if scheme == FP8:
            return [quantized.codes.cpu().view(torch.float8_e4m3fn), scales]
        tensors = [
            pack(quantized.codes, scheme.bits).view(torch.int32),
            scales,
            torch.tensor([layer.rows, layer.columns]),
        ]
        if isinstance(grid, ZeroPointGrid):  # Packed along the rows.
            zeros = grid.codes(grid.zero_points(quantized.scales))[..., 0]
            tensors.append(pack(zeros.T.flatten(), scheme.bits).view(zeros.shape[1], -1).view(torch.int32).T)
        return tensors

    def decode(self, tensors: Sequence[Tensor], scheme: Scheme) -> Tensor:
        from workbench.schemes.grids import unpack

        packed, scales = tensors[:2]
        if scheme == FP8:
            return packed.float() * scales.float()
        if scheme.data_type != "int":
            return decode_nvfp4(packed, scales, float(1 / tensors[2]), scheme)
        codes = unpack(packed, scheme.bits).float().unflatten(1, (scales.shape[1], -1))
        zeros = 1 << (scheme.bits - 1) if scheme.sym else unpack(tensors[3].T, scheme.bits).T[..., None]
        return codes.sub_(zeros).mul_(scales.float()[..., None]).flatten(1)

    def decode_input_scale(self, stored: Tensor, layer: Layer) -> float:
        return float(1 / stored)

    def unpacked(
        self, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
    ) -> tuple[list[TensorInfo], dict[str, Scheme]]:
        configured = self.config.read(config, "config.json")
        lookup, plain, schemes = maps.name_lookup(configured.entries), [], {}
        for name, tensor in tensors.items():
            module, _, leaf = name.rpartition(".")
            narrow = leaf == "weight" and tensor.dtype in ("I8", "F8_E4M3")
            if len(tensor.shape) == 2 and (leaf == "weight_packed" or narrow):
                bits, word = (8, 8) if narrow else (4, 8)
                if tensor.dtype == "I32":  # A header does not tell how many codes a word holds.
                    said = lookup(full_name(config, module)) or configured.default
                    bits, word = said.bits if said.quantized else 4, 32
                shape = (tensor.shape[0], tensor.shape[1] * word // bits)
                plain.append(TensorInfo(f"{module}.weight", "BF16", shape))
                group = vllm.stored_group(shape[1], tensors.get(f"{module}.weight_scale"), module)
                schemes[full_name(config, module)] = Scheme(bits, group)
            elif not _COMPANION.fullmatch(leaf):
                plain.append(tensor)
        return plain, schemes

    def tensor_findings(self, files: TensorFiles, layout: Layout, schemes: Assignment) -> list[Finding]:
        zeros = {layout.full_name(name).removesuffix(".weight_zero_point") for name in files.tensors}
        lacking = {
            x.name: "the config says that it has zero points, and there is no weight_zero_point"
            for x in layout.layers
            if not schemes[x.name].sym and zeros.isdisjoint((x.name, self.module_name(x, True, layout)))
        }
        findings = findings_by("error", lacking, "Correct the config, or write the checkpoint again.")
        return findings + scale_findings(files, layout, schemes, "weight_global_scale", "input_global_scale")


def _overlap_findings(entries: Mapping[str, Scheme]) -> list[Finding]:
    """A name after a regex that matches it: compressed-tensors follows the name, and vLLM the regex."""
    earlier: dict[str, Scheme] = {}
    lookup, reasons = maps.name_lookup(earlier), {}
    for key, scheme in entries.items():
        if not scheme.quantized:
            continue
        if key.startswith(maps.REGEX):
            earlier[key] = scheme
            lookup = maps.name_lookup(earlier)
        elif lookup(key) not in (None, scheme):
            reasons[key] = "an earlier regex gives another scheme, which vLLM follows and transformers does not"
    return findings_by("error", reasons, "Keep the targets of different groups apart.")


COMPRESSED_TENSORS = Target.of(
    CompressedTensorsRules(),
    CompressedTensorsConfig,
    CompressedTensorsCodec,
    UsageSnippets(
        "transformers",
        (maps.NAME,),
        (VLLM, in_transformers("compressed-tensors")),
        runtimes="vLLM, transformers",
        checked=checked_in("transformers with compressed-tensors"),
    ),
)
