"""The matrices that vLLM's kernels would multiply by, decoded from what it hands them."""

import numpy as np
import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def unpack(words, bits):
    """The codes of a little-endian bit stream along the last axis."""
    octets = words.contiguous().view(torch.uint8)
    if bits == 8:
        return octets
    if bits == 4:
        return torch.stack((octets & 15, octets >> 4), -1).flatten(-2)
    stream = np.unpackbits(octets.numpy(), axis=-1, bitorder="little").reshape(*octets.shape[:-1], -1, bits)
    return torch.from_numpy(np.packbits(stream, axis=-1, bitorder="little")[..., 0])


def levels(codes, bits, floating, zeros=None):
    """`zeros` is [rows, groups]."""
    if zeros is not None:
        return (codes.float().unflatten(-1, (zeros.shape[-1], -1)) - zeros[..., None]).flatten(-2)
    if not floating:
        return codes.float() - 2 ** (bits - 1)
    return E2M1[codes.long()] if bits == 4 else codes.view(torch.float8_e4m3fn).float()


def scaled(values, scales):
    """`scales` is [rows, groups]."""
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales.float()[..., None]).flatten(-2)


def unpermuted(values, order):
    return values.reshape(-1, len(order))[:, np.argsort(order)].reshape(values.shape)


def marlin_matrix(packed, scales, global_scale, kind, dtype, zeros=None):
    from vllm.model_executor.layers.quantization.utils.marlin_utils import get_scale_perms

    bits, floating, rows = kind.size_bits, kind.is_floating_point(), scales.shape[-1]
    if zeros is not None and zeros.numel():
        assert bits == 4, "Marlin has zero points only at 4 bits"
        zeros = unpermuted(unpermuted(unpack(zeros, bits), [0, 2, 4, 6, 1, 3, 5, 7]), get_scale_perms()[0]).T
    else:
        zeros = None
    assert floating or (zeros is None) == kind.has_bias(), "the kernel's type and the zero points disagree"
    values = levels(unpack(packed.reshape(-1, rows).T, bits), bits, floating, zeros)
    columns, half_bias = values.shape[1], 16 if dtype == torch.half else 128
    assert (rows % 64, columns % 128) == (0, 0) or (rows % 128, columns % 64) == (0, 0), "no Marlin tile fits"
    assert len(scales) == 1 or columns / len(scales) in (16, 32, 64, 128), "Marlin has no such group size"
    factor = 1.0
    if floating and bits == 4:  # Eight bits of a float16, and an exponent bias moved into the global scale.
        scales = unpermuted((scales.view(torch.uint8).short() << 7).view(torch.half), [0, 2, 1, 3])
        factor = float(global_scale) / 2.0 ** (half_bias - 2)
    elif floating:
        factor = 2.0 ** (8 - half_bias)
    scales = unpermuted(scales, get_scale_perms()[len(scales) == 1])
    return scaled(values, scales.double().T * factor)


def cutlass_fp4_matrix(packed, swizzled):
    padded_rows, padded_groups = swizzled.shape
    scales = swizzled.float().reshape(padded_rows // 128, padded_groups // 4, 32, 4, 4).permute(0, 3, 2, 1, 4)
    values = levels(unpack(packed, 4), 4, True)
    return scaled(values, scales.reshape(padded_rows, padded_groups)[: len(values), : values.shape[1] // 16])


def humming_matrix(config, packed, scales, second_scale, zeros=None):
    bits = config.b_dtype.num_bits
    zeros = unpack(zeros.T, bits).T if config.has_zero_point else None
    values = levels(unpack(packed, bits), bits, config.b_dtype.is_floating_point_type, zeros)
    values = scaled(values, scales) if scales.ndim == 2 else values * scales
    values = values if second_scale is None else values * second_scale.float().reshape(-1, 1)
    return values[: config.shape_n - config.pad_shape_n, : config.shape_k - config.pad_shape_k]


def rounded_fp4(x, inverse_scale):
    """Inputs on the NVFP4 grid, still multiplied by `inverse_scale`."""
    blocks = x.float().unflatten(-1, (-1, 16)) * inverse_scale
    scales = (blocks.abs().amax(-1, keepdim=True) / 6).clamp(max=448).to(torch.float8_e4m3fn).float()
    ratios = (blocks / scales).nan_to_num(0, 0, 0)
    nearest = E2M1[torch.bucketize(ratios.abs(), (E2M1[:7] + E2M1[1:8]) / 2)]
    return (nearest * ratios.sign() * scales).flatten(-2)


def rounded_fp8(x, scale):
    """Without a scale, each token gets its own."""
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448 if scale is None else scale
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def embedding_matrix(packed, scales, hidden, bits):
    """As the Triton kernel reads it: a word holds whole codes only."""
    columns = torch.arange(hidden)
    codes = (packed[:, columns // (32 // bits)] >> (columns % (32 // bits) * bits)) & (2**bits - 1)
    return scaled(levels(codes, bits, False), scales)
