"""The grid of each of llama.cpp's types, and its codes and scales as the bytes of blocks."""

import torch
from torch import Tensor

from workbench.runtime.devices import constant
from workbench.schemes.block_grids import BlockGrid, NonLinearGrid
from workbench.schemes.codebooks import CodebookGrid
from workbench.schemes.grids import RUN, Quantized
from workbench.schemes.scheme import Scheme


def block_grid(scheme: Scheme) -> BlockGrid:
    if scheme.has_codebook:
        return CodebookGrid(scheme)
    return NonLinearGrid(scheme) if scheme.data_type.startswith("iq4") else BlockGrid(scheme)


def pack_blocks(quantized: Quantized) -> Tensor:
    """uint8 [rows, bytes]"""
    grid, (scale, offset, unit, offset_unit) = quantized.grid, quantized.scales
    if isinstance(grid, CodebookGrid):
        return _pack_codewords(grid, quantized)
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


def unpack_blocks(stored: Tensor, scheme: Scheme) -> Tensor:
    """Return the float32 weights of what `pack_blocks` gives, for a GPU, on which the `gguf` package cannot decode."""
    grid, name = block_grid(scheme), scheme.data_type
    if isinstance(grid, CodebookGrid):
        return _unpack_codewords(grid, stored)
    sizes = _FIELD_BYTES[name]
    fields = dict(zip(sizes, stored.reshape(-1, sum(sizes.values())).split(list(sizes.values()), 1), strict=True))
    scale = fields["unit"].contiguous().view(torch.float16).float()
    offset = fields["offset"].contiguous().view(torch.float16).float() if "offset" in fields else None
    low, high, scales = fields["low"], fields.get("high"), fields.get("scales")
    if name == "q8_0":
        codes = low ^ 0x80
    else:
        bits = 2 if scheme.bits < 4 else 4
        codes = _gathered(low, bits, {"q6_k": 64}.get(name, 32 if name.endswith("_k") else 16))
        if high is not None:
            codes |= _gathered(high, scheme.bits - bits, 32 if name.endswith("_k") else 1) << bits
    if scales is not None and offset is not None:
        if name == "q2_k":
            multiples, offsets = scales & 15, scales >> 4
        else:
            first, second, last = scales.split(4, 1)
            multiples = torch.cat([first & 63, last & 15 | first >> 6 << 4], 1)
            offsets = torch.cat([second & 63, last >> 4 | second >> 6 << 4], 1)
        scale, offset = scale * multiples, -offset * offsets
    elif scales is not None and name == "q6_k":
        scale = scale * scales.view(torch.int8)
    elif scales is not None:
        runs = (8, 4) if name == "q3_k" else (1, 1)
        scale = scale * ((_gathered(scales, 4, runs[0]) | _gathered(fields["tops"], 2, runs[1]) << 4).float() - 32)
    values = grid.levels(codes).unflatten(1, (scale.shape[1], -1)) * scale[..., None]
    return (values if offset is None else values.add_(offset[..., None])).view(len(stored), -1)


_FIELD_BYTES = {
    "q8_0": {"unit": 2, "low": 32},
    "q4_0": {"unit": 2, "low": 16},
    "iq4_nl": {"unit": 2, "low": 16},
    "q4_1": {"unit": 2, "offset": 2, "low": 16},
    "q5_0": {"unit": 2, "high": 4, "low": 16},
    "q5_1": {"unit": 2, "offset": 2, "high": 4, "low": 16},
    "q2_k": {"scales": 16, "low": 64, "unit": 2, "offset": 2},
    "q3_k": {"high": 32, "low": 64, "scales": 8, "tops": 4, "unit": 2},
    "q4_k": {"unit": 2, "offset": 2, "scales": 12, "low": 128},
    "q5_k": {"unit": 2, "offset": 2, "scales": 12, "high": 32, "low": 128},
    "q6_k": {"low": 128, "high": 64, "scales": 16, "unit": 2},
    "iq4_xs": {"unit": 2, "tops": 2, "scales": 4, "low": 128},
}


def _gathered(packed: Tensor, bits: int, run: int) -> Tensor:
    """The inverse of `_spread`."""
    runs = packed.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def _pack_codewords(grid: CodebookGrid, quantized: Quantized) -> Tensor:
    name, (scale, _, unit, _) = grid.scheme.data_type, quantized.scales
    assert unit is not None
    levels = grid.levels(quantized.codes).view(-1, grid.block.weights)
    indices, signs = _indices(grid, levels.abs()), _spread((levels < 0).to(torch.uint8), 1, 1)
    scales = grid.multiples(scale, unit).reshape(len(levels), -1).int() >> 1
    low, high = (indices & 255).to(torch.uint8), (indices >> 8).to(torch.uint8)
    if name == "iq2_xs":
        fields = [torch.stack([low, high | signs << 1], 2).flatten(1), _spread(scales.to(torch.uint8), 4, 1)]
    elif name == "iq2_s":
        fields = [low, signs, _spread(high, 2, 1), _spread(scales.to(torch.uint8), 4, 1)]
    elif name == "iq3_s":
        fields = [low, _spread(high, 1, 1), signs, _spread(scales.to(torch.uint8), 4, 1)]
    else:
        a, b, c, d = (signs & 127).int().unflatten(1, (-1, 4)).unbind(2)
        words = (a | b << 7 | c << 14 | d << 21 | scales << 28)[..., None].view(torch.uint8)
        fields = [torch.cat([low.view_as(words), words], 2).flatten(1)] if name == "iq2_xxs" else [low, words]
    return torch.cat([_half(unit), *(field.flatten(1) for field in fields)], 1).view(len(quantized.codes), -1)


def _unpack_codewords(grid: CodebookGrid, stored: Tensor) -> Tensor:
    name, book = grid.scheme.data_type, grid.codebook(stored.device)
    unit, rest = stored.reshape(-1, grid.block.bytes).split([2, grid.block.bytes - 2], 1)
    if name == "iq2_xs":
        low, high, signs, scales = rest[:, :64:2], rest[:, 1:64:2] & 1, rest[:, 1:64:2] >> 1, rest[:, 64:]
    elif name == "iq2_s":
        low, signs, high, scales = rest[:, :32], rest[:, 32:64], _gathered(rest[:, 64:72], 2, 1), rest[:, 72:]
    elif name == "iq3_s":
        low, high, signs, scales = rest[:, :64], _gathered(rest[:, 64:72], 1, 1), rest[:, 72:104], rest[:, 104:]
    else:
        low, words = rest.unflatten(1, (-1, 2, 4)).unbind(2) if name == "iq2_xxs" else rest.split([64, 32], 1)
        words = words.flatten(1).clone(memory_format=torch.contiguous_format).view(torch.int32)
        low, high, scales = low.flatten(1), torch.zeros_like(unit[:, :1]), words >> 28 & 15
        signs = torch.stack([words >> shift & 127 for shift in range(0, 28, 7)], 2).flatten(1).to(torch.uint8)
    negative = _gathered(signs, 1, 1).unflatten(1, (-1, RUN))
    if book.parity:
        negative[..., -1] = negative.sum(2) & 1
    scales = scales if name.endswith("xxs") else _gathered(scales, 4, 1)
    scale = unit.contiguous().view(torch.float16).float() * (2 * scales + 1)
    levels = book.words[low.int() | high.int() << 8].view_as(negative) * (1 - 2 * negative.float())
    return (levels.view(*scale.shape, -1) * scale[..., None]).view(len(stored), -1)


def _indices(grid: CodebookGrid, magnitudes: Tensor) -> Tensor:
    """Find each codeword by the number whose digits are the codes of its magnitudes."""
    words, base = grid.codebook(magnitudes.device).words, len(grid.ordered_levels)
    places = constant(tuple(float(base**digit) for digit in range(words.shape[1])), words.device)
    known, order = (grid.codes(words) * places).sum(1).sort()
    return order[torch.bucketize((grid.codes(magnitudes).unflatten(1, (-1, len(places))) * places).sum(2), known)]
