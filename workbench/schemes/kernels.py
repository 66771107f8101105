"""Choosing the kernels of rounding for a device. Compiled ones replace the torch reference if they match it."""

import threading
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from workbench.errors import first_line, warn
from workbench.runtime.devices import is_out_of_memory
from workbench.schemes.floats import Nvfp4Grid
from workbench.schemes.grids import RUN, TORCH, AffineGrid, Codebook, Grid, Kernels, Scales
from workbench.schemes.scheme import NVFP4, Scheme

# Comparing kernels with the torch reference, on a problem small enough to run at every start.

_GRIDS = AffineGrid(Scheme(4, 16, sym=False)), Nvfp4Grid(NVFP4, 1.0)  # One of integers, and one with a table.


def require_reference_results(
    kernels: Kernels,
    device: torch.device,
    grids: Sequence[Grid] = _GRIDS,
    shape: tuple[int, int, int] = (2, 11, 48),
    size: int = 16,
) -> None:
    """Compare the kernels for [layers, rows, columns] in groups of `size`. Raises ArithmeticError where they differ.

    The numbers are small multiples of powers of two, so sums are exact in any order, and many values are ties.
    """
    (layers, rows, columns), generator = shape, torch.Generator().manual_seed(0)

    def whole(low: float, high: float, *sizes: int) -> Tensor:
        drawn = torch.randint(int(low), int(high) + 1, sizes, generator=generator, device="cpu")
        return drawn.to(device, torch.float32)

    for grid in grids:
        low, high = grid.ordered_levels[0] - 1, grid.ordered_levels[-1] + 1
        weights, scales = whole(8 * low, 8 * high, layers, columns, rows) / 8, 2 ** whole(-1, 1, layers, columns, rows)
        feedback, start = (whole(-2, 2, layers, columns, columns) / 8).tril(-1), max(8, columns - kernels.panel)
        solved = []
        for own in (TORCH, kernels):
            errors, levels = weights.clone(), torch.zeros_like(weights)
            own.solve_panel(weights[:, start:].clone(), scales, feedback, errors, levels, start, grid)
            solved.append(torch.stack([levels, errors]))
        if not torch.equal(*solved):
            raise ArithmeticError(f"{kernels.name}'s column loop differs from torch's for {grid.scheme.label}")

        groups, each = weights.mT.unflatten(2, (-1, size)), (3, layers, rows, columns // size, 1)
        tries, importance = Scales(2 ** whole(-1, 1, *each), whole(-2, 2, *each)), whole(1, 4, layers, 1, each[3], size)
        for fitting in (False, True):
            expected, found = (own.try_scales(groups, tries, importance, grid, fitting) for own in (TORCH, kernels))
            if not torch.allclose(found, expected, rtol=1e-5):
                raise ArithmeticError(f"{kernels.name}'s scale search differs from torch's for {grid.scheme.label}")


def require_reference_codewords(kernels: Kernels, device: torch.device, book: Codebook, rows: int = 20) -> None:
    """Compare the codeword search in the same way. Random numbers leave no ties, but sums may differ in a last bit."""
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 16, rows), (2, 2, rows), (2, 16, 16), (2, 2, RUN, 20)
    aims, tries, feedback, roots = (torch.randn(x, generator=generator, device="cpu").to(device) for x in shapes)
    problem = aims * book.words.mean(), (tries / 4).exp(), feedback / 8, (roots @ roots.mT).flatten(1, 2), book
    (expected, scales), (found, own_scales) = (own.search_codewords(*problem) for own in (TORCH, kernels))
    if ((found != expected).any(1) | (own_scales != scales)).sum() > 1:
        raise ArithmeticError(f"{kernels.name}'s codeword search differs from torch's")


_choosing = threading.Lock()  # The writer's threads all ask at once.


def kernels_for(device: torch.device) -> Kernels:
    with _choosing:
        return _checked(device)


def codeword_kernels(book: Codebook) -> Kernels:
    """Return the kernels for a codebook's device. Few runs search codewords, so that one is compiled only now."""
    with _choosing:
        return _checked_on(_checked(book.words.device), book)


def compiled_kernels(device: torch.device) -> Kernels:
    """Return the device's compiled kernels, which have not yet been compared with the reference."""
    if device.type == "cuda":
        from workbench.schemes.triton_kernels import TritonKernels

        return TritonKernels()
    from workbench.schemes.cpu_kernels import NumbaKernels

    return NumbaKernels()


@cache
def _checked(device: torch.device) -> Kernels:
    if device.type not in ("cpu", "cuda"):
        return TORCH
    return _if_sound(lambda: compiled_kernels(device), device, require_reference_results)


@cache
def _checked_on(kernels: Kernels, book: Codebook) -> Kernels:
    if kernels is TORCH:
        return TORCH
    return _if_sound(lambda: kernels, book.words.device, partial(require_reference_codewords, book=book))


def _if_sound(
    make: Callable[[], Kernels], device: torch.device, check: Callable[[Kernels, torch.device], None]
) -> Kernels:
    try:
        check(kernels := make(), device)
    except Exception as error:  # A missing library, a missing C compiler and an old card each fail in their own way.
        if is_out_of_memory(error):
            raise
        warn(
            f"The compiled kernels do not work on {device} ({type(error).__name__}: {first_line(error)}). "
            "Rounding uses torch's operations instead, which give the same quality and are several times slower."
        )
        return TORCH
    return kernels
