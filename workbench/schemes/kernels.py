"""The two inner loops of rounding: gptq's columns, and the tries of a scale search.

`Kernels` has them in torch, and is the reference. Compiled ones take its place once they have matched it.
"""

from __future__ import annotations

import threading
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from workbench.errors import first_line, warn

if TYPE_CHECKING:
    from workbench.schemes.grids import Grid, Scales


class Kernels:
    name = "torch"
    panel = 64  # Columns in one call of `solve_panel`.
    cpu_chunk = 2**18  # Weights in one search. In torch they must stay in cache through all the tries.

    def solve_panel(
        self, aims: Tensor, scales: Tensor, feedback: Tensor, errors: Tensor, levels: Tensor, start: int, grid: Grid
    ) -> None:
        """gptq's columns from `start` on. All tensors are contiguous and [layers, K, ...].

        `aims` has those columns alone, and may be overwritten. `errors` has their weights, and gets their errors.
        """
        panel = slice(start, start + aims.shape[1])
        within, panel_errors = feedback[:, panel, panel], errors[:, panel]
        columns = (t.split(1, 1) for t in (aims, scales[:, panel], levels[:, panel], panel_errors))
        for j, (aim, scale, level, error) in enumerate(zip(*columns, strict=True)):
            aim = torch.baddbmm(aim, within[:, j : j + 1, :j], panel_errors[:, :j])
            level.copy_(grid.round(aim.div_(scale)))
            error.addcmul_(level, scale, value=-1)

    def try_scales(self, groups: Tensor, tries: Scales, importance: Tensor, grid: Grid, fitting: bool) -> Tensor:
        """Round [layers, rows, groups, size] under each try, and sum by `importance` [layers, 1, groups, size].

        The result is [sums, tries, layers, rows, groups, 1]. Its one sum is the squared error. For `fitting` there are
        three: of level times weight, of the level squared, and of the level.
        """
        found = []
        for number, scale in enumerate(tries.scale):
            exact = (groups if tries.offset is None else groups - tries.offset[number]) / scale
            levels = grid.round(exact.clone())
            terms = (
                [levels * groups, levels.square(), levels] if fitting else [levels.sub_(exact).mul_(scale).square_()]
            )
            found.append(torch.stack([term.mul_(importance).sum(-1, True) for term in terms]))
        return torch.stack(found, 1)


TORCH = Kernels()
_choosing = threading.Lock()  # The writer's threads all ask at once.


def kernels_for(device: torch.device) -> Kernels:
    with _choosing:
        return _checked(device)


def compiled_kernels(device: torch.device) -> Kernels:
    """Not yet compared with the reference."""
    if device.type == "cuda":
        from workbench.schemes.triton_kernels import TritonKernels

        return TritonKernels()
    from workbench.schemes.cpu_kernels import NumbaKernels

    return NumbaKernels()


@cache
def _checked(device: torch.device) -> Kernels:
    from workbench.schemes.kernel_check import require_reference_results

    if device.type not in ("cpu", "cuda"):
        return TORCH
    try:
        require_reference_results(kernels := compiled_kernels(device), device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A missing library, a missing C compiler and an old card each fail in their own way.
        warn(
            f"The compiled kernels do not work on {device} ({type(error).__name__}: {first_line(error)}). "
            "Rounding uses torch's operations instead, which give the same quality and are several times slower."
        )
        return TORCH
    return kernels


_tables: dict[tuple[tuple[float, ...], torch.device], Tensor] = {}


def level_table(grid: Grid, device: torch.device) -> Tensor:
    """[2, levels]: the grid's levels in ascending order, and for each the least value that rounds to it."""
    if (key := (grid.ordered_levels, device)) not in _tables:
        levels = torch.tensor(grid.ordered_levels, dtype=torch.float32, device="cpu")
        middles = (levels + levels.roll(1)) / 2
        least = middles.where(grid.round(middles.clone()) == levels, middles.nextafter(levels))
        least[0] = -torch.inf
        _tables[key] = torch.stack([levels, least]).to(device)
    return _tables[key]
