"""Codes and scales as the bytes of llama.cpp's blocks. The `gguf` package decodes them."""

import torch
from torch import Tensor

from workbench.schemes.block_grids import BlockGrid
from workbench.schemes.grids import Quantized


def pack_blocks(quantized: Quantized) -> Tensor:
    """uint8 [rows, bytes]"""
    grid, (scale, offset, unit, offset_unit) = quantized.grid, quantized.scales
    assert isinstance(grid, BlockGrid)
    name, codes = grid.scheme.data_type, quantized.codes.reshape(-1, grid.block.weights)

    def integers(values: Tensor, of: Tensor, shift: int = 0) -> Tensor:
        return grid.multiples(values, of).add_(shift).short().to(torch.uint8).view(len(codes), -1)

    if unit is None:
        fields = [_half(scale), *([] if offset is None else [_half(offset)])]
        if grid.scheme.bits == 5:
            fields.append(_spread(codes >> 4, 1, 1))
        fields.append(codes ^ 0x80 if name == "q8_0" else _spread(codes, 4, 16))
    elif offset is not None and offset_unit is not None:
        scales, offsets, halves = (
            integers(scale, unit),
            integers(offset, offset_unit),
            [_half(unit), _half(-offset_unit)],
        )
        if name == "q2_k":
            fields = [scales | offsets << 4, _spread(codes, 2, 32), *halves]
        else:
            high = [_spread(codes >> 4, 1, 32)] if name == "q5_k" else []
            fields = [*halves, *_six_bit_pairs(scales, offsets), *high, _spread(codes, 4, 32)]
    elif name == "q6_k":
        fields = [_spread(codes, 4, 64), _spread(codes >> 4, 2, 32), integers(scale, unit), _half(unit)]
    elif name == "q3_k":
        scales = integers(scale, unit, 32)
        fields = [_spread(codes >> 2, 1, 32), _spread(codes, 2, 32)]
        fields += [_spread(scales, 4, 8), _spread(scales >> 4, 2, 4), _half(unit)]
    else:
        scales = integers(scale, unit, 32)
        fields = [_half(unit), _spread(scales >> 4, 2, 1), _spread(scales, 4, 1), _spread(codes, 4, 16)]
    return torch.cat(fields, 1).view(len(quantized.codes), -1)


def _half(values: Tensor) -> Tensor:
    return values.half().reshape(-1, 1).view(torch.uint8)


def _spread(values: Tensor, bits: int, run: int) -> Tensor:
    """The low `bits` of each value. `run` values fill the lowest bits of as many bytes, the next `run` those above."""
    layers = (values & (1 << bits) - 1).unflatten(1, (-1, 8 // bits, run)).unbind(2)
    packed = layers[0].clone(memory_format=torch.contiguous_format)
    for number, layer in enumerate(layers[1:], 1):
        packed |= layer << number * bits
    return packed.flatten(1)


def _six_bit_pairs(scales: Tensor, offsets: Tensor) -> list[Tensor]:
    """Eight of each in 12 bytes. The last four lend their top two bits to the bytes of the first four."""
    lent = [values[:, :4] | values[:, 4:] >> 4 << 6 for values in (scales, offsets)]
    return [*lent, scales[:, 4:] & 15 | offsets[:, 4:] << 4]
