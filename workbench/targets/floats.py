"""What the formats that hold NVFP4 and FP8 have in common: which layers share a global scale."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from workbench.checkpoint.layout import Absmax, Layer, Layout, full_name
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.schemes.scheme import FP8, Scheme
from workbench.targets.findings import Finding, findings_by
from workbench.targets.vllm import why_not_absorbed

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.schemes.grids import Grid, Quantized


def weight_grid(layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
    from workbench.schemes.floats import float_grid, global_scale

    if scheme == FP8:
        return float_grid(scheme, None)
    return float_grid(scheme, global_scale(scheme, max(map(absmax, layout.joined_with(layer)))))


def encode_nvfp4(quantized: Quantized) -> tuple[Tensor, Tensor, float]:
    """Packed codes, block scales, and the global scale."""
    import torch

    from workbench.schemes.floats import Nvfp4Grid
    from workbench.schemes.packing import pack

    grid = quantized.grid
    assert isinstance(grid, Nvfp4Grid)
    block_scales = grid.block_scale_codes(quantized.scales).cpu().view(torch.float8_e4m3fn)
    return pack(quantized.codes, 4), block_scales, grid.global_scale


def decode_nvfp4(packed: Tensor, block_scales: Tensor, global_scale: float, scheme: Scheme) -> Tensor:
    from workbench.schemes.floats import Nvfp4Grid
    from workbench.schemes.grids import Quantized, Scales
    from workbench.schemes.packing import unpack

    scales = Scales(block_scales.float()[..., None] * global_scale)
    return Quantized(Nvfp4Grid(scheme, global_scale), unpack(packed, 4), scales).values()


def scale_findings(
    files: TensorFiles,
    layout: Layout,
    configured: Mapping[str, Scheme],
    weight_leaf: str,
    input_leaf: str,
    name_of: Callable[[Layer, str], str] = lambda layer, leaf: f"{layer.name}.{leaf}",
) -> list[Finding]:
    """Input scales that are missing, and global scales that differ within a fused module."""
    on_hub = files.unfetched  # A check downloads no weights.
    tensors = {full_name(files.repository.config, name): tensor for name, tensor in files.tensors.items()}

    def scalar(layer: Layer) -> float | None:
        tensor = tensors.get(name_of(layer, weight_leaf))
        if tensor is None or tensor.dtype != "F32" or tensor.nbytes != 4 or tensor.file in on_hub:
            return None
        path, located = files.locate(tensor.name)
        with path.open("rb") as stream:
            stream.seek(located.start)
            return struct.unpack("<f", stream.read(4))[0]

    missing, unequal, rounded = {}, {}, {}
    reason = f"the members differ in {weight_leaf}, and vLLM applies one value to all, which corrupts the weights"
    for layer in layout.layers:
        if configured[layer.name].calibrated and name_of(layer, input_leaf) not in tensors:
            missing[layer.name] = f"the config rounds this layer's inputs, and there is no {input_leaf}"
        if not configured[layer.name].calibrated and f"{layer.name}.input_scale" in tensors:  # Static FP8 or INT8.
            rounded[layer.name] = why_not_absorbed(layer.name, configured[layer.name].act_bits < 16)
        joined = layout.joined_with(layer)
        if joined[1:] and layer == joined[0] and len(set(map(scalar, joined)) - {None}) > 1:
            unequal[layer.fused or layer.name] = reason
    findings = findings_by("error", missing, "Write it again with calibration text, or as weight-only.")
    findings += findings_by("error", rounded, "Write that layer as weight-only, or at 16 bits.")
    return findings + findings_by("error", unequal, "Write it again with `workbench quantize`.")
