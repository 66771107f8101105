"""llama.cpp's block types, as far as we round to them. Importing this does not import torch."""

from typing import NamedTuple

from workbench.schemes.scheme import Scheme

SUPER_BLOCK = 256
# The levels of IQ4_NL and IQ4_XS, which lie closer together near zero.
NON_LINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class BlockType(NamedTuple):
    scheme: Scheme  # Its group is the run of weights that has a scale of its own.
    weights: int  # In a block.
    bytes: int
    scale_bits: int  # In a super-block each group's scale is an integer of this width, times one float16. Else 0.

    @property
    def groups(self) -> int:
        return self.weights // self.scheme.group_size

    @property
    def multiples(self) -> tuple[int, int]:
        """The least and the greatest such integer. They are unsigned where groups also have offsets."""
        least = -(1 << self.scale_bits - 1) if self.scheme.sym else 0
        return least, least + (1 << self.scale_bits) - 1


# Within a width, the type that a recipe from another format becomes stands first.
TYPES = {
    name: BlockType(Scheme(bits, group, name, symmetric), SUPER_BLOCK if scale_bits else group, size, scale_bits)
    for name, bits, group, symmetric, size, scale_bits in (
        ("q2_k", 2, 16, False, 84, 4),
        ("q3_k", 3, 16, True, 110, 6),
        ("q4_k", 4, 32, False, 144, 6),
        ("q4_0", 4, 32, True, 18, 0),
        ("q4_1", 4, 32, False, 20, 0),
        ("iq4_nl", 4, 32, True, 18, 0),
        ("iq4_xs", 4, 32, True, 136, 6),
        ("q5_k", 5, 32, False, 176, 6),
        ("q5_0", 5, 32, True, 22, 0),
        ("q5_1", 5, 32, False, 24, 0),
        ("q6_k", 6, 16, True, 210, 8),
        ("q8_0", 8, 32, True, 34, 0),
    )
}
