"""How one layer is stored, in AutoRound's vocabulary. Importing this does not import torch."""

from collections.abc import Mapping
from typing import Any, Final, NamedTuple

DEFAULT_BITS = (4, 8, 16)
DEFAULT_GROUP_SIZES = (32, 64, 128)
ALL: Final = "all"  # In place of widths: every scheme that the target's runtime loads.
LEVELS, FUNCTION = "levels:", "function:"  # How the data_type of a custom scheme begins. Its key and name follow.


class Scheme(NamedTuple):
    bits: int
    group_size: int = -1  # Along the input; -1 is one group per row.
    data_type: str = "int"
    sym: bool = True
    act_bits: int = 16

    @property
    def quantized(self) -> bool:
        return self.bits < 16

    @property
    def custom(self) -> bool:
        return self.data_type.startswith((LEVELS, FUNCTION))

    @property
    def is_function(self) -> bool:
        """Whether a user's function gives the rounded weight, so that it has no grid and no rounding of ours."""
        return self.data_type.startswith(FUNCTION)

    @property
    def has_codebook(self) -> bool:
        return self.data_type.startswith(("iq2", "iq3"))

    @property
    def calibrated(self) -> bool:
        """Whether the layer's inputs are rounded under a stored scale, which takes text to find."""
        return self in (NVFP4_A4, FP8_STATIC)

    @property
    def integer_inputs(self) -> bool:
        return self.data_type == "int" and self.act_bits < 16

    @property
    def input_kind(self) -> int:
        """Names the grid of the inputs in a sensitivity file: its width, negative for integers."""
        return -self.act_bits if self.integer_inputs else self.act_bits

    @property
    def label(self) -> str:
        if self in _LABELS:
            return _LABELS[self]
        if not self.quantized:
            return "16-bit"
        if self.custom:
            return self.data_type.split(":", 2)[-1]
        kind = self.data_type if self.data_type != "int" else "" if self.sym else "affine"
        groups = "per row" if self.group_size == -1 else f"g{self.group_size}"
        activations = f"a{self.act_bits}" if self.act_bits < 16 else ""
        return " ".join(filter(None, (f"{self.bits}-bit", kind, groups, activations)))

    def group(self, columns: int) -> int:
        return columns if self.group_size == -1 else self.group_size

    def to_json(self, default: "Scheme | None" = None) -> dict[str, Any]:
        """`bits` always, since vLLM reads an entry without it as 16-bit; the rest where it is needed."""
        if not self.quantized:
            return {"bits": 16}
        inherited = default if default and default.quantized else Scheme(4)
        differing = {k: v for k, v in self._asdict().items() if v != getattr(inherited, k)}
        return {"bits": self.bits, "group_size": self.group_size} | differing


FULL = Scheme(16)
NVFP4 = Scheme(4, 16, "nv_fp")
NVFP4_A4 = NVFP4._replace(act_bits=4)
FP8 = Scheme(8, -1, "fp", act_bits=8)  # A scale for each row of weights, and for each token as it comes.
FP8_STATIC = Scheme(8, -1, "fp_static", act_bits=8)  # One scale for the weights, and one for the inputs.
_LABELS = {NVFP4: "NVFP4", NVFP4_A4: "NVFP4 a4", FP8: "FP8", FP8_STATIC: "FP8 static"}

# Squared error over squared value when normally distributed numbers go onto a float grid of this width.
FLOAT_NOISE = {8: 7e-4, 4: 9e-3}

# A scheme for every quantized layer, by name. Layers that are absent stay at 16 bits.
Assignment = Mapping[str, Scheme]
Pin = int | str  # A width, or the name of one of llama.cpp's types.


def pin_words(pin: Pin) -> str:
    return pin.upper() if isinstance(pin, str) else f"{pin} bits"


def run_elements(gpu: bool) -> int:
    """The most weights of a layer that are worked on at once, where its rows do not depend on each other."""
    return 2**26 if gpu else 2**22


# llama.cpp's block types, as far as we round to them.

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
        ("iq2_xxs", 2, 32, True, 66, 4),
        ("iq2_xs", 2, 16, True, 74, 4),
        ("iq2_s", 2, 16, True, 82, 4),
        ("q3_k", 3, 16, True, 110, 6),
        ("iq3_xxs", 3, 32, True, 98, 4),
        ("iq3_s", 3, 32, True, 110, 4),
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
