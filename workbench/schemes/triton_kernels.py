"""The kernels for CUDA, in Triton. Without a GPU they run under TRITON_INTERPRET=1."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.schemes.grids import RUN, Codebook, Grid, Kernels, Scales, level_table

_ROWS = 8  # Few, since a band of two-sided gptq has only some hundred rows to fill the device with.
_WORDS = 64  # Codewords that are compared at once. Every codebook has a multiple of this.
_TILE, _WIDEST_TILE = 2048, 256  # Weights that a program of the search holds, in all and of one group.


class TritonKernels(Kernels):
    name = "Triton"
    panel = 256

    def solve_panel(
        self, aims: Tensor, scales: Tensor, feedback: Tensor, errors: Tensor, levels: Tensor, start: int, grid: Grid
    ) -> None:
        (layers, columns, rows), table = errors.shape, level_table(grid, aims.device)
        arguments = aims, scales, feedback, errors, levels, table, table.shape[1], start, aims.shape[1], columns, rows
        constants = {"STEPS": _steps(grid), "PANEL": self.panel, "ROWS": _ROWS}
        self.launch(solve_panel, (triton.cdiv(rows, _ROWS), layers), arguments, constants, warps=2)

    def try_scales(self, groups: Tensor, tries: Scales, importance: Tensor, grid: Grid, fitting: bool) -> Tensor:
        (layers, rows, a_row, size), table = groups.shape, level_table(grid, groups.device)
        offset = torch.zeros_like(tries.scale) if tries.offset is None else tries.offset
        sums, count = groups.new_empty(3 if fitting else 1, *tries.scale.shape), layers * rows * a_row
        inputs = (tensor.contiguous() for tensor in (groups, importance, tries.scale, offset))
        arguments = *inputs, sums, table, table.shape[1], len(offset), count, rows * a_row, a_row, size
        width = min(triton.next_power_of_2(size), _WIDEST_TILE)
        constants = {"STEPS": _steps(grid), "FITTING": fitting, "GROUPS": _TILE // width, "WIDTH": width}
        self.launch(try_scales, (triton.cdiv(count, _TILE // width),), arguments, constants, warps=4)
        return sums

    def search_codewords(
        self, aims: Tensor, tries: Tensor, feedback: Tensor, metric: Tensor, book: Codebook
    ) -> tuple[Tensor, Tensor]:
        (groups, size, rows), (count, length) = aims.shape, book.words.shape
        levels, scales = aims.new_empty(aims.shape), aims.new_empty(groups, rows)
        inputs = (tensor.contiguous() for tensor in (aims, tries, feedback, metric, book.words))
        arguments = *inputs, levels, scales, count, tries.shape[1], rows
        constants = {"SIZE": size, "RUN": RUN, "LENGTH": length, "PARITY": book.parity, "ROWS": _ROWS, "WORDS": _WORDS}
        self.launch(search_codewords, (groups * triton.cdiv(rows, _ROWS),), arguments, constants, warps=4)
        return levels, scales

    def launch(
        self, kernel: Any, programs: tuple[int, ...], arguments: tuple[Any, ...], constants: dict[str, Any], warps: int
    ) -> None:
        device = arguments[0].device  # Triton launches on the current one, wherever the tensors are.
        current: AbstractContextManager[Any] = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        with current:
            kernel[programs](*arguments, **constants, num_warps=warps)


def _steps(grid: Grid) -> int:
    """Return the steps of a binary search in the grid's table. Integers need none."""
    return 0 if grid.integers else (len(grid.ordered_levels) - 1).bit_length()


@triton.jit
def _nearest(x: tl.tensor, table: tl.tensor, length: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    if STEPS == 0:
        x = tl.minimum(tl.maximum(x, tl.load(table)), tl.load(table + length - 1))
        level = (x + 12582912.0) - 12582912.0  # At 1.5 * 2^23 floats are whole, and ties go to even.
    else:
        rank = tl.zeros(x.shape, tl.int32)
        for step in tl.static_range(STEPS):
            higher = tl.minimum(rank + (1 << (STEPS - 1 - step)), length - 1)
            rank = tl.where(x >= tl.load(table + length + higher), higher, rank)
        level = tl.load(table + rank)
    return level


@triton.jit(do_not_specialize=["length", "start", "width", "columns", "rows"])
def solve_panel(
    aims: tl.tensor,
    scales: tl.tensor,
    feedback: tl.tensor,
    errors: tl.tensor,
    levels: tl.tensor,
    table: tl.tensor,
    length: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    rows: tl.tensor,
    STEPS: tl.constexpr,
    PANEL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes some rows of one layer through the panel, with their errors in registers."""
    layer = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real, earlier = row < rows, tl.arange(0, PANEL)
    made = tl.zeros((PANEL, ROWS), tl.float32)
    for j in range(width):
        column = layer * columns + start + j
        place = column * rows + row
        pull = tl.load(feedback + column * columns + start + earlier, earlier < j, 0.0)
        aim = tl.load(aims + (layer * width + j) * rows + row, real, 0.0) + tl.sum(pull[:, None] * made, 0)
        scale = tl.load(scales + place, real, 1.0)
        level = _nearest(tl.div_rn(aim, scale), table, length, STEPS)
        error = tl.load(errors + place, real, 0.0) - level * scale
        tl.debug_barrier()  # Every warp holds a copy of each weight, and must read it before one stores its error.
        tl.store(levels + place, level, real)
        tl.store(errors + place, error, real)
        made = tl.where(earlier[:, None] == j, error[None, :], made)


@triton.jit(do_not_specialize=["length", "tries", "count", "a_layer", "a_row"])
def try_scales(
    groups: tl.tensor,
    importance: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    sums: tl.tensor,
    table: tl.tensor,
    length: tl.tensor,
    tries: tl.tensor,
    count: tl.tensor,
    a_layer: tl.tensor,
    a_row: tl.tensor,
    size: tl.tensor,
    STEPS: tl.constexpr,
    FITTING: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program takes some groups through all the tries. Their weights stay in its cache from the first."""
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    real, weighing = group < count, group // a_layer * a_row + group % a_row
    a_sum = count.to(tl.int64) * tries
    for number in range(tries):
        place = count.to(tl.int64) * number + group
        scale, offset = tl.load(scales + place, real, 1.0)[:, None], tl.load(offsets + place, real, 0.0)[:, None]
        total, square, counted = (
            tl.zeros((GROUPS,), tl.float32),
            tl.zeros((GROUPS,), tl.float32),
            tl.zeros((GROUPS,), tl.float32),
        )
        for first in range(0, size, WIDTH):
            within = (first + tl.arange(0, WIDTH))[None, :]
            present = real[:, None] & (within < size)
            value = tl.load(groups + group[:, None] * size + within, present, 0.0)
            weight = tl.load(importance + weighing[:, None] * size + within, present, 0.0)
            exact = tl.div_rn(value - offset, tl.broadcast_to(scale, (GROUPS, WIDTH)))
            level = _nearest(exact, table, length, STEPS)
            if FITTING:
                total += tl.sum(weight * level * value, 1)
                square += tl.sum(weight * level * level, 1)
                counted += tl.sum(weight * level, 1)
            else:
                miss = (level - exact) * scale
                total += tl.sum(weight * miss * miss, 1)
        tl.store(sums + place, total, real)
        if FITTING:
            tl.store(sums + a_sum + place, square, real)
            tl.store(sums + 2 * a_sum + place, counted, real)


@triton.jit(do_not_specialize=["count", "tried", "rows"])
def search_codewords(
    aims: tl.tensor,
    tries: tl.tensor,
    feedback: tl.tensor,
    metric: tl.tensor,
    words: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    tried: tl.tensor,
    rows: tl.tensor,
    SIZE: tl.constexpr,
    RUN: tl.constexpr,
    LENGTH: tl.constexpr,
    PARITY: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """A program takes some rows of one group through all the tries, and compares each run with every codeword."""
    program, a_group = tl.program_id(0).to(tl.int64), tl.cdiv(rows, ROWS)
    group, row = program // a_group, program % a_group * ROWS + tl.arange(0, ROWS)
    real, within, j = row < rows, tl.arange(0, SIZE), tl.arange(0, RUN)
    place = (group * SIZE + within[:, None]) * rows + row[None, :]
    given = tl.load(aims + place, real[None, :], 0.0)
    best, best_scale = tl.zeros((SIZE, ROWS), tl.float32), tl.zeros((ROWS,), tl.float32)
    least = tl.zeros((ROWS,), tl.float32)
    for number in range(tried):
        scale = tl.load(tries + (group * tried + number) * rows + row, real, 1.0)
        exact = tl.div_rn(given, tl.broadcast_to(scale[None, :], (SIZE, ROWS)))
        found, loss = tl.zeros((SIZE, ROWS), tl.float32), tl.zeros((ROWS,), tl.float32)
        for start in range(0, SIZE, RUN):
            line = group * SIZE + start + j
            own = (within[None, :] == start + j[:, None]).to(tl.float32)
            pull = tl.load(feedback + line[:, None] * SIZE + within[None, :], within[None, :] < start, 0.0)
            aim = tl.sum((own + pull)[:, :, None] * (exact - found)[None, :, :], 1)
            weight, negative = tl.load(metric + line * RUN + j), aim < 0
            if PARITY:
                cheapest, odd = tl.argmin(weight[:, None] * tl.abs(aim), 0), tl.sum(negative.to(tl.int32), 0) % 2 == 1
                negative ^= (j[:, None] == cheapest[None, :]) & odd[None, :]
            size, level = tl.where(negative, -aim, aim), tl.zeros((RUN, ROWS), tl.float32)
            for first in tl.static_range(0, RUN, LENGTH):
                inside = (j >= first) & (j < first + LENGTH)
                level += _nearest_codewords(size, weight, inside, words + j - first, count, LENGTH, ROWS, WORDS)
            level = tl.where(negative, -level, level)
            form, miss = tl.load(metric + line[:, None] * RUN + j[None, :]), aim - level
            loss += tl.sum(miss * tl.sum(form[:, :, None] * miss[None, :, :], 1), 0)
            found += tl.sum(own[:, :, None] * level[:, None, :], 0)
        loss *= scale * scale
        better = (loss < least) | (number == 0)
        best, best_scale = tl.where(better[None, :], found, best), tl.where(better, scale, best_scale)
        least = tl.where(better, loss, least)
    tl.store(levels + place, best, real[None, :])
    tl.store(scales + group * rows + row, best_scale, real)


@triton.jit
def _nearest_codewords(
    size: tl.tensor,
    weight: tl.tensor,
    inside: tl.tensor,
    first_word: tl.tensor,
    count: tl.tensor,
    LENGTH: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> tl.tensor:
    """Return the magnitudes for those weights of a run that are `inside` one codeword, and zero for the others."""
    least, winner = tl.full((ROWS,), float("inf"), tl.float32), tl.zeros((ROWS,), tl.int32)
    for first in range(0, count, WORDS):
        book = tl.load(first_word[None, :] + (first + tl.arange(0, WORDS))[:, None] * LENGTH, inside[None, :], 0.0)
        miss = size[None, :, :] - book[:, :, None]
        losses = tl.sum(tl.where(inside, weight, 0.0)[None, :, None] * miss * miss, 1)
        loss = tl.min(losses, 0)
        winner, least = tl.where(loss < least, first + tl.argmin(losses, 0), winner), tl.minimum(loss, least)
    return tl.load(first_word[:, None] + winner[None, :] * LENGTH, inside[:, None], 0.0)
