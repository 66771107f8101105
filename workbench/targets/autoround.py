"""AutoRound's `auto_round:auto_gptq` format, within what both transformers and vLLM accept."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.families import NOT_LINEAR_WORDS, family_of
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout, full_name
from workbench.errors import WorkbenchError, warn
from workbench.names import brief, regex_matcher
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.targets import vllm
from workbench.targets.base import Finding, Target, findings_by, quantization_section
from workbench.targets.layer_map import OWN_MATCHING, LayerMap, Patterns, SchemeFields, prefix_list, validated
from workbench.targets.shards import Piece

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.checkpoint.reader import Reader
    from workbench.schemes.grids import Grid, Quantized

_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_MOE_IN_MEMORY = (".block_sparse_moe.", ".mlp.")
_REGEX_SYNTAX = re.compile(r"[*+?^$()\[\]{}\\|]")
_NOT_LINEAR = re.compile("|".join((*NOT_LINEAR_WORDS, "wte", r"^ln_\w+$")))


class _Config(SchemeFields):
    block_name_to_quantize: str | list[str | list[str]] = ""
    extra_config: dict[str, SchemeFields] = {}  # noqa: RUF012 (pydantic copies defaults)


def _is_plain(key: str) -> bool:
    return not _REGEX_SYNTAX.search(key)


def _names_no_linear(key: str) -> bool:
    """Whether the last name in a key, plain or regex, is an embedding, norm, convolution or rotary module."""
    words = re.findall(r"[A-Za-z]\w+", key)
    return bool(words and "|" not in key and words[-1] != "unembed" and _NOT_LINEAR.search(words[-1]))


class AutoRound(Target):
    name = "autoround"
    widths = (2, 3, 4, 5, 6, 8)
    group_sizes = (32, 64, 128, -1)

    def obstacle(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int = 1) -> str | None:
        if layer.kind in ("embedding", "router"):
            return f"the loaders keep every {layer.kind} at 16 bits"
        if layer.rows % 32 or layer.columns % 32:
            return f"the shape {layer.rows} x {layer.columns} is not in multiples of 32"
        if layer.columns % scheme.group(layer.columns):
            return f"width {layer.columns} is no multiple of the group size {scheme.group_size}"
        return vllm.parallel_obstacle(layer, scheme, tensor_parallel)

    def advice(self, schemes: Iterable[Scheme], layout: Layout | None) -> list[str]:
        unusual = sorted({scheme.bits for scheme in schemes} - {4, 8, 16})
        widths = ", ".join(map(str, unusual))
        notes = [f"vLLM needs its separate humming kernels for {widths}-bit layers."] if unusual else []
        if layout and family_of(layout.model_type).numbered_projections:
            notes.append(
                f"The experts are named as transformers with auto-round needs. vLLM's loader for {layout.model_type} "
                "expects w1, w2 and w3: use the compressed-tensors target for it."
            )
        return notes

    def pieces(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[Piece]:
        if layer.kind == "expert" and family_of(layout.model_type).numbered_projections:
            # auto-round finds experts only under the names that transformers gives them in memory.
            parent, _, leaf = layer.name.rpartition(".")
            layer = layer._replace(name=f"{parent}.{_PROJECTIONS.get(leaf, leaf)}")
        return super().pieces(layer, scheme, layout)

    def quantized_pieces(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[Piece]:
        groups = layer.columns // scheme.group(layer.columns)
        return [
            Piece(f"{layer.name}.qweight", "I32", (layer.columns * scheme.bits // 32, layer.rows)),
            Piece(f"{layer.name}.scales", "F16", (groups, layer.rows)),
            Piece(f"{layer.name}.qzeros", "I32", (groups, layer.rows * scheme.bits // 32)),
        ]

    def grid(self, layer: Layer, scheme: Scheme, reader: Reader) -> Grid:
        from workbench.schemes.grids import SymmetricGrid

        return SymmetricGrid(scheme)

    def encode(self, quantized: Quantized, layout: Layout) -> list[Tensor]:
        import torch

        from workbench.schemes.packing import pack

        bits, scales = quantized.grid.scheme.bits, quantized.scales.scale[..., 0].T
        stored_zero = quantized.codes.new_full((scales.shape[1],), (1 << (bits - 1)) - 1)  # Zero point minus one.
        zeros = pack(stored_zero, bits).view(torch.int32).expand(len(scales), -1)
        return [pack(quantized.codes, bits).view(torch.int32).T, scales.half(), zeros]

    def decode(self, tensors: Sequence[Tensor], scheme: Scheme) -> Tensor:
        from workbench.schemes.packing import unpack

        packed, scales, zeros = tensors
        codes = unpack(packed.T, scheme.bits).float().unflatten(1, (len(scales), -1))
        zero_points = unpack(zeros, scheme.bits).float().T + 1
        return codes.sub_(zero_points[..., None]).mul_(scales.float().T[..., None]).flatten(1)

    def unpacked(
        self, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
    ) -> tuple[list[TensorInfo], dict[str, Scheme]]:
        plain, schemes = [], {}
        for name, tensor in tensors.items():
            module, _, leaf = name.rpartition(".")
            if leaf == "qweight":
                scales, zeros = tensors.get(f"{module}.scales"), tensors.get(f"{module}.qzeros")
                if not (scales and zeros and all(len(t.shape) == 2 and t.nbytes for t in (tensor, scales, zeros))):
                    raise WorkbenchError(f"{module} lacks valid scales or zero points. Write it again.")
                groups, rows = scales.shape
                bits = max(1, 32 * zeros.shape[1] // rows)
                columns = 32 * tensor.shape[0] // bits
                shape = (columns, rows) if family_of(config.get("model_type")).conv1d else (rows, columns)
                plain.append(TensorInfo(f"{module}.weight", "BF16", shape))
                schemes[full_name(config, module)] = Scheme(bits, -(-columns // groups))
            elif leaf not in ("scales", "qzeros", "g_idx"):
                plain.append(tensor)
        return plain, schemes

    def recognises(self, data: Mapping[str, Any]) -> bool:
        section = quantization_section(data)
        if method := section.get("quant_method"):
            return str(method).lower().replace("_", "-").endswith(("auto-round", "autoround"))
        return "bits" in section and "extra_config" in section

    def read(self, data: Mapping[str, Any], origin: object) -> LayerMap:
        config = validated(_Config, quantization_section(data), origin)
        if config.bits is None:
            raise WorkbenchError(f"{origin} has no top-level `bits`. Add the default width.")
        default = config.scheme(Scheme(4, 128))
        entries = {key: fields.scheme(default) for key, fields in config.extra_config.items()}
        return LayerMap(default, entries, prefix_list(config.block_name_to_quantize), self.name)

    def resolve(self, layer_map: LayerMap, layout: Layout) -> dict[str, Scheme]:
        """An exact name wins; every other key is an unanchored regex, and the first match wins."""
        entries = {layout.full_name(key): scheme for key, scheme in layer_map.entries.items()}
        if any(_MOE_IN_MEMORY[0] in module for module in layout.fused):
            entries = {re.sub(r"\.mlp\.(?=experts|gate$)", _MOE_IN_MEMORY[0], k): v for k, v in entries.items()}
        layer_map = replace(layer_map, entries=entries, prefixes=tuple(map(layout.full_name, layer_map.prefixes)))
        # A container's key is a regex too, but looking it up spares each of many experts a scan.
        patterns = Patterns(layer_map.inexact(layout), regex_matcher)
        position = {key: index for index, key in enumerate(entries)}
        found = {}
        for layer in layout.layers:
            key = patterns.first_key(layer.name)
            if layer.container in entries:
                key = min(filter(None, (key, layer.container)), key=position.__getitem__)
            # A pattern reaches no further than the default does, except that it can name the head.
            reached = layer_map.covers(layer) or layer.kind == "head" or layer.name.startswith(layer_map.prefixes)
            if layer.name in entries:
                found[layer.name] = entries[layer.name]
            elif key and reached and layer.kind != "router":
                found[layer.name] = entries[key]
            else:
                found[layer.name] = layer_map.default if layer_map.covers(layer) else FULL
        patterns.report_unused(layout, _is_plain)
        return found

    def export(self, layer_map: LayerMap) -> dict[str, Any]:
        default, entries = layer_map.default, dict(layer_map.entries)
        if harmful := [key for key in entries if _names_no_linear(key)]:
            warn(f"Left out of extra_config, since they name no Linear and break older vLLM: {brief(harmful)}.")
            entries = {key: scheme for key, scheme in entries.items() if key not in harmful}
        if layer_map.matching == OWN_MATCHING:
            covered = layer_map.prefixes
            entries = {k: v for k, v in entries.items() if v != default or not k.startswith(covered)}
        config = {
            "quant_method": "auto-round",
            "packing_format": "auto_round:auto_gptq",
            "data_type": default.data_type,
            "bits": default.bits,
            "group_size": default.group_size,
            "sym": default.sym,
            "block_name_to_quantize": ",".join(layer_map.prefixes),
            "extra_config": {key: scheme.to_json(default) for key, scheme in entries.items()},
        }
        return {key: value for key, value in config.items() if value != ""}

    def export_for(self, layout: Layout, assignment: Assignment) -> dict[str, Any]:
        config = super().export_for(layout, assignment)
        if family_of(layout.model_type).numbered_projections:
            # The loader matches keys against names in memory, where this module is called `mlp`.
            config["extra_config"] = {k.replace(*_MOE_IN_MEMORY): v for k, v in config["extra_config"].items()}
        return config

    def check(self, layer_map: LayerMap, layout: Layout | None, tensor_parallel: int) -> list[Finding]:
        entries = layer_map.entries
        used = {"the default": layer_map.default, **entries}
        unheld = {
            key: f"{scheme.label} does not load under this packing"
            for key, scheme in used.items()
            if scheme.quantized and not self.holds(scheme)
        }
        harmful = dict.fromkeys(filter(_names_no_linear, entries), "this is no Linear, and older vLLM fails on it")
        findings = findings_by("error", unheld, "Use symmetric integers in groups of 32, 64 or 128.")
        findings += findings_by("error", harmful, "Remove the key: `workbench export` does.")
        overlooked = {
            key: "vLLM reads only the key of the expert container, and would apply the default"
            for key, scheme in entries.items()
            if re.search(r"\.experts\.\d", key)
            and scheme != entries.get(key.partition(".experts.")[0] + ".experts", layer_map.default)
        }
        findings += findings_by("error", overlooked, "Name the container (`...experts`) instead.")
        findings += [Finding("warning", "the model", note, "") for note in self.advice(used.values(), layout)]
        if layout is None:
            patterns = Patterns({k: v for k, v in entries.items() if not _is_plain(k)}, regex_matcher)
            named = vllm.with_partners(key for key in entries if _is_plain(key) and "." in key)
            schemes = {name: entries.get(name) or patterns.first(name) or layer_map.default for name in named}
            return findings + vllm.fused_findings(schemes)
        schemes = self.resolve(layer_map, layout)
        obstacles = {
            layer.name: self.obstacle(layer, schemes[layer.name], layout, tensor_parallel)
            for layer in layout.layers
            if schemes[layer.name].quantized
        }
        findings += findings_by("error", obstacles, "Choose a group size that fits, or 16 bits.")
        return findings + vllm.fused_findings(schemes) + vllm.kernel_findings(schemes, layout, tensor_parallel)
