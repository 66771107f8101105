"""compressed-tensors checkpoints: integer groups with or without zero points, FP8 and NVFP4, mixed freely."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.attention import attention_modules
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout, full_name
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.schemes.scheme import FP8, Assignment, Scheme
from workbench.targets import floats, vllm
from workbench.targets.codec import TensorCodec
from workbench.targets.compressed_tensors import config as maps
from workbench.targets.compressed_tensors.rules import CompressedTensorsRules
from workbench.targets.config_format import ConfigFormat, quantization_section, schemes_by_key
from workbench.targets.container import TensorSpec
from workbench.targets.findings import Finding, findings_by
from workbench.targets.layer_map import LayerMap, Resolution
from workbench.targets.loading import VLLM, Loading, checked_in, in_transformers
from workbench.targets.target import Target

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.schemes.grids import Quantized

_NVFP4_BLOCK = 16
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

    def export_for(self, layout: Layout, assignment: Assignment) -> dict[str, Any]:
        """vLLM applies `kv_cache_scheme` to every block, so a cache that is partly FP8 is left to the serve line."""
        whole = layout.fp8_cache and len(layout.fp8_cache) == len(attention_modules(layout))
        return self.export(LayerMap.explicit(layout, assignment).with_context(kv_cache=maps.FP8_CACHE if whole else ""))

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

        from workbench.checkpoint.buffers import torch_dtype
        from workbench.schemes.grids import ZeroPointGrid
        from workbench.schemes.packing import pack

        grid, scheme = quantized.grid, quantized.grid.scheme
        if scheme.data_type == "nv_fp":
            packed, block_scales, global_scale = floats.encode_nvfp4(quantized)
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
        from workbench.schemes.packing import unpack

        packed, scales = tensors[:2]
        if scheme == FP8:
            return packed.float() * scales.float()
        if scheme.data_type != "int":
            return floats.decode_nvfp4(packed, scales, float(1 / tensors[2]), scheme)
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
        return findings + floats.scale_findings(files, layout, schemes, "weight_global_scale", "input_global_scale")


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
    Loading(
        "transformers",
        (maps.NAME,),
        (VLLM, in_transformers("compressed-tensors")),
        runtimes="vLLM, transformers",
        checked=checked_in("transformers with compressed-tensors"),
    ),
)
