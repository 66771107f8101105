"""Packing, grids and roundings, on plain tensors."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.layers import factor_of, fed_back, loss, problem, refitted
from workbench.schemes.factors import estimate_shrinkage, factorise
from workbench.schemes.floats import Fp8Grid, Nvfp4Grid, e4m3_codes, e4m3_levels, nearest_e4m3
from workbench.schemes.gptq import gptq
from workbench.schemes.grids import AffineGrid, SymmetricGrid, pack, unpack
from workbench.schemes.nearest import rtn, rtn_error, weighted
from workbench.schemes.scheme import FP8, FP8_STATIC, NVFP4, Scheme

GRID = SymmetricGrid(Scheme(4, 32))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 8), st.integers(1, 5), st.integers(0, 2**31))
def test_packing_is_a_little_endian_bit_stream_and_unpacking_undoes_it(bits, words, seed):
    codes = np.random.default_rng(seed).integers(0, 2**bits, (3, 32 * words), dtype=np.uint8)
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little").reshape(3, -1)
    packed = pack(torch.tensor(codes), bits)
    assert np.array_equal(packed, np.packbits(stream, axis=-1, bitorder="little"))
    assert np.array_equal(unpack(packed.view(torch.int32), bits), codes)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_rtn_puts_the_largest_weight_on_the_lowest_code_and_stays_within_a_step(bits):
    weight, grid = problem()[0], SymmetricGrid(Scheme(bits, 32))
    result = rtn(weight, grid)
    largest = weight.view(48, -1, 32).abs().argmax(-1, keepdim=True)
    assert not result.codes.view(48, -1, 32).gather(-1, largest).any()
    assert ((result.values() - weight).view(48, -1, 32).abs() <= 1.1 * result.scales.scale.abs()).all()
    torch.testing.assert_close(rtn_error(weight, grid), result.values() - weight)


@pytest.mark.parametrize("value", [0.0, 0.37, -1e-9])
def test_constant_groups_come_out_finite_and_close(value):
    weight, hessian = torch.full((48, 160), value), problem()[1]
    results = [rtn(weight, GRID), weighted(weight, GRID, torch.zeros(160))]
    for result in (*results, fed_back(weight, GRID, factor_of(hessian))):
        torch.testing.assert_close(result.values(), weight, atol=1e-3, rtol=0)


def test_each_rounding_beats_the_simpler_one_by_its_own_measure():
    weight, hessian = problem()
    plain, searched = rtn(weight, GRID), weighted(weight, GRID, hessian.diagonal())
    assert loss(weight, searched, hessian.diag().diag()) < 0.9 * loss(weight, plain, hessian.diag().diag())
    assert loss(weight, fed_back(weight, GRID, factor_of(hessian)), hessian) < 0.4 * loss(weight, searched, hessian)


def test_outlying_inputs_do_not_drown_the_others_in_damping():
    weight, hessian = problem()
    sizes = torch.ones(160).index_fill_(0, torch.tensor([3, 70]), 30)
    hessian = hessian * sizes * sizes[:, None]
    added = estimate_shrinkage(hessian[None], [torch.linalg.cholesky(hessian).T], [1024]).added
    ours, by_mean = (fed_back(weight, GRID, factor_of(hessian, own)) for own in (added, 0.1 * hessian.diag().mean()))
    assert loss(weight, ours, hessian) < 0.8 * loss(weight, by_mean, hessian)


def test_outlying_inputs_that_always_rise_together_are_still_factorised():
    hessian = torch.eye(4096)
    hessian[:8, :8] = 1e9
    assert factor_of(hessian).usable


def test_gptq_agrees_with_the_papers_algorithm():
    weight, hessian = problem()
    result = fed_back(weight, GRID, factor := factor_of(hessian))
    order, scales = factor.order[0], result.scales.scale[..., 0].repeat_interleave(32, 1).double()
    upper = torch.linalg.cholesky(torch.linalg.inv(factor.hessian[0].double()[order][:, order]), upper=True)
    remaining, expected = weight.double()[:, order], torch.empty_like(scales)
    for j, column in enumerate(order):
        expected[:, column] = (remaining[:, j] / scales[:, column]).round().clamp(-8, 7) * scales[:, column]
        remaining[:, j:] -= ((remaining[:, j] - expected[:, column]) / upper[j, j])[:, None] * upper[j, j:]
    assert ((result.values() - expected).abs() < 1e-5).float().mean() > 0.99


def test_layers_solved_together_equal_layers_solved_alone():
    weights, hessians = zip(problem(0), problem(1), strict=True)
    both = gptq(torch.stack(weights), [GRID] * 2, factorise(torch.stack(hessians)))
    for weight, hessian, together in zip(weights, hessians, both, strict=True):
        assert (fed_back(weight, GRID, factor_of(hessian)).codes == together.codes).float().mean() > 0.99


def test_refitted_scales_lower_the_loss_and_fit_in_float16():
    weight, hessian = problem()
    plain = rtn(weight, GRID)
    scales = refitted(weight, plain, hessian).scales
    assert loss(weight, plain._replace(scales=scales), hessian) < loss(weight, plain, hessian)
    assert torch.equal(scales.scale, scales.scale.half().float())


@pytest.mark.parametrize("hessian", [torch.zeros(8, 8), torch.full((8, 8), torch.nan), 2 * torch.eye(8) - 1])
def test_singular_matrices_are_recognised(hessian):
    assert factorise(torch.stack([hessian, torch.eye(8)])).usable.tolist() == [False, True]


def test_e2m1_rounds_ties_to_even_codes_and_keeps_the_sign_of_what_rounds_to_zero():
    grid = Nvfp4Grid(NVFP4, 1.0)
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 9.0, -0.1, -0.0, -5.1])
    assert grid.codes(grid.round(values)).tolist() == [0, 2, 2, 4, 4, 6, 6, 7, 8, 0, 15]
    assert grid.codes(grid.levels(torch.arange(16))).tolist() == list(range(16))


def test_e4m3_arithmetic_equals_torchs_cast():
    values = (problem()[0].flatten() * torch.logspace(-4, 2, 48 * 160)).clamp(-448, 448)
    cast = values.to(torch.float8_e4m3fn)
    assert torch.equal(e4m3_codes(nearest_e4m3(values.clone())), cast.view(torch.uint8))
    assert torch.equal(e4m3_levels(cast.view(torch.uint8)), cast.float())


@pytest.mark.parametrize(
    "grid",
    [AffineGrid(Scheme(3, 32, sym=False)), Nvfp4Grid(NVFP4, 2e-3), Fp8Grid(FP8, None), Fp8Grid(FP8_STATIC, 1e-2)],
)
def test_all_roundings_serve_the_other_grids(grid):
    weight, hessian = problem()
    plain, searched = rtn(weight, grid), weighted(weight, grid, hessian.diagonal())
    solved = fed_back(weight, grid, factor_of(hessian))
    assert loss(weight, searched, hessian.diag().diag()) <= loss(weight, plain, hessian.diag().diag())
    assert loss(weight, solved, hessian) < 0.5 * loss(weight, plain, hessian)
    assert torch.equal(grid.storable(solved.scales.scale.clone()), solved.scales.scale)
