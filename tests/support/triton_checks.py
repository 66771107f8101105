"""The Triton kernels without a GPU. Triton reads TRITON_INTERPRET when it is imported, so each check is a process."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.support.layers import CODEBOOKS, GRIDS, unlike_rows
from workbench.schemes.kernels import require_reference_codewords, require_reference_results
from workbench.schemes.triton_kernels import TritonKernels

CPU = torch.device("cpu")


def interpret():
    kernels = TritonKernels()
    require_reference_results(kernels, CPU, GRIDS)
    require_reference_results(kernels, CPU, GRIDS[:1], (1, 9, 300), 300)  # A full panel, and a group of two tiles.
    for grid in CODEBOOKS[0], CODEBOOKS[4]:
        require_reference_codewords(kernels, CPU, grid.codebook(CPU), 5)
    for grid in GRIDS[0], GRIDS[3]:
        assert unlike_rows(kernels, grid, rows=8, columns=64) < 0.2


class Compiling(TritonKernels):
    def __init__(self, capability):
        self.capability, self.compiled = capability, []

    def launch(self, kernel, programs, arguments, constants, warps):
        kinds = ["*fp32" if torch.is_tensor(x) else "i32" for x in arguments] + ["constexpr"] * len(constants)
        source = ASTSource(kernel, dict(zip(kernel.arg_names, kinds, strict=True)), constants)
        found = triton.compile(source, GPUTarget("cuda", self.capability, 32), {"num_warps": warps})
        self.compiled.append(found.asm)


def compile_for(capability):
    from workbench.schemes.grids import Scales

    kernels, square = Compiling(int(capability)), torch.ones(1, 32, 32)
    for grid, fitting in zip((GRIDS[0], GRIDS[3]), (True, False), strict=True):
        kernels.solve_panel(square, square, square, square, square, 0, grid)
        groups = square[:, :, None]
        kernels.try_scales(groups, Scales(groups[None, ..., :1]), groups[:, :1], grid, fitting)
    for grid in CODEBOOKS[3:4]:
        kernels.search_codewords(square, square, square, square, grid.codebook(CPU))
    assert len(kernels.compiled) == 5
    for asm in kernels.compiled:
        assert f".target sm_{capability}" in asm["ptx"]
        assert asm["cubin"].startswith(b"\x7fELF")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
