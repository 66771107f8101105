"""ModelOpt checkpoints: NVFP4, FP8 as the 8-bit choice, and exclusions as the 16-bit one."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.encodings import is_mimo_v2
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Absmax, Layer, Layout, full_name
from workbench.checkpoint.recognise import MAX_EXPERTS
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.errors import Wording, WorkbenchError
from workbench.schemes.scheme import FP8, FP8_STATIC, FULL, NVFP4, NVFP4_A4, Assignment, Scheme
from workbench.targets import vllm
from workbench.targets.codec import TensorCodec
from workbench.targets.config_format import ConfigFormat, plain_config, schemes_by_key
from workbench.targets.container import TensorSpec
from workbench.targets.findings import Finding, findings_by
from workbench.targets.layer_map import OWN_MATCHING, LayerMap, Patterns, Resolution
from workbench.targets.loading import FP8_KERNELS, IN_VLLM, VLLM, UsageSnippets
from workbench.targets.modelopt import config as maps
from workbench.targets.target import Target
from workbench.targets.vllm_rules import (
    Lookup,
    VllmRules,
    decode_nvfp4,
    encode_nvfp4,
    in_modelopt,
    scale_findings,
    weight_grid,
)
from workbench.util.names import is_plain

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.schemes.grids import Grid, Quantized


# Inkling's routed experts. vLLM reads them only as they are published: in two stacks, with gate and up by turns.

# In place of an input scale, a stack holds the largest input: the scale times the largest values of E4M3 and E2M1.
LARGEST_INPUT = 448 * 6
_PROJECTIONS = {"w13_weight": ("gate_proj", "up_proj"), "w2_weight": ("down_proj",)}
_ENDINGS = tuple(f".experts.{leaf}" for leaf in _PROJECTIONS)
_SUFFIXES = {"weight": "", "weight_scale": ".scale", "weight_scale_2": ".scale2", "input_scale": ".input_amax"}


def is_stacked(layer: Layer) -> bool:
    return layer.stack_row is not None and layer.tensor.endswith(_ENDINGS)


def name_of(layer: Layer, leaf: str) -> str:
    """The tensor that holds what a plain Linear has under `leaf`."""
    return layer.tensor + _SUFFIXES[leaf] if is_stacked(layer) else f"{layer.name}.{leaf}"


def stacked(specs: Sequence[TensorSpec], layer: Layer, layout: Layout) -> list[TensorSpec]:
    """The places in the stacks for the specs of a plain Linear."""
    assert layer.container is not None
    projections = _PROJECTIONS[layer.tensor.rpartition(".")[2]]
    return [
        spec._replace(
            name=name_of(layer, spec.name.rpartition(".")[2]),
            shape=spec.shape or (1,),
            slot=layer.expert or 0,
            slots=(layout.fused[layer.container][-1].expert or 0) + 1,
            turn=projections.index(layer.name.rpartition(".")[2]),
            turns=len(projections),
        )
        for spec in specs
    ]


def is_part(name: str) -> bool:
    """Whether a tensor is a stack's scale, or its note of the shape."""
    return name.rpartition(".")[0].endswith(_ENDINGS)


def is_packed(tensor: TensorInfo) -> bool:
    return tensor.name.endswith(_ENDINGS) and tensor.dtype == "U8" and len(tensor.shape) == 3


def unpacked(stack: TensorInfo, tensors: Mapping[str, TensorInfo]) -> tuple[TensorInfo, dict[str, Scheme]]:
    """The 16-bit stack, and the scheme of each layer in it."""
    experts, rows, pairs = stack.shape
    if experts > MAX_EXPERTS or stack.name + _SUFFIXES["weight_scale_2"] not in tensors:
        raise WorkbenchError(f"{stack.name} has too many experts, or lacks its scale2. Write it again.")
    scales = tensors.get(stack.name + _SUFFIXES["weight_scale"])
    scheme = Scheme(4, vllm.stored_group(2 * pairs, scales and scales._replace(shape=scales.shape[1:]), stack.name))
    container, _, leaf = stack.name.rpartition(".")
    names = (f"{container}.{expert}.{projection}" for expert in range(experts) for projection in _PROJECTIONS[leaf])
    return TensorInfo(stack.name, "BF16", (experts, rows, 2 * pairs)), dict.fromkeys(names, scheme)


# Which ModelOpt schemes run on which layers and GPUs.


class ModelOptRules(VllmRules):
    name = maps.NAME
    widths = (4, 8)
    group_sizes = (16, -1)
    chooses_groups = False
    input_widths = (4,)
    renames_weight = False
    runtimes = (IN_VLLM,)

    def schemes(self, bits: int, group_sizes: Sequence[int]) -> list[Scheme]:
        """Each width has its own block size, so `group_sizes` has no say."""
        if bits == 4:
            return [NVFP4_A4 if self.act_bits == 4 else NVFP4]
        if self.capability >= FP8_KERNELS:
            return [FP8, FP8_STATIC] if self.act_bits == 4 else [FP8]
        # Without text no 8-bit scheme is left, and FP8's reason tells the user how to get one.
        return [FP8_STATIC] if self.calibrates or self.act_bits == 4 else [FP8]

    def holds(self, scheme: Scheme) -> bool:
        return scheme in (NVFP4, NVFP4_A4, FP8, FP8_STATIC)

    def capability_for(self, schemes: Collection[Scheme]) -> float:
        return self.capability if FP8_STATIC in schemes else max(self.capability, FP8_KERNELS)

    def why_model_unsupported(self, layout: Layout) -> str | None:
        return super().why_model_unsupported(layout) or vllm.why_model_unsupported(self.name, layout)

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        if scheme.bits == 8 and is_stacked(layer):
            return "vLLM reads this family's stacked experts only as NVFP4 or at 16 bits"
        if scheme.bits == 8 and layer.role == "qkv" and is_mimo_v2(layout.config):
            return "vLLM takes MiMo's FP8 qkv_proj for the published one in chunks, and never loads any other"
        return super().why_not_runnable(layer, scheme, layout, tensor_parallel)

    def why_not_in_vllm(self, layout: Layout, written: bool = False) -> str | None:
        """This format alone keeps Inkling's experts stacked."""
        return None if any(map(is_stacked, layout.layers)) else super().why_not_in_vllm(layout, written)

    def why_name_not_runnable(self, name: str, scheme: Scheme) -> str | None:
        if scheme == FP8 and name.endswith(".experts"):
            return Wording("vLLM runs FP8 experts only with calibrated input scales ({act_bits:4})")
        if scheme == FP8 and self.capability < FP8_KERNELS:
            return Wording(
                f"vLLM fails on FP8 per row below capability {FP8_KERNELS} ({{capability:{FP8_KERNELS}}} allows it)"
            )
        return super().why_name_not_runnable(name, scheme)

    def why_not_written(self, layer: Layer, scheme: Scheme) -> str | None:
        if layer.name == "embed_out":
            return "vLLM looks this head up as lm_head, and finds no ModelOpt key"
        return super().why_not_written(layer, scheme)

    def lookup(self, layer_map: LayerMap, layout: Layout) -> Lookup:
        return in_modelopt(layer_map, layout)

    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        return weight_grid(layer, scheme, layout, absmax)


_SCALES = ("weight_scale", "weight_scale_2", "input_scale", "pre_quant_scale", "k_scale", "v_scale")


class ModelOptConfig(ConfigFormat):
    config_file = "hf_quant_config.json"

    def recognises(self, data: Mapping[str, Any]) -> bool:
        return maps.section_of(data) is not None

    def read(self, data: Mapping[str, Any], origin: object) -> LayerMap:
        return maps.read(data, origin)

    def resolve(self, layer_map: LayerMap, layout: Layout) -> Resolution:
        return maps.resolve(layer_map, layout)

    def export(self, layer_map: LayerMap) -> dict[str, Any]:
        return maps.export(layer_map)

    def config_files(self, layout: Layout, assignment: Assignment) -> dict[str, dict[str, Any]]:
        file = self.export(LayerMap.explicit(layout, assignment))
        config = plain_config(layout) | {"quantization_config": maps.flattened(file)}
        return {self.config_file: file, "config.json": config}

    def lookup(self, layer_map: LayerMap) -> Callable[[str], Scheme | None]:
        excluded = Patterns(dict.fromkeys(maps.exclusions(layer_map), FULL), maps.exclusion_matcher)
        return lambda name: excluded.first(name) or layer_map.entries.get(name)

    def config_findings(self, layer_map: LayerMap, layout: Layout | None) -> list[Finding]:
        runs = [scheme for scheme in maps.ALGORITHMS.values() if scheme.data_type != "int"]
        used = schemes_by_key(layer_map)
        unheld = {key: f"vLLM has no ModelOpt kernel for {s.label}" for key, s in used.items() if s not in runs}
        findings = findings_by("error", unheld, "Use NVFP4 in blocks of 16, or FP8.")
        return findings if layer_map.matching == OWN_MATCHING else findings + _exclusion_findings(layer_map, layout)


class ModelOptCodec(TensorCodec):
    def specs(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[TensorSpec]:
        specs = super().specs(layer, scheme, layout)
        return stacked(specs, layer, layout) if is_stacked(layer) else specs

    def quantized_specs(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[TensorSpec]:
        name, rows, columns = layer.name, layer.rows, layer.columns
        if scheme.bits == 4:
            specs = [
                TensorSpec(f"{name}.weight", "U8", (rows, columns // 2)),
                TensorSpec(f"{name}.weight_scale", "F8_E4M3", (rows, columns // 16)),
                TensorSpec(f"{name}.weight_scale_2", "F32", (), row_axis=None),
            ]
        else:
            scale = TensorSpec(f"{name}.weight_scale", "F32", (rows,))
            scale = scale if scheme == FP8 else scale._replace(shape=(), row_axis=None)
            specs = [TensorSpec(f"{name}.weight", "F8_E4M3", (rows, columns)), scale]
        if scheme.calibrated:
            specs.append(TensorSpec(f"{name}.input_scale", "F32", (), row_axis=None))
        return specs

    def encode(self, quantized: Quantized, layer: Layer, layout: Layout, input_scale: float | None) -> list[Tensor]:
        import torch

        inputs = [] if input_scale is None else [torch.tensor(input_scale * _input_unit(layer), dtype=torch.float32)]
        if quantized.grid.scheme.bits == 4:
            packed, block_scales, global_scale = encode_nvfp4(quantized)
            return [packed, block_scales, torch.tensor(global_scale, dtype=torch.float32), *inputs]
        codes, scales = quantized.codes.cpu().view(torch.float8_e4m3fn), quantized.scales.scale.flatten()
        return [codes, scales if quantized.grid.scheme == FP8 else scales[0], *inputs]

    def decode(self, tensors: Sequence[Tensor], scheme: Scheme) -> Tensor:
        if scheme.bits == 4:
            return decode_nvfp4(tensors[0], tensors[1], float(tensors[2]), scheme)
        return tensors[0].float() * tensors[1].float().reshape(-1, 1)

    def decode_input_scale(self, stored: Tensor, layer: Layer) -> float:
        return float(stored) / _input_unit(layer)

    def unpacked(
        self, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
    ) -> tuple[list[TensorInfo], dict[str, Scheme]]:
        plain, schemes = [], {}
        for name, tensor in tensors.items():
            module, _, leaf = name.rpartition(".")
            if leaf == "weight" and len(tensor.shape) == 2 and tensor.dtype in ("U8", "I8", "F8_E4M3"):
                bits = 4 if tensor.dtype == "U8" else 8
                shape = (tensor.shape[0], tensor.shape[1] * 8 // bits)
                plain.append(TensorInfo(name, "BF16", shape))
                group = vllm.stored_group(shape[1], tensors.get(f"{module}.weight_scale"), module)
                schemes[full_name(config, module)] = Scheme(bits, group)
            elif is_packed(tensor):
                stack, members = unpacked(tensor, tensors)
                plain.append(stack)
                schemes |= members
            elif leaf not in _SCALES and not is_part(name):
                plain.append(tensor)
        return plain, schemes

    def tensor_findings(self, files: TensorFiles, layout: Layout, schemes: Assignment) -> list[Finding]:
        findings = scale_findings(files, layout, schemes, "weight_scale_2", "input_scale", name_of)
        used = set(schemes.values()) - {FULL}
        if not self.config.recognises(files.repository.config) and (NVFP4 in used or len(used) > 1):
            problem = f"vLLM rejects weight-only and mixed maps when only {self.config.config_file} states them."
            findings.append(Finding("error", "config.json", problem, "Add a quantization_config to it."))
        return findings


def _input_unit(layer: Layer) -> float:
    return LARGEST_INPUT if is_stacked(layer) else 1


def _exclusion_findings(layer_map: LayerMap, layout: Layout | None) -> list[Finding]:
    entries, excluded = layer_map.entries, maps.exclusions(layer_map)
    listed = [key for key, scheme in entries.items() if scheme.quantized]
    beaten = maps.overreach(excluded, listed)
    reasons = dict.fromkeys(beaten, "this exclusion also matches a module that the map lists as quantized")
    findings = findings_by("error", reasons, "Write full names, or end the exclusion with `.*`.")

    modules = {*layout.representatives.values(), *layout.fused} if layout else set()

    def overreaches(key: str) -> bool:
        """Return whether as a substring it matches a name that it does not match part by part."""
        if layout is None:
            return key.rpartition(".")[2].isdecimal()
        names = (name for name in modules if key in name and name not in entries)
        return any(re.search(rf"{re.escape(key)}(\d|_up_proj|_proj)", name) for name in names)

    reason = "exclusions match as substrings, so this one also reaches longer names"
    wide = {key: reason for key in excluded if is_plain(key) and key not in beaten and overreaches(key)}
    findings += findings_by("warning", wide, "If that is not meant, write full names or end it with `.*`.")
    if layout is not None and not layer_map.default.quantized:
        schemes = maps.resolve(layer_map, layout).schemes
        unnamed = {
            module: "vLLM gives unlisted experts the algorithm of a listed sibling"
            for module, members in layout.fused.items()
            if members[0].kind == "expert"
            and not schemes[members[0].name].quantized
            and not maps.overreach(excluded, [module])
            and any(key.startswith(module.removesuffix("experts")) for key in listed)
        }
        findings += findings_by("error", unnamed, "Add the container to the exclusions.")
    return findings


MODELOPT = Target.of(
    ModelOptRules(),
    ModelOptConfig,
    ModelOptCodec,
    UsageSnippets(None, ("modelopt",), (VLLM,), runtimes="vLLM, TensorRT-LLM"),
)
