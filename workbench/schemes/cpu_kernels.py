"""The kernels for the CPU, compiled by Numba. In torch each of their steps costs more to dispatch than to compute."""

from contextlib import suppress
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from workbench.schemes.grids import Grid, Kernels, Scales, level_table

_LANES = 256  # Groups that are searched side by side, so that no sum runs across a vector.


def _compiled(function: Any) -> Any:
    kernel = numba.njit(function, nogil=True, error_model="numpy", fastmath={"contract"})
    with suppress(RuntimeError):  # Neither the package nor the home folder is writable, so each process compiles.
        kernel.enable_caching()
    return kernel


class NumbaKernels(Kernels):
    name = "Numba"
    panel = 32
    cpu_chunk = 2**20

    def solve_panel(
        self, aims: Tensor, scales: Tensor, feedback: Tensor, errors: Tensor, levels: Tensor, start: int, grid: Grid
    ) -> None:
        arrays = (tensor.numpy() for tensor in (aims, scales, feedback, errors, levels))
        _solve_panel(*arrays, start, level_table(grid, aims.device).numpy(), grid.integers is not None)

    def try_scales(self, groups: Tensor, tries: Scales, importance: Tensor, grid: Grid, fitting: bool) -> Tensor:
        offset = torch.zeros_like(tries.scale) if tries.offset is None else tries.offset
        sums = groups.new_empty(3 if fitting else 1, *tries.scale.shape)
        _try_scales(
            groups.flatten(0, 2).contiguous().numpy(),
            importance[:, 0].contiguous().numpy(),
            *(part.flatten(1).contiguous().numpy() for part in (tries.scale, offset)),
            sums.flatten(2).numpy(),
            level_table(grid, groups.device).numpy(),
            grid.integers is not None,
        )
        return sums


@numba.njit(inline="always")
def _round(values: np.ndarray, levels: np.ndarray, table: np.ndarray, whole: bool) -> None:
    low, high = table[0, 0], table[0, -1]
    if whole:
        for i in range(len(values)):
            levels[i] = min(max(np.rint(values[i]), low), high)
        return
    for i in range(len(values)):
        levels[i] = low
    for rank in range(1, table.shape[1]):  # Comparing with every level runs in vectors, and a look-up does not.
        least, step = table[1, rank], table[0, rank] - table[0, rank - 1]
        for i in range(len(values)):
            levels[i] += step if values[i] >= least else np.float32(0)


@_compiled
def _solve_panel(
    aims: np.ndarray,
    scales: np.ndarray,
    feedback: np.ndarray,
    errors: np.ndarray,
    levels: np.ndarray,
    start: int,
    table: np.ndarray,
    whole: bool,
) -> None:
    rows = aims.shape[2]
    for layer in range(aims.shape[0]):
        own = errors[layer]
        for column in range(start, start + aims.shape[1]):
            aim, scale, pull = aims[layer, column - start], scales[layer, column], feedback[layer, column]
            fours = column - (column - start) % 4
            for j in range(start, fours, 4):  # Four at a time, for a quarter of the stores.
                a, b, c, d = pull[j], pull[j + 1], pull[j + 2], pull[j + 3]
                first, second, third, fourth = own[j], own[j + 1], own[j + 2], own[j + 3]
                for row in range(rows):
                    aim[row] += a * first[row] + b * second[row] + c * third[row] + d * fourth[row]
            for j in range(fours, column):
                a, first = pull[j], own[j]
                for row in range(rows):
                    aim[row] += a * first[row]
            level, error = levels[layer, column], own[column]
            for row in range(rows):
                aim[row] /= scale[row]
            _round(aim, level, table, whole)
            for row in range(rows):
                error[row] -= level[row] * scale[row]


@_compiled
def _try_scales(
    groups: np.ndarray,
    importance: np.ndarray,
    scales: np.ndarray,
    offsets: np.ndarray,
    sums: np.ndarray,
    table: np.ndarray,
    whole: bool,
) -> None:
    """`groups` is [all groups, size], `importance` [layers, groups a row, size], and the tries [tries, all groups]."""
    count, size = groups.shape
    a_layer, low, high = count // importance.shape[0], table[0, 0], table[0, -1]
    values, weights = np.empty((size, _LANES + 8), np.float32), np.empty((size, _LANES + 8), np.float32)
    exact, levels, inverse = np.empty(_LANES, np.float32), np.empty(_LANES, np.float32), np.empty(_LANES, np.float32)
    for first in range(0, count, _LANES):
        lanes = min(_LANES, count - first)
        for i in range(lanes):
            group, own = groups[first + i], importance[(first + i) // a_layer, (first + i) % importance.shape[1]]
            for j in range(size):
                values[j, i], weights[j, i] = group[j], own[j]
        for number in range(scales.shape[0]):
            span = slice(first, first + lanes)
            scale, offset, total = scales[number, span], offsets[number, span], sums[0, number, span]
            sums[:, number, span] = 0
            for i in range(lanes):
                inverse[i] = np.float32(1) / scale[i]
            for j in range(size):
                value, weight = values[j], weights[j]
                if whole and len(sums) == 1:  # The usual case, in one loop.
                    for i in range(lanes):
                        x = (value[i] - offset[i]) * inverse[i]
                        miss = min(max(np.rint(x), low), high) - x
                        total[i] += weight[i] * miss * miss
                    continue
                for i in range(lanes):
                    exact[i] = (value[i] - offset[i]) / scale[i]
                _round(exact[:lanes], levels, table, whole)
                if len(sums) == 1:
                    for i in range(lanes):
                        total[i] += weight[i] * (levels[i] - exact[i]) * (levels[i] - exact[i])
                    continue
                square, level = sums[1, number, span], sums[2, number, span]
                for i in range(lanes):
                    counted = weight[i] * levels[i]
                    total[i] += counted * value[i]
                    square[i] += counted * levels[i]
                    level[i] += counted
            if len(sums) == 1:
                for i in range(lanes):
                    total[i] *= scale[i] * scale[i]
