"""The random directions that the probe sends back from the logits."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from workbench.runtime.devices import cached_rows

_POOL = 2**20


class Signs:
    """They depend on the seed and the window alone, not on batching or the device.

    Slices of one pool at random offsets are far cheaper than fresh signs, and as good as independent.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._pool: Tensor | None = None

    def offsets(self, windows: Sequence[int], length: int) -> list[int]:
        """For each token of these windows."""
        return [x for w in windows for x in np.random.default_rng([self._seed, w]).integers(0, _POOL, length).tolist()]

    def at(self, offsets: Sequence[int], vocabulary: int, device: torch.device) -> Tensor:
        if self._pool is None:
            pool = np.random.default_rng(self._seed).integers(0, 2, _POOL + vocabulary, dtype=np.int8) * 2 - 1
            self._pool = torch.tensor(pool, device=device).float()
        # Not a look-up in an unfolded view, which Apple's GPUs would first copy whole.
        return torch.stack([self._pool[offset : offset + vocabulary] for offset in offsets])


def fisher_direction(logits: Tensor, signs: Signs, offsets: Sequence[int]) -> Tensor:
    """For [tokens, vocabulary]. Its covariance is the Fisher matrix of KL."""
    direction = torch.empty_like(logits)
    for rows in cached_rows(logits):
        p = logits[rows].softmax(-1, dtype=torch.float32)
        v = signs.at(offsets[rows], logits.shape[1], logits.device).mul_(p.sqrt_())
        direction[rows] = v.addcmul_(p.square_(), v.sum(-1, keepdim=True), value=-1)
    return direction
