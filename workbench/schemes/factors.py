"""The factors of H and G that gptq rounds with, for a batch of layers. Nothing here waits for the device.

The LDL form (Chee et al. 2023) needs one Cholesky factorisation and no inverse.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

DAMPING = 0.2  # Of the median of H's diagonal. A few outlying inputs can make up nearly all of its mean.
LEAST_DAMPING, CAUTIOUS_DAMPING = 0.002, 0.1  # Of its mean.
ROW_BANDS = 16
ROW_DAMPING = 0.01  # Of the mean of G's diagonal.
_TRIED, _BETWEEN = (-1, 1, 3), 4  # Powers of two around the first guess of a shrinkage, and steps between them.
# Too little shrinkage costs far more than too much, and text of another kind needs more than the held-out text does.
_TOLERANCE = 1.03
_PROBES = 32
_RIDGE = 1e-3  # Outlying inputs rise together, and the damping is too small to set them apart in float32.


class Factor(NamedTuple):
    """Damped H, factorised once for all the schemes tried on a layer. The first axis is of layers."""

    hessian: Tensor  # [K, K]
    order: Tensor  # Columns, most important first.
    feedback: Tensor  # [K, K] in that order: row j weighs the errors of the columns before j.
    pivots: Tensor  # [K] in the original order: what a unit of rounding error in each column costs.
    usable: Tensor  # False where H is singular even when damped.


class RowFactor(NamedTuple):
    order: Tensor  # Rows, most important first.
    feedback: Tensor  # [N, N] in that order: row i weighs the errors of the rows in earlier bands.
    usable: Tensor


def factorise(
    hessians: Tensor,
    damping: float = DAMPING,
    group: int | None = None,
    shrinkage: Tensor | float = _RIDGE,
    least: float = LEAST_DAMPING,
) -> Factor:
    """`hessians` [layers, K, K] are damped in place: one of a 70B model takes 3 GB.

    With a `group`, that many neighbouring columns stay together in the order. The diagonal grows by the share
    `shrinkage` [layers, 1], which weakens all correlations alike.
    """
    diagonal, width = _diagonal(hessians), hessians.shape[1]
    hessians /= diagonal.mean(1)[:, None, None]
    diagonal.copy_(diagonal * (1 + shrinkage) + _added(diagonal, damping, least))
    by_group = diagonal.unflatten(1, (-1, group or width))
    starts = torch.arange(0, width, by_group.shape[2], device=hessians.device)
    within = by_group.argsort(dim=2, stable=True) + starts[:, None]
    ascending = rows_in(within, by_group.mean(2).argsort(dim=1, stable=True)).flatten(1)
    upper, usable = _cholesky(hessians, ascending)
    roots = _diagonal(upper).clone()
    pivots = torch.empty_like(roots).scatter_(1, ascending, roots.square())
    return Factor(hessians, ascending.flip(1), upper.div_(roots[..., None]).flip(1, 2).contiguous(), pivots, usable)


def factorise_rows(outputs: Tensor, shrinkage: Tensor | float) -> RowFactor:
    """Factorise G, which is overwritten."""
    diagonal = _diagonal(outputs)
    outputs /= diagonal.mean(1)[:, None, None]
    diagonal.mul_(1 + shrinkage).add_(ROW_DAMPING)
    order = diagonal.argsort(dim=1, descending=True, stable=True)
    # With G = L^T L, the corner of L from any row on is the factor of the same corner of G.
    lower, usable = _cholesky(outputs, order.flip(1))
    lower, feedback = lower.flip(1, 2), outputs.zero_()
    for band in bands(order.shape[1])[1:]:
        # This band's part of the best change to all later rows, given the errors so far.
        earlier = lower[:, band, : band.start]
        feedback[:, band, : band.start] = torch.linalg.solve_triangular(lower[:, band, band], earlier, upper=False)
    return RowFactor(order, feedback, usable)


def estimate_shrinkage(
    matrices: Tensor, held_out: Sequence[Tensor], tokens: Sequence[int], damping: float, least: float
) -> Tensor:
    """Return how far to distrust the correlations of each H or G, as [layers, 1], by its twin from held-out text.

    Feedback turns independent rounding errors into correlated ones, whose loss on the held-out text needs no weights.
    Of the shrinkages whose loss is near the least, the largest is taken.
    """
    (layers, width), device = matrices.shape[:2], matrices.device
    order = _diagonal(matrices).argsort(dim=1, stable=True)
    ordered = _ordered(matrices, order).div_(_diagonal(matrices).mean(1)[:, None, None])
    diagonal, places, signs = _diagonal(ordered).clone(), order.argsort(dim=1), _signs(width, device)
    guess = torch.stack([diagonal.new_full((1,), 0.1 + 2 * width / count) for count in tokens])
    added, losses = _added(diagonal, damping, least), []
    for power in _TRIED:
        _diagonal(ordered).copy_(diagonal * (1 + guess * 2**power) + added)
        upper = torch.linalg.cholesky_ex(ordered.mT).L.mT
        errors = rows_in(torch.linalg.solve_triangular(upper, _diagonal(upper)[..., None] * signs, upper=True), places)
        del upper
        losses.append(torch.stack([(own * (judge @ own)).sum() for own, judge in zip(errors, held_out, strict=True)]))
    steps = _BETWEEN * (len(_TRIED) - 1)
    curve = torch.stack(losses, 1).view(layers, 1, -1)
    curve = torch.nn.functional.interpolate(curve, steps + 1, mode="linear", align_corners=True)[:, 0]
    is_worse = curve > _TOLERANCE * curve.amin(1, True)  # Never with a NaN, which thus gets the most shrinkage.
    step = torch.arange(steps + 1, device=device).masked_fill(is_worse, 0).amax(1, True)
    return guess * 2 ** (_TRIED[0] + step * ((_TRIED[-1] - _TRIED[0]) / steps))


def _signs(width: int, device: torch.device) -> Tensor:
    """Return [width, probes] that pass for random, and are the same on every device."""
    numbers = torch.arange(width * _PROBES, device=device)
    return ((numbers * numbers * 40_503 + numbers) % 4_000_037 % 2 * 2 - 1).view(width, _PROBES).float()


def _added(diagonal: Tensor, damping: float, least: float) -> Tensor:
    """Return the damping of a diagonal whose mean is 1."""
    return (damping * diagonal.sort(1).values[:, (diagonal.shape[1] - 1) // 2, None]).clamp_(min=least)


def bands(rows: int) -> list[slice]:
    step = -(-rows // ROW_BANDS)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def rows_in(matrices: Tensor, order: Tensor) -> Tensor:
    """The rows of each of [layers, rows, ...] in its own order."""
    layers, rows = matrices.shape[:2]
    if layers > 1:
        order = order + torch.arange(0, layers * rows, rows, device=order.device)[:, None]
    return matrices.flatten(0, 1).contiguous().index_select(0, order.flatten()).unflatten(0, (layers, -1))


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2)


def _ordered(matrices: Tensor, order: Tensor) -> Tensor:
    return rows_in(matrices, order).gather(2, order[:, None].expand_as(matrices))


def _cholesky(matrices: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """The upper factors, with rows and columns in `order`, and which of them exist."""
    # Transposed, it is the same matrix, laid out as LAPACK wants it.
    lower, failed = torch.linalg.cholesky_ex(_ordered(matrices, order).mT)
    return lower.mT, (failed == 0) & _diagonal(lower).isfinite().all(1)
