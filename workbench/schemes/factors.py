"""The factors of H and G that gptq rounds with, for a batch of layers. Nothing here waits for the device.

The LDL form (Chee et al. 2023) needs one Cholesky factorisation and no inverse.
"""

from typing import NamedTuple

import torch
from torch import Tensor

DAMPING = 0.2  # Of the median of H's diagonal. A few outlying inputs can make up nearly all of its mean.
LEAST_DAMPING, CAUTIOUS_DAMPING = 0.002, 0.1  # Of its mean.
ROW_BANDS = 16
_DISTRUST = 2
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
    tokens: int = 0,
    least: float = LEAST_DAMPING,
) -> Factor:
    """`hessians` [layers, K, K] are damped in place: one of a 70B model takes 3 GB.

    With a `group`, that many neighbouring columns stay together in the order, and as in `factorise_rows` the
    correlations are trusted less, the fewer `tokens` there are for each column.
    """
    diagonal, width = _diagonal(hessians), hessians.shape[1]
    hessians /= diagonal.mean(1)[:, None, None]
    added = (damping * diagonal.sort(1).values[:, (width - 1) // 2, None]).clamp_(min=least)
    diagonal.mul_(1 + (_DISTRUST * width / tokens if tokens else _RIDGE)).add_(added)
    by_group = diagonal.unflatten(1, (-1, group or width))
    starts = torch.arange(0, width, by_group.shape[2], device=hessians.device)
    within = by_group.argsort(dim=2, stable=True) + starts[:, None]
    ascending = rows_in(within, by_group.mean(2).argsort(dim=1, stable=True)).flatten(1)
    upper, usable = _cholesky(hessians, ascending)
    roots = _diagonal(upper).clone()
    pivots = torch.empty_like(roots).scatter_(1, ascending, roots.square())
    return Factor(hessians, ascending.flip(1), upper.div_(roots[..., None]).flip(1, 2).contiguous(), pivots, usable)


def factorise_rows(outputs: Tensor, tokens: int) -> RowFactor:
    """From G, which is overwritten. The fewer tokens it has for each row, the less its correlations are trusted."""
    diagonal = _diagonal(outputs)
    outputs /= diagonal.mean(1)[:, None, None]
    diagonal.mul_(1.1 + 2 * outputs.shape[1] / tokens).add_(0.01)
    order = diagonal.argsort(dim=1, descending=True, stable=True)
    # With G = L^T L, the corner of L from any row on is the factor of the same corner of G.
    lower, usable = _cholesky(outputs, order.flip(1))
    lower, feedback = lower.flip(1, 2), outputs.zero_()
    for band in bands(order.shape[1])[1:]:
        # This band's part of the best change to all later rows, given the errors so far.
        earlier = lower[:, band, : band.start]
        feedback[:, band, : band.start] = torch.linalg.solve_triangular(lower[:, band, band], earlier, upper=False)
    return RowFactor(order, feedback, usable)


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


def _cholesky(matrices: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """The upper factors, with rows and columns in `order`, and which of them exist."""
    ordered = rows_in(matrices, order).gather(2, order[:, None].expand_as(matrices))
    lower, failed = torch.linalg.cholesky_ex(ordered.mT)  # The same matrix, laid out as LAPACK wants it.
    return lower.mT, (failed == 0) & _diagonal(lower).isfinite().all(1)
