"""NVIDIA's compute capabilities: the generations of GPU that a checkpoint has to load on."""

import re

from workbench.errors import WorkbenchError

CAPABILITIES = (8.0, 8.6, 8.7, 8.8, 8.9, 9.0, 10.0, 10.1, 10.3, 11.0, 12.0, 12.1)
OLDEST = CAPABILITIES[0]  # The default floor.
FP8_KERNELS = 8.9  # Before it, Marlin decodes FP8 weights for 16-bit products.
HUMMING_FIRST = 9.0  # Only there does vLLM prefer the Humming kernels to Marlin.

Capability = float | str  # As users give it.


def capability_from(given: Capability) -> float:
    """From 8.9, "8.9", 89 or "sm_89"; 9 is 9.0."""
    found = re.fullmatch(r"(?:sm_?|compute_)?([0-9]{1,3}(?:\.[0-9]{1,2})?)[af]?", str(given).strip().lower())
    number = float(found[1]) if found else 0.0
    capability = number / 10 if number >= 20 else number
    if capability in CAPABILITIES:
        return capability
    cause = "is older than any that is supported" if 1 <= capability < OLDEST else "is not a GPU's"
    raise WorkbenchError(
        f"The compute capability {given!r} {cause}. Give that of the oldest GPU to serve, one of "
        f"{', '.join(map(str, CAPABILITIES))}: an A100 is 8.0, an L40S 8.9, an H100 9.0 and a B200 10.0."
    )
