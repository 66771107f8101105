"""How much text a job takes unasked, and how much it may keep on disk. Importing this does not import torch."""

import math
from typing import NamedTuple

from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import WorkbenchError
from workbench.model.dimensions import dimensions
from workbench.runtime.hardware import Hardware
from workbench.schemes.scheme import Scheme

FEWEST_SAMPLES, USUAL_LENGTH = 32, 256
_GRADIENTS_OF_ANY_MODEL, _STATES_OF_ANY_MODEL = 4_000_000_000, 40_000_000_000
_PASSES, _USUAL_CORES = 6, 8  # Writing the text, the probe and gptq's matrices cost about this many forward passes.


class _TextBudget(NamedTuple):
    fewest: int  # Tokens, unless they take too long.
    per_input: int  # Tokens for each input of the widest layer.
    seconds: int  # Modelled, of the work that grows with the text.


_TEXT_BUDGETS = {
    "cpu": _TextBudget(FEWEST_SAMPLES * USUAL_LENGTH, 4, 1800),
    "gpu": _TextBudget(32_768, 16, 900),
    "large": _TextBudget(131_072, 16, 900),
}


def default_samples(layout: Layout, hardware: Hardware, seq_len: int) -> int:
    """Return a power of two of windows that gives each layer several tokens for each of its inputs, if time allows.

    An expert sees only its share of the tokens. The amount goes by the kind of device and not by its load or number of
    threads, so that a rerun takes the same.
    """
    sizes, length = dimensions(layout), max(seq_len, USUAL_LENGTH)
    shapes = [(x, block.active_share if x.kind == "expert" else 1) for block in sizes.blocks for x, *_ in block.shapes]
    widest = max((shape.columns / share for shape, share in shapes), default=0)
    budget = _TEXT_BUDGETS["large" if hardware.large else "gpu" if hardware.gpu else "cpu"]
    tokens = max(budget.fewest, 2 ** math.floor(math.log2(max(1, budget.per_input * widest))))
    speeds = hardware._replace(threads=_USUAL_CORES).speeds
    a_token = _PASSES * 2 * sizes.active / (speeds.bfloat16 if hardware.gpu else speeds.float32)
    a_token += sizes.matrix_terms / speeds.float32
    # The probe may have to keep each block's input for every token, on disk if need be.
    most = min(
        budget.seconds / a_token, max(_STATES_OF_ANY_MODEL, 2 * sizes.weights) / max(1, gradient_bytes(layout, 1))
    )
    while tokens > most:
        tokens //= 2
    return max(FEWEST_SAMPLES, tokens // length)


def require_counts(layout: Layout, samples: int, seq_len: int, seed: int) -> None:
    if samples < 2 or seq_len < 8 or seed < 0:
        raise WorkbenchError("Use at least 2 samples, a --seq-len of at least 8, and a seed of 0 or more.")
    longest = layout.setting("max_position_embeddings") or layout.setting("n_positions")
    if isinstance(longest, int) and seq_len > longest:
        raise WorkbenchError(f"{layout.name} reads at most {longest} tokens at once. Lower --seq-len.")


def gradient_bytes(layout: Layout, tokens: int) -> int:
    sizes = dimensions(layout)
    return 2 * tokens * sizes.hidden * sizes.depth


def gradient_share(layout: Layout, tokens: int) -> float:
    """Of these tokens, those whose gradients are kept: no more bytes than the 16-bit model has, or than 4 GB.

    It goes by the model alone, so that a replay rounds alike on any machine.
    """
    allowed = max(_GRADIENTS_OF_ANY_MODEL, 2 * dimensions(layout).weights)
    return min(1.0, allowed / max(1, gradient_bytes(layout, tokens)))


def rounded_bytes(layer: Layer, scheme: Scheme) -> int:
    """In the cache, where scales and offsets are float32."""
    if not scheme.quantized:
        return 0
    groups = layer.weights // max(16, scheme.group(layer.columns))
    return layer.weights * scheme.bits // 8 + groups * (4 if scheme.sym else 8)


def rounded_allowance(layout: Layout, cache_limit: float) -> float:
    """Bytes of rounded layers that one search may add to the cache: its limit, or twice the 16-bit model."""
    return max(cache_limit, 4 * dimensions(layout).weights)
