"""Which integer schemes vLLM runs in Marlin and Machete, its tuned and precompiled kernels."""

from collections.abc import Iterable

from workbench.schemes.scheme import Scheme

MARLIN_WIDTHS = (4, 8)


def takes_marlin(scheme: Scheme) -> bool:
    """Marlin has zero points at 4 bits only. Humming runs all other integers."""
    return scheme.bits in (MARLIN_WIDTHS if scheme.sym else (4,))


def kernel_advice(schemes: Iterable[Scheme]) -> list[str]:
    integers = sorted(scheme for scheme in schemes if scheme.quantized and scheme.data_type == "int")
    others, notes = [scheme for scheme in integers if not takes_marlin(scheme)], []
    widths = ", ".join(dict.fromkeys(str(scheme.bits) for scheme in others if scheme.bits not in MARLIN_WIDTHS))
    kinds = [f"{widths}-bit layers"] * bool(widths) + ["8 bits with zero points"] * any(s.bits == 8 for s in others)
    if kinds:
        notes.append(
            f"vLLM leaves its fastest kernels (Marlin, Machete) for {' and '.join(kinds)}, and compiles Humming "
            "kernels for them as it starts. --bits 4,8,16 stays on the fastest."
        )
    if any(scheme.integer_inputs and takes_marlin(scheme) for scheme in integers):
        notes.append(
            "vLLM rounds inputs to 8-bit integers only in its Humming kernels. Where Marlin or Machete take a layer "
            "of 4 or 8 bits, they multiply at 16 bits: no faster, and with less KL than we measure."
        )
    return notes
