"""The compiled kernels against the torch reference."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import workbench as wb
from tests.support.layers import GRIDS, most_unlike_rows, unlike_rows
from workbench.schemes import kernels
from workbench.schemes.cpu_kernels import NumbaKernels
from workbench.schemes.grids import TORCH, Kernels
from workbench.schemes.kernels import require_reference_results

CPU = torch.device("cpu")
each_grid = pytest.mark.parametrize("grid", GRIDS, ids=lambda grid: grid.scheme.label)
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux")


@each_grid
def test_the_cpus_kernels_equal_the_reference(grid):
    require_reference_results(NumbaKernels(), CPU, [grid], (3, 300, 64))
    assert unlike_rows(NumbaKernels(), grid) < most_unlike_rows(grid)


def test_the_cpus_kernels_are_the_ones_in_use():
    assert isinstance(kernels.kernels_for(CPU), NumbaKernels)


@pytest.mark.parametrize(
    ("method", "fault", "cause"),
    [
        ("solve_panel", mock.Mock(), "column loop differs"),
        ("try_scales", lambda *given: 1.01 * Kernels.try_scales(*given), "scale search differs"),
        ("solve_panel", mock.Mock(side_effect=RuntimeError("Failed to find C compiler")), "find C compiler"),
    ],
)
def test_a_kernel_that_fails_gives_way_with_a_note(monkeypatch, method, fault, cause):
    monkeypatch.setattr(NumbaKernels, method, fault)
    with pytest.warns(wb.WorkbenchWarning, match=f"{cause}.*torch's operations"):
        assert kernels._checked.__wrapped__(CPU) is TORCH


def check_triton(tmp_path, *arguments, **env):
    env = os.environ | env | {"TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.triton_checks", *arguments], env=env, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()[-3000:]


@needs_triton
def test_tritons_kernels_equal_the_reference_in_its_interpreter(tmp_path):
    check_triton(tmp_path, "interpret", TRITON_INTERPRET="1")


@needs_triton
@pytest.mark.parametrize("capability", ["80", "90", "100"])
def test_tritons_kernels_compile(tmp_path, capability):
    check_triton(tmp_path, "compile_for", capability)
