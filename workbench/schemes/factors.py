"""The factors of H and G that gptq rounds with, for a batch of layers. Nothing here waits for the device.

The LDL form (Chee et al. 2023) needs one Cholesky factorisation and no inverse.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from workbench.checkpoint.layout import Layer

ROW_BANDS = 16
_TRIED, _BETWEEN = (-1, 1, 3), 4  # Powers of two around the first guess of a shrinkage, and steps between them.
# Too little shrinkage costs far more than too much, and text of another kind needs more than the held-out text does.
_TOLERANCE = 1.015
_PROBES = 32
_REGRESSION = 3  # Times the first guess of a shrinkage. With less than that guess, most of the gain is lost.
_RIDGE = 1e-3  # Of each diagonal entry. Outlying inputs rise together, and float32 could not set them apart otherwise.
_FLOOR = 1e-4  # Of the diagonal's mean, for inputs that are always zero.


class Shrinkage(NamedTuple):
    added: Tensor  # [layers, K] to add to the diagonal, which weakens the correlations.
    loss: Tensor  # [layers]: the held-out loss with error feedback over that without.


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


def factorise(hessians: Tensor, added: Tensor | float = 0.0, group: int | None = None, in_runs: bool = False) -> Factor:
    """Factorise `hessians` [layers, K, K], which are damped in place: one of a 70B model takes 3 GB.

    With a `group`, that many neighbouring columns stay together in the order, and `in_runs` they also keep their own.
    """
    diagonal, width = _diagonal(_damp(hessians, added)), hessians.shape[1]
    by_group = diagonal.unflatten(1, (-1, group or width))
    starts = torch.arange(0, width, by_group.shape[2], device=hessians.device)
    backwards = torch.arange(by_group.shape[2] - 1, -1, -1, device=hessians.device).expand_as(by_group)
    within = (backwards if in_runs else by_group.argsort(dim=2, stable=True)) + starts[:, None]
    ascending = rows_in(within, by_group.mean(2).argsort(dim=1, stable=True)).flatten(1)
    upper, usable = _cholesky(hessians, ascending)
    roots = _diagonal(upper).clone()
    pivots = torch.empty_like(roots).scatter_(1, ascending, roots.square())
    return Factor(hessians, ascending.flip(1), upper.div_(roots[..., None]).flip(1, 2).contiguous(), pivots, usable)


def factorise_rows(outputs: Tensor, added: Tensor | float = 0.0) -> RowFactor:
    """Factorise G, which is overwritten."""
    diagonal = _diagonal(_damp(outputs, added))
    order = diagonal.argsort(dim=1, descending=True, stable=True)
    # With G = L^T L, the corner of L from any row on is the factor of the same corner of G.
    lower, usable = _cholesky(outputs, order.flip(1))
    lower, feedback = lower.flip(1, 2), outputs.zero_()
    for band in bands(order.shape[1])[1:]:
        # This band's part of the best change to all later rows, given the errors so far.
        earlier = lower[:, band, : band.start]
        feedback[:, band, : band.start] = torch.linalg.solve_triangular(lower[:, band, band], earlier, upper=False)
    return RowFactor(order, feedback, usable)


def estimate_shrinkage(matrices: Tensor, held_out: Sequence[Tensor], tokens: Sequence[int]) -> Shrinkage:
    """Find how far to distrust the correlations of each H or G, by a sketch of its twin from held-out text.

    Feedback turns independent rounding errors into correlated ones, whose loss on the held-out text needs no weights.
    Of the shrinkages whose loss is near the least, the largest is taken.
    """
    (layers, width), device = matrices.shape[:2], matrices.device
    unit, order = _guessed_shrinkage(matrices, tokens), _diagonal(matrices).argsort(dim=1, stable=True)
    ordered, places, signs = _ordered(matrices, order), order.argsort(dim=1), _signs(width, device)
    diagonal, losses = _diagonal(ordered).clone(), []
    for power in _TRIED:
        _diagonal(ordered).copy_(_damped(diagonal, unit.gather(1, order) * 2**power))
        upper = torch.linalg.cholesky_ex(ordered.mT).L.mT
        errors = rows_in(torch.linalg.solve_triangular(upper, _diagonal(upper)[..., None] * signs, upper=True), places)
        del upper
        losses.append(torch.stack([_loss(own, judge) for own, judge in zip(errors, held_out, strict=True)]))
    steps = _BETWEEN * (len(_TRIED) - 1)
    curve = torch.stack(losses, 1).view(layers, 1, -1)
    curve = torch.nn.functional.interpolate(curve, steps + 1, mode="linear", align_corners=True)[:, 0]
    is_worse = curve > _TOLERANCE * curve.amin(1, True)  # Never with a NaN, which thus gets the most shrinkage.
    step = torch.arange(steps + 1, device=device).masked_fill(is_worse, 0).amax(1, True)
    added = unit * 2 ** (_TRIED[0] + step * ((_TRIED[-1] - _TRIED[0]) / steps))
    return Shrinkage(added, curve.gather(1, step)[:, 0] / torch.stack([_loss(signs, judge) for judge in held_out]))


def regress(products: Tensor, hessian: Tensor, tokens: int) -> Tensor:
    """Return the weights [N, K] that best predict some outputs, from their `products` with the inputs of `hessian`.

    The ridge grows as the text gets shorter. If the matrix is singular even so, the weights are zero.
    """
    damped = hessian[None].clone()
    _diagonal(damped).copy_(_damped(_diagonal(damped), _REGRESSION * _guessed_shrinkage(damped, [tokens])))
    lower, failed = torch.linalg.cholesky_ex(damped[0].T)
    return torch.cholesky_solve(products.T, lower).T.nan_to_num_(0, 0, 0).mul_(failed == 0)


def _guessed_shrinkage(matrices: Tensor, tokens: Sequence[int]) -> Tensor:
    shares = torch.stack([matrices.new_full((1,), 0.1 + 2 * matrices.shape[1] / count) for count in tokens])
    return shares * _unexplained_variance(matrices)


def _loss(errors: Tensor, sketch: Tensor) -> Tensor:
    return (sketch @ errors).square_().sum()


def _unexplained_variance(matrices: Tensor) -> Tensor:
    """Return the diagonals [layers, K] without the strongest few directions, each raised by its median.

    Those directions are real even in little text, and most of the gain from feedback lies in them. The noise is in
    what they leave over, so shrinking by the whole diagonal would do too much to the inputs that they dominate.
    """
    diagonal, width = _diagonal(matrices), matrices.shape[1]
    inverse = _damped(diagonal, 0.0).rsqrt()[..., None]
    probes = _signs(width, matrices.device)[:, : max(1, width // 16)]
    # Nystrom's approximation of the correlations, after one step of subspace iteration.
    basis = torch.linalg.qr(inverse * (matrices @ (inverse * probes))).Q
    image = inverse * (matrices @ (inverse * basis))
    core = basis.mT @ image
    _diagonal(core).add_(_RIDGE)
    explained = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(core).L, image.mT, upper=False).square().sum(1)
    rest = diagonal * (1 - explained).clamp_(min=0.01)
    return rest + rest.sort(1).values[:, (width - 1) // 2, None]


def _signs(width: int, device: torch.device) -> Tensor:
    """Return [width, probes] that pass for random, and are the same on every device."""
    numbers = torch.arange(width * _PROBES, device=device)
    return ((numbers * numbers * 40_503 + numbers) % 4_000_037 % 2 * 2 - 1).view(width, _PROBES).float()


def _damped(diagonal: Tensor, added: Tensor | float) -> Tensor:
    return diagonal * (1 + _RIDGE) + _FLOOR * diagonal.mean(1, True) + added


def _damp(matrices: Tensor, added: Tensor | float) -> Tensor:
    """Damp the matrices in place, and scale them so that the mean of each diagonal is 1."""
    diagonal = _diagonal(matrices)
    diagonal.copy_(_damped(diagonal, added))
    return matrices.div_(diagonal.mean(1)[:, None, None])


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


class Sketches(NamedTuple):
    """Matrices Z whose Z^T Z estimate H and G on text that no rounding is fitted to. They must not be changed."""

    inputs: Mapping[Layer, Tensor]
    outputs: Mapping[Layer, Tensor]


class Curvature(Protocol):
    """The matrices of the loss trace(G E H E^T) for a weight error E, of the layers that have one.

    Each is handed over once, and may be overwritten. Layers with the same inputs may be given the same tensor.
    """

    output_tokens: int  # That G was summed over.
    held_out: Sketches

    def tokens_of(self, layer: Layer) -> int:
        """Return how many tokens its H was summed over."""

    def input_hessians(self, layers: Iterable[Layer]) -> dict[Layer, Tensor]: ...

    def output_hessians(self, layers: Iterable[Layer]) -> dict[Layer, Tensor]: ...
