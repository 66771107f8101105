"""Codes of 1 to 8 bits as an unbroken bit stream, the first code in the lowest bits."""

import torch

# Eight codes sit in an int64. Each step joins neighbouring lanes: (lane width, mask of the lower lanes).
_STEPS = ((8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF), (32, 0x00000000FFFFFFFF))


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [..., K] to uint8 [..., K * bits / 8]; K is a multiple of 8."""
    if bits == 8:
        return codes.contiguous()
    if bits == 4:  # The usual width has a far shorter way.
        pairs = codes.contiguous().view(torch.int16)
        return (pairs >> 4).bitwise_or_(pairs).to(torch.uint8)
    words = codes.contiguous().view(torch.int64)
    for lane, mask in _STEPS:
        words = (words & mask) | (((words >> lane) & mask) << (lane // 8 * bits))
    return words.view(torch.uint8).unflatten(-1, (-1, 8))[..., :bits].flatten(-2).contiguous()


def unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """The inverse of `pack`. Words of any integer type are read as their bytes."""
    stream = packed.contiguous().view(torch.uint8)
    if bits == 8:
        return stream
    if bits == 4:
        pairs = stream.short()
        return (pairs << 4).bitwise_or_(pairs).bitwise_and_(0x0F0F).view(torch.uint8)
    padded = torch.nn.functional.pad(stream.unflatten(-1, (-1, bits)), (0, 8 - bits))
    words = padded.flatten(-2).view(torch.int64)
    for lane, _ in reversed(_STEPS):
        width = lane // 8 * bits
        mask = sum(((1 << width) - 1) << shift for shift in range(0, 64, 2 * lane))
        words = (words & mask) | (((words >> width) & mask) << lane)
    return words.view(torch.uint8)
