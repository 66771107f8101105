"""The kernels for the CPU, compiled by Numba. In torch each of their steps costs more to dispatch than to compute."""

from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from workbench.schemes.grids import RUN, Codebook, Grid, Kernels, Scales, level_table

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

    def search_codewords(
        self, aims: Tensor, tries: Tensor, feedback: Tensor, metric: Tensor, book: Codebook
    ) -> tuple[Tensor, Tensor]:
        levels, scales = aims.new_empty(aims.shape), aims.new_empty(len(aims), aims.shape[2])
        arrays = (tensor.contiguous().numpy() for tensor in (aims, tries, feedback, metric, levels, scales))
        _search_codewords(*arrays, *_halves(book.words), book.parity)
        return levels, scales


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


# A codeword's loss is the sum of its two halves' losses, and a codebook has only some tens of different halves.

_ROWS = (
    32  # That are searched side by side. Their least losses stay in registers, and their halves' in the first cache.
)


@cache
def _halves(words: Tensor) -> tuple[np.ndarray, ...]:
    """Return the magnitudes, the halves as ranks of those, the codewords' second halves in the order of their first
    halves, and where each first half's begin.
    """
    magnitudes, ranks = np.unique(words.numpy(), return_inverse=True)
    halves, numbers = np.unique(ranks.reshape(2 * len(words), -1), axis=0, return_inverse=True)
    firsts, seconds = np.unique(numbers.reshape(-1, 2), axis=0).T
    starts = np.searchsorted(firsts, np.arange(len(halves) + 1))
    return magnitudes, halves.astype(np.uint8), seconds.astype(np.uint8), starts.astype(np.uint32)


@numba.njit(inline="always")
def _least(a: Any, b: Any) -> Any:
    return a if a < b else b  # Unlike `min`, this is one instruction.


@intrinsic
def _least_rows(_: Any, table: Any, numbers: Any, start: Any, stop: Any, out: Any) -> Any:
    """`out[:] = table[numbers[start:stop]].min(0)`, for rows of _ROWS. Numba's own loops would go through memory."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        row = ir.VectorType(ir.FloatType(), _ROWS)
        arrays = (context.make_array(signature.args[n])(context, builder, given[n]) for n in (0, 1, 4))
        rows, chosen, result = (array.data for array in arrays)
        rows, least = builder.bitcast(rows, row.as_pointer()), cgutils.alloca_once_value(builder, row([np.inf] * _ROWS))
        with cgutils.for_range_slice(builder, given[2], given[3], given[2].type(1)) as (at, _):
            number = builder.zext(builder.load(builder.gep(chosen, [at])), at.type)
            old, new = builder.load(least), builder.load(builder.gep(rows, [number]), align=4)
            builder.store(builder.select(builder.fcmp_ordered("<", old, new), old, new), least)
        builder.store(builder.load(least), builder.bitcast(result, row.as_pointer()), align=4)

    return numba.void(table, numbers, numba.intp, numba.intp, out), emit


# Counting the references to its many views would be slow.
@numba.njit(_nrt=False, fastmath={"contract"})  # type: ignore[call-overload]
def _best_codewords(
    sizes: np.ndarray,
    weights: np.ndarray,
    found: np.ndarray,
    losses: np.ndarray,
    alone: np.ndarray,
    magnitudes: np.ndarray,
    halves: np.ndarray,
    seconds: np.ndarray,
    starts: np.ndarray,
) -> None:
    """Put into `found` the codewords nearest to `sizes` [length, _ROWS]. `losses` and `alone` are room to work in."""
    half = halves.shape[1]
    for side in range(2):
        for j in range(half):
            size, weight = sizes[side * half + j], weights[side * half + j]
            for rank in range(len(magnitudes)):
                own, magnitude = alone[j, rank], magnitudes[rank]
                for i in range(_ROWS):
                    own[i] = weight * (size[i] - magnitude) * (size[i] - magnitude)
        for number in range(len(halves)):
            total, ranks = losses[side, number], halves[number]
            a, b = alone[0, ranks[0]], alone[1, ranks[1]]
            if half == 2:
                for i in range(_ROWS):
                    total[i] = a[i] + b[i]
            else:
                c, d = alone[2, ranks[2]], alone[3, ranks[3]]
                for i in range(_ROWS):
                    total[i] = a[i] + b[i] + c[i] + d[i]
    least, winner, rest = alone[0, 0], alone[0, 1], alone[0, 2]
    for i in range(_ROWS):
        least[i], winner[i] = np.inf, 0
    for number in range(len(halves)):
        first, mark = losses[0, number], np.float32(number)
        _least_rows(losses[1], seconds, starts[number], starts[number + 1], rest)  # type: ignore[call-arg]
        for i in range(_ROWS):
            loss = first[i] + rest[i]
            winner[i] = -_least(-winner[i], -mark * np.float32(loss < least[i]))  # Marks rise, so this needs no branch.
            least[i] = _least(loss, least[i])
    for i in range(_ROWS):
        best, second, lowest = np.uint32(winner[i]), seconds[0], np.float32(np.inf)
        for k in range(starts[best], starts[best + 1]):
            miss = losses[1, seconds[k], i]
            second, lowest = seconds[k] if miss < lowest else second, _least(miss, lowest)
        for j in range(half):
            found[j, i], found[half + j, i] = magnitudes[halves[best, j]], magnitudes[halves[second, j]]


@_compiled
def _search_codewords(
    aims: np.ndarray,
    tries: np.ndarray,
    feedback: np.ndarray,
    metric: np.ndarray,
    levels: np.ndarray,
    scales: np.ndarray,
    magnitudes: np.ndarray,
    halves: np.ndarray,
    seconds: np.ndarray,
    starts: np.ndarray,
    parity: bool,
) -> None:
    (groups, size, rows), length, one = aims.shape, 2 * halves.shape[1], np.float32(1)
    losses, alone = np.empty((2, len(halves), _ROWS), np.float32), np.empty((4, len(magnitudes), _ROWS), np.float32)
    found, errors = np.empty((size, _ROWS), np.float32), np.empty((size, _ROWS), np.float32)
    sizes, signs = np.zeros((RUN, _ROWS), np.float32), np.empty((RUN, _ROWS), np.float32)
    loss, least, cheapest = np.empty(_ROWS, np.float32), np.empty(_ROWS, np.float32), np.empty(_ROWS, np.float32)
    flip, weights = np.empty(_ROWS, np.float32), np.empty(RUN, np.float32)
    for group in range(groups):
        for first in range(0, rows, _ROWS):
            lanes = min(_ROWS, rows - first)
            for number in range(tries.shape[1]):
                scale = tries[group, number, first:]
                loss[:] = 0
                for start in range(0, size, RUN):
                    cheapest[:], flip[:] = np.inf, 1
                    for j in range(RUN):
                        given, error, aim, sign = aims[group, start + j, first:], errors[start + j], sizes[j], signs[j]
                        weights[j] = weight = metric[group, start + j, j]
                        for i in range(lanes):
                            error[i] = aim[i] = given[i] / scale[i]
                        for k in range(start):
                            pull, earlier = feedback[group, start + j, k], errors[k]
                            if pull != 0:
                                for i in range(lanes):
                                    aim[i] += pull * earlier[i]
                        for i in range(lanes):
                            sign[i] = -one if aim[i] < 0 else one
                            aim[i] *= sign[i]
                            flip[i] *= sign[i]
                            cheapest[i] = _least(weight * aim[i], cheapest[i])
                    for j in range(RUN if parity else 0):
                        aim, sign, weight = sizes[j], signs[j], weights[j]
                        for i in range(lanes):
                            factor = flip[i] if weight * aim[i] == cheapest[i] else one
                            aim[i] *= factor
                            sign[i] *= factor
                            flip[i] *= factor
                    for j in range(0, RUN, length):
                        own = found[start + j :]
                        _best_codewords(sizes[j:], weights[j:], own, losses, alone, magnitudes, halves, seconds, starts)
                    for j in range(RUN):
                        level, error, miss, sign = found[start + j], errors[start + j], sizes[j], signs[j]
                        for i in range(lanes):
                            miss[i] = (miss[i] - level[i]) * sign[i]
                            level[i] *= sign[i]
                            error[i] -= level[i]
                        for k in range(j + 1):
                            weight, other = np.float32(1 + (k < j)) * metric[group, start + j, k], sizes[k]
                            if weight != 0:
                                for i in range(lanes):
                                    loss[i] += weight * miss[i] * other[i]
                for i in range(lanes):
                    total = loss[i] * scale[i] * scale[i]
                    if total < least[i] or number == 0:
                        least[i], scales[group, first + i] = total, scale[i]
                        for j in range(size):
                            levels[group, j, first + i] = found[j, i]
