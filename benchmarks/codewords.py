"""The time to round a random layer to a codebook type on one thread, beside the encoder that llama-quantize calls.

Run `make llama-cpp` first.
"""

import argparse
import ctypes
import sys
from functools import partial
from timeit import repeat

import gguf
import torch
from entrants import LLAMA_CPP
from shared import ROOT

from workbench.schemes.block_bytes import block_grid
from workbench.schemes.nearest import weighted
from workbench.schemes.scheme import TYPES
from workbench.util.console import Table


def llama_cpp(name: str, weight: torch.Tensor, importance: torch.Tensor) -> None:
    library, blocks = ctypes.CDLL(str(next(LLAMA_CPP.glob("libggml-base.*")))), torch.empty_like(weight)
    source, target, imatrix = (ctypes.c_void_p(x.data_ptr()) for x in (weight, blocks, importance))
    extent = map(ctypes.c_int64, (0, *weight.shape))
    library.ggml_quantize_chunk(int(gguf.GGMLQuantizationType[name.upper()]), source, target, *extent, imatrix)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("types", nargs="*", default=["iq2_s"])
    options.add_argument("--width", type=int, default=2048)
    given, rows = options.parse_args(), []
    sys.path.append(str(ROOT))
    from tests.support.layers import factor_of, fed_back, problem

    torch.set_num_threads(1)
    weight, hessian = problem(rows=given.width, columns=given.width)
    importance, factor = hessian.diagonal().contiguous(), factor_of(hessian, 0.01, group=32, in_runs=True)
    for name in given.types:
        grid = block_grid(TYPES[name].scheme)
        jobs = {
            "llama.cpp": partial(llama_cpp, name, weight, importance),
            "weighted": partial(weighted, weight, grid, importance),
            "gptq, one-sided, from a factored H": partial(fed_back, weight, grid, factor),
        }
        # The least of several, since a first call builds tables or compiles.
        seconds = {label: min(repeat(job, number=1, repeat=4)) for label, job in jobs.items()}
        rows += [(name, label, f"{own:.2f}", f"{own / seconds['llama.cpp']:.2f}") for label, own in seconds.items()]
    print(Table(("type", "encoder", "seconds", "over llama.cpp's"), rows))


if __name__ == "__main__":
    main()
