"""What can be known of CUDA without one: tensors are made where their inputs are, and inner loops never wait."""

import pytest
import torch

import workbench as wb
from tests.support import tiny
from tests.support.strict_device import on_the_host
from workbench.checkpoint.decoding import decode
from workbench.model import skeleton
from workbench.schemes.factors import factorise, factorise_rows
from workbench.schemes.floats import Fp8Grid, Nvfp4Grid
from workbench.schemes.gptq import gptq
from workbench.schemes.grids import AffineGrid, SymmetricGrid, pack, unpack
from workbench.schemes.nearest import rtn, rtn_error, weighted
from workbench.schemes.scheme import FP8, NVFP4, Scheme
from workbench.sensitivity.probe import Signs, capped, fisher_direction


@pytest.mark.parametrize(("family", "limit"), [("granitemoe", None), ("llama", "1kB")])
@pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
def test_the_default_device_has_no_effect(models, tmp_path, monkeypatch, family, limit):
    """With meta as the default, the CPU stands where a GPU would: a tensor made without a device fails."""
    model = models(family)
    monkeypatch.setattr(skeleton, "empty_model", on_the_host(skeleton.empty_model))
    options = {"text": limit and tiny.TEXT, "samples": 4, "seq_len": 16, "trials": 2, "max_memory": limit}
    kl = {}
    for default in ("cpu", "meta"):
        monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / f"cache-{default}"))
        with torch.device(default):
            kl[default] = wb.run(model, "5.5bpw", out=tmp_path / default, device="cpu", **options).kl
    assert kl["meta"] == pytest.approx(kl["cpu"], rel=1e-4)


GRIDS = [SymmetricGrid(Scheme(3, 32)), AffineGrid(Scheme(5, 32, sym=False)), Nvfp4Grid(NVFP4, 0.1), Fp8Grid(FP8, None)]


@pytest.mark.parametrize("grid", GRIDS, ids=lambda grid: type(grid).__name__)
def test_roundings_never_read_a_value_back(grid):
    """Meta tensors have a device and no values, so mixing devices or waiting for a result raises."""
    weight, column, square = (torch.empty(shape, device="meta") for shape in ((32, 64), (64,), (64, 64)))
    problem = weight[None], [grid], factorise(square[None])
    rounded = [*gptq(*problem), *gptq(*problem, factorise_rows(square[None, :32, :32], 0.7))]
    results = [found.values() for found in (*rounded, weighted(weight, grid, column))] + [rtn_error(weight, grid)]
    results.append(unpack(pack(rtn(weight, grid).codes, grid.scheme.bits), grid.scheme.bits))
    assert {(result.device.type, result.shape) for result in results} == {("meta", (32, 64))}


def test_decoding_and_the_probes_steps_never_read_a_value_back():
    weight = torch.empty(32, 64, device="meta")
    results = [capped(weight[None])[0], fisher_direction(weight, Signs(0), range(32))]
    results.append(decode(weight.byte(), "F8_E4M3", weight[:, :2], 48))
    results.append(decode(weight.byte()[:, :32], "U8", weight[:, :2], 32))
    assert {(result.device.type, result.shape) for result in results} == {("meta", (32, 64))}
