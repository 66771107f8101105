"""Loops that Numba compiles for the CPU. In torch each step of theirs costs more to dispatch than to compute."""

import numba
import numpy as np


@numba.njit(cache=True, nogil=True, error_model="numpy")
def solve_panel(
    aims: np.ndarray,
    scales: np.ndarray,
    feedback: np.ndarray,
    errors: np.ndarray,
    levels: np.ndarray,
    start: int,
    ends: tuple[np.float32, np.float32],
) -> None:
    """gptq's columns from `start` on, for a grid of the integers between `ends`. All arrays are [layers, K, ...].

    `aims` has those columns alone, and is overwritten. `errors` holds their weights, and is left with their errors.
    """
    for layer in range(aims.shape[0]):
        for column in range(start, start + aims.shape[1]):
            aim, scale = aims[layer, column - start], scales[layer, column]
            for earlier in range(start, column):
                weight, error = feedback[layer, column, earlier], errors[layer, earlier]
                for row in range(len(aim)):
                    aim[row] += weight * error[row]
            level, error = levels[layer, column], errors[layer, column]
            for row in range(len(aim)):
                level[row] = min(max(np.rint(aim[row] / scale[row]), ends[0]), ends[1])
                error[row] -= level[row] * scale[row]
