"""The KL that each block's KV cache adds in FP8, and its scales, from one more pass of the probe.

Rounding errors d in different keys and values are as good as independent, so with the probe's gradient g at each of
them, KL = sum g^2 d^2 / (2 T).
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoint.attention import attention_modules
from workbench.model.kv_cache import in_fp8, intercept_cache
from workbench.model.model import Model
from workbench.recipe.provenance import Calibration
from workbench.schemes.floats import E4M3_MAX
from workbench.sensitivity.probe import make_folds, probe_sums
from workbench.sensitivity.recorder import Recorder
from workbench.sensitivity.table import Sensitivity

_HEADROOM = 2  # For larger values in other text. A floating-point grid loses next to nothing by it.


def price_cache(model: Model, sensitivity: Sensitivity) -> Sensitivity:
    """A copy that also has `kv_cache`. A block whose cache we cannot get at has NaN."""
    if sensitivity.kv_cache:
        return sensitivity
    runner, statistics = model.runner, sensitivity.statistics
    peaks: dict[tuple[int, int], float] = {}  # By block, and keys or values.

    class CacheRecorder(Recorder):
        @contextmanager
        def attached(self) -> Iterator[None]:
            with self.from_embeddings(), ExitStack() as stack:
                for block in attention_modules(runner.layout):
                    stack.enter_context(intercept_cache(runner.blocks[block], partial(self._watch, block)))
                yield

        def _watch(self, block: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            for side, held in enumerate((keys, values)):
                if held.requires_grad:
                    peaks[block, side] = max(peaks.get((block, side), 0.0), float(held.detach().abs().amax()))
                    # The peak so far will do: a power of two moves only the ends of the grid.
                    held.register_hook(partial(self._record, block, [held.detach()], _scale(peaks[block, side])))
            return keys, values

        def _record(self, block: int, held: list[Tensor], scale: float, gradient: Tensor) -> None:
            x, squares = held.pop().float(), gradient.float().square()
            losses = torch.stack([(in_fp8(x, own).sub_(x).square_() * squares).sum() for own in (scale, 1.0)])
            self.add_to_fold(f"cache:{block}", losses)

    seed = (sensitivity.facts.calibration or Calibration()).seed or 0
    windows = sensitivity.text["calibration"]
    sums = probe_sums(
        runner, windows, seed, "Pricing the KV cache", make_folds(windows.domains), recording=CacheRecorder
    )
    kl = np.full((runner.layout.blocks, len(statistics.fold_tokens), 2), np.nan, np.float32)
    for block, losses in sums.of_kind("cache").items():
        kl[int(block)] = losses / (2 * np.array(statistics.fold_tokens))[:, None]
    kl[~np.isfinite(kl)] = np.nan
    scales = np.array([[_scale(peaks.get((b, side), 0.0)) for side in (0, 1)] for b in range(len(kl))], np.float32)
    return replace(sensitivity, kv_cache={"scales": scales, "scaled": kl[..., 0], "unscaled": kl[..., 1]})


def _scale(peak: float) -> float:
    """A power of two, which any 16-bit type holds exactly."""
    if not 0 < peak < math.inf:
        return 1.0
    return 2.0 ** min(15, max(-14, math.ceil(math.log2(_HEADROOM * peak / E4M3_MAX))))
