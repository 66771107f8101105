"""Rounding with error feedback, after GPTQ (Frantar et al. 2022).

Departures from the paper: H weighs tokens by their gradients; scales are searched beforehand, so columns can
go in order of importance without a `g_idx`; and scales are refitted to the chosen codes afterwards.
Grids that ask for it go group by group instead.
Where the outputs' matrix G is known, errors also feed from one band of rows into the next, which is a coarse form
of the two-sided rounding of YAQA (Tseng et al. 2025).
The solver uses the LDL form (Chee et al. 2023), which needs one Cholesky factorisation and no inverse.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.schemes.block_grids import BlockGrid
from workbench.schemes.block_refit import refit_blocks
from workbench.schemes.grids import Grid, Quantized, Scales, ZeroPointGrid, joined
from workbench.schemes.nearest import search_scales

DAMPING = 0.2  # Of the median of H's diagonal. A few outlying inputs can make up nearly all of its mean.
LEAST_DAMPING, CAUTIOUS_DAMPING = 0.002, 0.1  # Of its mean.
ROW_BANDS = 16
_PANEL = 64
_DISTRUST = 2
_RIDGE = 1e-3  # Outlying inputs rise together, and the damping is too small to set them apart in float32.


class Factor(NamedTuple):
    """A layer's damped H, factorised once for all the schemes tried on it."""

    hessian: Tensor  # [K, K]
    order: Tensor  # Columns, most important first.
    feedback: Tensor  # [K, K] in that order: row j weighs the errors of the columns before j.
    pivots: Tensor  # [K] in the original order: what a unit of rounding error in each column costs.


def factorise(
    hessian: Tensor, damping: float = DAMPING, group: int | None = None, tokens: int = 0, least: float = LEAST_DAMPING
) -> Factor | None:
    """None if H is singular even when damped.

    With a `group`, that many neighbouring columns stay together in the order, and as in `factorise_rows` the
    correlations are trusted less, the fewer `tokens` there are for each column.
    """
    damped = hessian / hessian.diagonal().mean()
    added = (damping * damped.diagonal().median()).clamp(min=least)
    damped.diagonal().mul_(1 + (_DISTRUST * len(hessian) / tokens if tokens else _RIDGE)).add_(added)
    by_group = damped.diagonal().view(-1, group or len(hessian))
    starts = torch.arange(0, len(hessian), by_group.shape[1], device=hessian.device)
    within = by_group.argsort(dim=1, stable=True) + starts[:, None]
    ascending = within[by_group.mean(1).argsort(stable=True)].flatten()
    lower, failed = torch.linalg.cholesky_ex(damped[ascending][:, ascending])
    if failed or not lower.diagonal().isfinite().all():
        return None
    pivots = torch.empty_like(lower[0]).index_copy_(0, ascending, lower.diagonal().square())
    return Factor(damped, ascending.flip(0), (lower / lower.diagonal()).flip(0, 1).T.contiguous(), pivots)


class RowFactor(NamedTuple):
    order: Tensor  # Rows, most important first.
    feedback: Tensor  # [N, N] in that order: row i weighs the errors of the rows in earlier bands.


def factorise_rows(outputs: Tensor, tokens: int) -> RowFactor | None:
    """From G. The fewer tokens it has for each row, the less its correlations are trusted."""
    damped = outputs / outputs.diagonal().mean()
    damped.diagonal().mul_(1.1 + 2 * len(outputs) / tokens).add_(0.01)
    order = damped.diagonal().argsort(descending=True, stable=True)
    damped, feedback = damped[order][:, order], torch.zeros_like(damped)
    # With G = U U^T, the corner of U from any row on is the factor of the same corner of G.
    lower, failed = torch.linalg.cholesky_ex(damped.flip(0, 1))
    if failed or not lower.diagonal().isfinite().all():
        return None
    upper = lower.flip(0, 1)
    for band in _bands(len(order))[1:]:
        # This band's part of the best change to all later rows, given the errors so far.
        own = upper[band, band].T
        feedback[band, : band.start] = torch.linalg.solve_triangular(own, upper[: band.start, band].T, upper=False)
    return RowFactor(order, feedback)


def _bands(rows: int) -> list[slice]:
    step = -(-rows // ROW_BANDS)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def two_sided_gptq(
    weights: Sequence[Tensor], grids: Sequence[Grid], factors: Sequence[Factor], rows: Sequence[RowFactor]
) -> list[Quantized]:
    """`gptq` on one band of rows after the other, each aiming to make up for the errors of those before."""
    ordered = [weight[factor.order] for weight, factor in zip(weights, rows, strict=True)]
    errors, bands = [torch.empty_like(weight) for weight in ordered], []
    for band in _bands(len(ordered[0])):
        earlier = slice(0, band.start)
        aims = [w[band] + f.feedback[band, earlier] @ e[earlier] for w, f, e in zip(ordered, rows, errors, strict=True)]
        bands.append(gptq(aims, grids, factors))
        for weight, error, quantized in zip(ordered, errors, bands[-1], strict=True):
            error[band] = weight[band] - quantized.values()
    return [joined(own, factor.order.argsort()) for factor, *own in zip(rows, *bands, strict=True)]


def gptq(weights: Sequence[Tensor], grids: Sequence[Grid], factors: Sequence[Factor]) -> list[Quantized]:
    """Round layers of one shape and scheme together: the loop over columns is the slow part."""
    if grids[0].scales_by_group:
        return _group_by_group(weights, grids[0], factors)
    scales = [search_scales(w, g, f.pivots) for w, g, f in zip(weights, grids, factors, strict=True)]
    group = grids[0].scheme.group(weights[0].shape[1])

    def by_column(per_group: Sequence[Tensor]) -> Tensor:
        return torch.stack([t[..., 0].T[f.order // group] for t, f in zip(per_group, factors, strict=True)])

    ordered = torch.stack([w.T[f.order] for w, f in zip(weights, factors, strict=True)])
    if offsets := [s.offset for s in scales if s.offset is not None]:
        ordered -= by_column(offsets)
    feedback = torch.stack([factor.feedback for factor in factors])
    solved = _solve(ordered, by_column([s.scale for s in scales]), feedback, grids[0])

    results = []
    for weight, grid, factor, found, shuffled in zip(weights, grids, factors, scales, solved, strict=True):
        levels = shuffled[factor.order.argsort()].T.contiguous()
        refitted = refit_scales(weight, levels, found, grid, factor.hessian)
        results.append(Quantized(grid, grid.codes(levels), refitted))
    return results


def _group_by_group(weights: Sequence[Tensor], grid: Grid, factors: Sequence[Factor]) -> list[Quantized]:
    """A searched scale suits the very values that it was searched on, and feedback moves them. So it comes last.

    The factors must keep each group's columns together.
    """
    size, feedback = grid.scheme.group_size, torch.stack([factor.feedback for factor in factors])
    errors = torch.stack([weight[:, factor.order] for weight, factor in zip(weights, factors, strict=True)])
    pivots, levels, found = torch.stack([f.pivots[f.order] for f in factors]), torch.empty_like(errors), []
    for start in range(0, errors.shape[2], size):
        span = slice(start, start + size)
        within, pull = feedback[:, span, span], errors[..., :start] @ feedback[:, span, :start].mT
        # The values at which this group would best make up for all errors so far.
        aims = errors[..., span] + torch.linalg.solve_triangular(within.mT, pull, upper=True, left=False)
        found.append(scales := grid.searched(aims, pivots[:, None, span] @ within.square()))
        aims = (aims if scales.offset is None else aims - scales.offset).mT.contiguous()
        levels[..., span] = _solve(aims, scales.scale.mT.expand_as(aims), within, grid).mT
        errors[..., span] -= scales.apply(levels[..., span])
    results = []
    for number, (weight, factor) in enumerate(zip(weights, factors, strict=True)):
        groups = [found[turn] for turn in factor.order[::size].argsort().tolist()]
        scale, *offset = (torch.stack([own[part][number] for own in groups], 1) for part in range(2 - grid.scheme.sym))
        own_levels = levels[number][:, factor.order.argsort()]
        refitted = refit_scales(weight, own_levels, Scales(scale, *offset), grid, factor.hessian)
        results.append(Quantized(grid, grid.codes(own_levels), refitted))
    return results


def _solve(weights: Tensor, scales: Tensor, feedback: Tensor, grid: Grid) -> Tensor:
    """Levels for [layers, K, N]. `weights` is overwritten with the errors."""
    levels = torch.empty_like(weights)
    errors = weights
    if compiled := grid.integers if weights.is_cpu else None:
        from workbench.schemes.cpu_kernels import solve_panel

        scales, feedback = scales.contiguous(), feedback.contiguous()
        ends = np.float32(compiled[0]), np.float32(compiled[1])
    for start in range(0, weights.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        aims = torch.baddbmm(weights[:, panel], feedback[:, panel, :start], errors[:, :start])
        if compiled:
            solve_panel(aims.numpy(), scales.numpy(), feedback.numpy(), errors.numpy(), levels.numpy(), start, ends)
            continue
        within, panel_errors = feedback[:, panel, panel], errors[:, panel]
        columns = (t.split(1, 1) for t in (aims, scales[:, panel], levels[:, panel], panel_errors))
        for j, (aim, scale, level, error) in enumerate(zip(*columns, strict=True)):
            aim = torch.baddbmm(aim, within[:, j : j + 1, :j], panel_errors[:, :j])
            level.copy_(grid.round(aim.div_(scale)))
            error.addcmul_(level, scale, value=-1)
    return levels


def refit_scales(weight: Tensor, levels: Tensor, scales: Scales, grid: Grid, hessian: Tensor) -> Scales:
    """One sweep of coordinate descent on the scales, with codes fixed. No step raises the loss under H."""
    if isinstance(grid, BlockGrid):
        return refit_blocks(weight, levels, scales, grid, hessian)
    groups = levels.unflatten(1, (scales.scale.shape[1], -1))
    if isinstance(grid, ZeroPointGrid) and scales.offset is not None:  # Its offset moves with its scale.
        zeros = grid.zero_points(scales)
        scale = refit_scales(weight, (groups - zeros).flatten(1), Scales(scales.scale), grid, hessian).scale
        return Scales(scale, -zeros * scale)
    error = weight - scales.apply(groups).flatten(1)
    scale, size = scales.scale.clone(), groups.shape[2]
    for index, level in enumerate(groups.unbind(1)):
        span = slice(index * size, (index + 1) * size)
        slope = ((error @ hessian[span].T) * level).sum(1, keepdim=True)
        curvature = ((level @ hessian[span, span]) * level).sum(1, keepdim=True)
        better = grid.storable(scale[:, index] + slope / curvature.clamp(min=1e-20))
        error[:, span] -= (better - scale[:, index]) * level
        scale[:, index] = better
    return Scales(scale, scales.offset)
