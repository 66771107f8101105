"""The target without a runtime. It holds any scheme, and is searched and measured but never written."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Absmax, Layer, Layout
from workbench.schemes.custom import definition_of
from workbench.schemes.scheme import FP8, FP8_STATIC, NVFP4, NVFP4_A4, TYPES, Scheme
from workbench.targets.codec import Codec
from workbench.targets.compressed_tensors.target import COMPRESSED_TENSORS
from workbench.targets.config_format import ConfigFormat
from workbench.targets.container import Safetensors, TensorSpec
from workbench.targets.findings import Finding
from workbench.targets.layer_map import LayerMap, Resolution, resolve_own
from workbench.targets.loading import UsageSnippets
from workbench.targets.rules import SchemeRules
from workbench.targets.target import Target, not_written

if TYPE_CHECKING:
    from workbench.schemes.grids import Grid

_FLOATS = (NVFP4, NVFP4_A4, FP8, FP8_STATIC)
_BLOCKS = {own.scheme: own for own in TYPES.values()}
_WIDTHS = tuple(range(2, 9))


class SimulatedRules(SchemeRules):
    name = "simulated"
    group_sizes = (16, 32, 64, 128, 256, -1)
    fuses = written = False

    @property
    def widths(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(sorted({*_WIDTHS, *(scheme.bits for scheme in self.custom)}))

    def schemes(self, bits: int, group_sizes: Sequence[int]) -> list[Scheme]:
        built_in = [] if bits in self.custom_only or bits not in _WIDTHS else super().schemes(bits, group_sizes)
        if self.everything:
            built_in += [scheme._replace(sym=False) for scheme in built_in]
            built_in += [scheme for scheme in (*_BLOCKS, NVFP4, FP8) if scheme.bits == bits]
        return built_in + [scheme for scheme in self.custom if scheme.bits == bits]

    def holds(self, scheme: Scheme) -> bool:
        is_integer = scheme.data_type == "int" and scheme.bits in _WIDTHS and scheme.act_bits in (8, 16)
        return is_integer or scheme.custom or scheme in _BLOCKS or scheme in _FLOATS

    def why_model_unsupported(self, layout: Layout) -> str | None:
        return None

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        # Codes are kept packed, eight at a time.
        step = math.lcm(8, _BLOCKS[scheme].weights if scheme in _BLOCKS else scheme.group(layer.columns))
        return None if scheme.is_function or layer.columns % step == 0 else f"its width is no multiple of {step}"

    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        from workbench.schemes.block_bytes import block_grid
        from workbench.schemes.grids import AffineGrid, SymmetricGrid, TableGrid

        if scheme.custom:
            return TableGrid(scheme, definition_of(scheme).levels)
        if scheme in _FLOATS:
            return COMPRESSED_TENSORS.rules.grid(layer, scheme, layout, absmax)
        return block_grid(scheme) if scheme in _BLOCKS else (SymmetricGrid if scheme.sym else AffineGrid)(scheme)


class SimulatedConfig(ConfigFormat):
    def recognises(self, data: Mapping[str, Any]) -> bool:
        return False

    def read(self, data: Mapping[str, Any], origin: object) -> NoReturn:
        raise not_written()

    def resolve(self, layer_map: LayerMap, layout: Layout) -> Resolution:
        return resolve_own(layer_map, layout)

    def export(self, layer_map: LayerMap) -> NoReturn:
        raise not_written()

    def config_findings(self, layer_map: LayerMap, layout: Layout | None) -> list[Finding]:
        raise not_written()


class SimulatedCodec(Codec):
    """Sizes are those of a safetensors file with one tensor of bytes for each quantized layer."""

    container = Safetensors()

    def specs(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[TensorSpec]:
        if scheme.quantized:
            return [TensorSpec(f"{layer.name}.weight", "U8", (_stored_bytes(layer, scheme),))]
        dtype = layout.tower_dtype if layer.kind == "tower" else layout.dtype
        return [TensorSpec(f"{layer.name}.weight", dtype, (layer.rows, layer.columns))]

    def others(self, layout: Layout) -> Sequence[TensorInfo]:
        return layout.others

    def other_spec(self, tensor: TensorInfo, layout: Layout) -> TensorSpec:
        return TensorSpec(layout.full_name(tensor.name), tensor.dtype, tensor.shape)

    def encode(self, *_: object) -> NoReturn:
        raise not_written()


def _stored_bytes(layer: Layer, scheme: Scheme) -> int:
    if scheme.is_function:
        return math.ceil(layer.weights * definition_of(scheme).bits_per_weight / 8)
    if scheme in _BLOCKS:
        return layer.weights // _BLOCKS[scheme].weights * _BLOCKS[scheme].bytes
    a_group = {"nv_fp": 1, "fp_static": 0}.get(scheme.data_type, 2 if scheme.sym else 4)
    return layer.weights * scheme.bits // 8 + a_group * layer.weights // scheme.group(layer.columns)


SIMULATED = Target.of(SimulatedRules(), SimulatedConfig, SimulatedCodec, UsageSnippets(runtimes="no runtime"))
