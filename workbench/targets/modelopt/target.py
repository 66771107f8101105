"""ModelOpt checkpoints: NVFP4, FP8 as the 8-bit choice, and exclusions as the 16-bit one."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout, full_name
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.schemes.scheme import FP8, FULL, NVFP4, Assignment, Scheme
from workbench.targets import floats, vllm
from workbench.targets.codec import TensorCodec
from workbench.targets.config_format import ConfigFormat, plain_config, schemes_by_key
from workbench.targets.container import TensorSpec
from workbench.targets.findings import Finding, findings_by
from workbench.targets.layer_map import OWN_MATCHING, LayerMap, Patterns, Resolution
from workbench.targets.loading import VLLM, Loading
from workbench.targets.modelopt import config as maps
from workbench.targets.modelopt import stacks
from workbench.targets.modelopt.rules import ModelOptRules
from workbench.targets.target import Target
from workbench.util.names import is_plain

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.schemes.grids import Quantized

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
        return stacks.stacked(specs, layer, layout) if stacks.is_stacked(layer) else specs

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
            packed, block_scales, global_scale = floats.encode_nvfp4(quantized)
            return [packed, block_scales, torch.tensor(global_scale, dtype=torch.float32), *inputs]
        codes, scales = quantized.codes.cpu().view(torch.float8_e4m3fn), quantized.scales.scale.flatten()
        return [codes, scales if quantized.grid.scheme == FP8 else scales[0], *inputs]

    def decode(self, tensors: Sequence[Tensor], scheme: Scheme) -> Tensor:
        if scheme.bits == 4:
            return floats.decode_nvfp4(tensors[0], tensors[1], float(tensors[2]), scheme)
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
            elif stacks.is_packed(tensor):
                stack, members = stacks.unpacked(tensor, tensors)
                plain.append(stack)
                schemes |= members
            elif leaf not in _SCALES and not stacks.is_part(name):
                plain.append(tensor)
        return plain, schemes

    def tensor_findings(self, files: TensorFiles, layout: Layout, schemes: Assignment) -> list[Finding]:
        findings = floats.scale_findings(files, layout, schemes, "weight_scale_2", "input_scale", stacks.name_of)
        used = set(schemes.values()) - {FULL}
        if not self.config.recognises(files.repository.config) and (NVFP4 in used or len(used) > 1):
            problem = f"vLLM rejects weight-only and mixed maps when only {self.config.config_file} states them."
            findings.append(Finding("error", "config.json", problem, "Add a quantization_config to it."))
        return findings


def _input_unit(layer: Layer) -> float:
    return stacks.LARGEST_INPUT if stacks.is_stacked(layer) else 1


def _exclusion_findings(layer_map: LayerMap, layout: Layout | None) -> list[Finding]:
    entries, excluded = layer_map.entries, maps.exclusions(layer_map)
    listed = [key for key, scheme in entries.items() if scheme.quantized]
    beaten = maps.overreach(excluded, listed)
    reasons = dict.fromkeys(beaten, "this exclusion also matches a module that the map lists as quantized")
    findings = findings_by("error", reasons, "Write full names, or end the exclusion with `.*`.")

    modules = {*layout.representatives.values(), *layout.fused} if layout else set()

    def overreaches(key: str) -> bool:
        """As a substring it matches a name that it does not match part by part."""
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
    ModelOptRules(), ModelOptConfig, ModelOptCodec, Loading(None, ("modelopt",), (VLLM,), runtimes="vLLM, TensorRT-LLM")
)
