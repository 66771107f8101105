"""How much text a job takes unasked, and how much it may keep on disk. Importing this does not import torch."""

from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import WorkbenchError
from workbench.model.dimensions import dimensions
from workbench.runtime.hardware import Hardware
from workbench.schemes.scheme import Scheme

FEWEST_SAMPLES, USUAL_LENGTH = 32, 256
_GRADIENTS_OF_ANY_MODEL = 4_000_000_000


def default_samples(hardware: Hardware, seq_len: int) -> int:
    """Each doubling of the text takes about 6% off the KL of gptq."""
    tokens = 65_536 if hardware.large else 32_768 if hardware.gpu else 0
    return max(FEWEST_SAMPLES, tokens // max(seq_len, USUAL_LENGTH))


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
