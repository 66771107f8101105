"""Random layers and their matrices, for the tests of grids, roundings and kernels."""

from unittest import mock

import torch

from workbench.schemes import kernels
from workbench.schemes.block_bytes import block_grid
from workbench.schemes.factors import estimate_shrinkage, factorise
from workbench.schemes.floats import Fp8Grid, Nvfp4Grid
from workbench.schemes.gptq import _group, gptq, refit_scales
from workbench.schemes.grids import TORCH, AffineGrid, SymmetricGrid, ZeroPointGrid
from workbench.schemes.scheme import FP8, NVFP4, TYPES, Scheme


def problem(seed=0, rows=48, columns=160):
    """A weight, and the matrix of correlated inputs of uneven size."""
    generator = torch.Generator().manual_seed(seed)
    weight, mixing, inputs = (torch.randn(n, columns, generator=generator) for n in (rows, 12, 900))
    inputs = (inputs + inputs[:, :12] @ mixing) * torch.linspace(0.2, 3, columns)
    return weight, inputs.T @ inputs


def factor_of(hessian, *arguments, **options):
    return factorise(hessian[None].clone(), *arguments, **options)


def fed_back(weight, grid, factor, rows=None):
    return gptq(weight[None], [grid], factor, rows)[0]


def refitted(weight, plain, hessian):
    levels, scales = plain.grid.levels(plain.codes)[None], plain.scales.each(lambda part: part[None])
    found = refit_scales(weight[None], levels, scales, [plain.grid], hessian[None])
    return plain._replace(scales=found.each(lambda part: part[0]))


def loss(weight, quantized, hessian):
    error = quantized.values() - weight
    return float(((error @ hessian) * error).sum())


GRIDS = [
    SymmetricGrid(Scheme(3, 32)),
    AffineGrid(Scheme(5, 32, sym=False)),
    ZeroPointGrid(Scheme(4, 32, sym=False)),
    Nvfp4Grid(NVFP4, 2e-3),
    Fp8Grid(FP8, None),
    *(block_grid(TYPES[name].scheme) for name in ("iq4_nl", "q4_k", "q4_0")),
]


CODEBOOKS = [block_grid(block.scheme) for block in TYPES.values() if block.scheme.has_codebook]


def unlike_rows(compiled, grid, rows=24, columns=256, device="cpu"):
    """The share of rows that gptq rounds otherwise than with the reference.

    Sums in another order move a tie, and feedback then moves the rest of that row.
    """
    weights, hessians = map(torch.stack, zip(*(problem(seed, rows, columns) for seed in (0, 1)), strict=True))
    factor, found = (
        factorise(hessians.to(device), usual_shrinkage(hessians).to(device), *_group(grid)),
        [],
    )
    for own in (compiled, TORCH):
        with mock.patch.object(kernels, "_checked", lambda _, own=own: own):
            found.append(torch.stack([grid.levels(x.codes) for x in gptq(weights.to(device), [grid] * 2, factor)]))
    return float((found[0] != found[1]).any(2).float().mean())


def usual_shrinkage(hessians):
    """Return what a rounding would add to the diagonals of `problem`, if held-out text had the same matrices."""
    return estimate_shrinkage(hessians, list(torch.linalg.cholesky(hessians).mT), [900] * len(hessians)).added


def most_unlike_rows(grid):
    """The search of q4_k's scales has many ties, which move up to a quarter of the rows."""
    return 0.5 if grid.scheme.data_type == "q4_k" else 0.2
