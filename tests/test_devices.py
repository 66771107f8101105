"""What can be known of CUDA without one: tensors are made where their inputs are, and the host never waits."""

import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.checkpoint.decoding import decode
from workbench.schemes.gptq import Factor, gptq
from workbench.schemes.grids import SymmetricGrid
from workbench.schemes.nearest import rtn, rtn_error, weighted
from workbench.schemes.packing import pack, unpack
from workbench.schemes.scheme import Scheme
from workbench.sensitivity.probe import fisher_direction
from workbench.sensitivity.recorder import capped


@pytest.mark.parametrize(("family", "limit"), [("granitemoe", None), ("llama", "1kB")])
@pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
def test_no_tensor_is_made_on_the_default_device(models, tmp_path, monkeypatch, family, limit):
    """With meta as the default, the CPU stands where a GPU would: a tensor made without a device fails."""
    from workbench.model import skeleton

    model, build = models(family), skeleton._empty_model

    def on_the_host(*arguments):
        with torch.device("cpu"):
            return build(*arguments)

    monkeypatch.setattr(skeleton, "_empty_model", on_the_host)
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    options = {"text": limit and tiny.TEXT, "samples": 4, "seq_len": 16, "trials": 2, "max_memory": limit}
    with torch.device("meta"):
        assert 0 < wb.run(model, "5.5bpw", out=tmp_path / "out", device="cpu", **options).kl < 1


def test_inner_loops_never_read_a_value_back():
    """Meta tensors have a device and no values, so mixing devices or waiting for a result raises."""
    grid, device = SymmetricGrid(Scheme(3, 32)), "meta"
    with torch.no_grad():
        weight, column = torch.empty(32, 64, device=device), torch.empty(64, device=device)
        square = torch.empty(64, 64, device=device)
        (fitted,) = gptq([weight], [grid], [Factor(square, column.long(), square, column)])
        results = [fitted.values(), weighted(weight, grid, column).values(), rtn_error(weight, grid)]
        results += [unpack(pack(rtn(weight, grid).codes, 3), 3), capped(weight[None])[0]]
        results += [
            decode(weight.byte(), "F8_E4M3", weight[:, :2], 48),
            decode(weight.byte()[:, :32], "U8", weight[:, :2], 32),
        ]
        results += [fisher_direction(weight[None], [0], seed=0)[0]]
    assert {(result.device.type, tuple(result.shape)) for result in results} == {(device, (32, 64))}
