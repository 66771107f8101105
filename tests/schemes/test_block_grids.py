"""llama.cpp's block types, against the `gguf` package's decoder."""

import gguf
import numpy as np
import pytest
import torch

from tests.support.layers import factor_of, fed_back, loss, problem, refitted, usual_shrinkage
from workbench.schemes.block_bytes import block_grid, pack_blocks, unpack_blocks
from workbench.schemes.block_grids import BlockGrid
from workbench.schemes.factors import factorise, factorise_rows
from workbench.schemes.gptq import gptq
from workbench.schemes.nearest import rtn, rtn_error, weighted
from workbench.schemes.scheme import NON_LINEAR_LEVELS, TYPES

WEIGHT, HESSIAN = problem(rows=24, columns=512)
FACTOR = factor_of(HESSIAN, usual_shrinkage(HESSIAN[None]), group=32, in_runs=True)
each_type = pytest.mark.parametrize("name", TYPES)


def all_roundings(weight, name):
    grid = block_grid(TYPES[name].scheme)
    return rtn(weight, grid), weighted(weight, grid, HESSIAN.diagonal()), fed_back(weight, grid, FACTOR)


def require_decoded_as_meant(quantized):
    name = quantized.grid.scheme.data_type
    decoded = gguf.dequantize(pack_blocks(quantized).numpy(), gguf.GGMLQuantizationType[name.upper()])
    meant = quantized.values()
    torch.testing.assert_close(torch.tensor(decoded), meant, rtol=0, atol=2e-7 * float(meant.abs().max()))
    assert torch.equal(unpack_blocks(pack_blocks(quantized), quantized.grid.scheme), torch.tensor(decoded))


@each_type
def test_each_rounding_is_stored_exactly_and_beats_the_simpler_one(name):
    assert (TYPES[name].weights, TYPES[name].bytes) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
    plain, searched, solved = results = all_roundings(WEIGHT, name)
    for quantized in results:
        require_decoded_as_meant(quantized)
    torch.testing.assert_close(rtn_error(WEIGHT, plain.grid), plain.values() - WEIGHT)
    diagonal = HESSIAN.diag().diag()
    assert loss(WEIGHT, searched, diagonal) <= (1 if name == "q8_0" else 0.92) * loss(WEIGHT, plain, diagonal)
    assert loss(WEIGHT, solved, HESSIAN) < 0.4 * loss(WEIGHT, searched, HESSIAN)


@each_type
def test_a_refit_lowers_the_loss_in_numbers_that_the_file_holds(name):
    plain = rtn(WEIGHT, block_grid(TYPES[name].scheme))
    require_decoded_as_meant(better := refitted(WEIGHT, plain, HESSIAN))
    assert loss(WEIGHT, better, HESSIAN) < 0.9 * loss(WEIGHT, plain, HESSIAN)
    if TYPES[name].scale_bits:
        assert not torch.equal(better.scales.block_scale, plain.scales.block_scale)


@each_type
def test_awkward_rows_come_out_finite_and_close(name):
    weight = WEIGHT[:8].clone()
    weight[0], weight[1], weight[2], weight[3] = 0.0, 0.37, -1e-9, weight[3].abs() + 5
    weight[4, 32:] = 0
    weight[5] *= 1e-4
    weight[6] *= 300
    weight[7, 7] = -40
    for quantized in all_roundings(weight, name):
        require_decoded_as_meant(quantized)
        error, size = (quantized.values() - weight).norm(dim=1), weight.norm(dim=1)
        assert (error <= 4 * 2.0**-quantized.grid.scheme.bits * size + 1e-4).all()


@pytest.mark.parametrize("name", ["q4_0", "q5_1", "iq4_nl"])
def test_scales_searched_group_by_group_beat_those_searched_beforehand(name, monkeypatch):
    (weight, hessian), (other, other_hessian) = problem(rows=400, columns=256), problem(1, rows=400, columns=256)
    grid, factor = block_grid(TYPES[name].scheme), factor_of(hessian, 0.01, 32)
    alone, both = fed_back(weight, grid, factor), factorise(torch.stack([hessian, other_hessian]), 0.01, 32)
    together, _ = gptq(torch.stack([weight, other]), [grid] * 2, both)
    assert (alone.codes == together.codes).float().mean() > 0.95
    monkeypatch.setattr(BlockGrid, "scales_by_group", False)
    assert loss(weight, alone, hessian) < 0.99 * loss(weight, fed_back(weight, grid, factor), hessian)


def test_bands_of_rows_keep_their_super_block_scales():
    outputs = problem(1, columns=24)[1]
    require_decoded_as_meant(
        fed_back(WEIGHT, block_grid(TYPES["q4_k"].scheme), FACTOR, factorise_rows(outputs[None], 0.2))
    )


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_rtn_is_as_good_as_llama_cpps_reference(name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    theirs = np.square(gguf.dequantize(gguf.quantize(WEIGHT.numpy(), kind), kind) - WEIGHT.numpy()).sum()
    assert float(rtn_error(WEIGHT, block_grid(TYPES[name].scheme)).square().sum()) == pytest.approx(theirs, rel=0.01)


def test_non_linear_levels_are_the_nearest_and_q8_0_avoids_minus_128():
    values, levels = torch.linspace(-200, 200, 4001) + 0.01, torch.tensor(NON_LINEAR_LEVELS).float()
    nearest = levels[(values[:, None] - levels).abs().argmin(1)]
    assert torch.equal(block_grid(TYPES["iq4_nl"].scheme).round(values.clone()), nearest)
    assert block_grid(TYPES["q8_0"].scheme).round(values).min() == -127


@each_type
def test_scales_that_overflow_are_not_finite(name):
    grid = block_grid(TYPES[name].scheme)
    for quantized in (rtn(WEIGHT * 1e12, grid), weighted(WEIGHT * 1e12, grid, HESSIAN.diagonal())):
        assert not quantized.scales.scale.isfinite().all()
