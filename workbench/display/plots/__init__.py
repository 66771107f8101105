"""Plots. Each takes `ax=` and returns the Axes, and none touches `rcParams` or calls `show`.

`theme` is "light" or "dark". Left out, it follows the background of the axes.
"""

from workbench.display.plots.charts import (
    bytes_by_role,
    kl_by_domain,
    kl_by_position,
    kl_difference,
    predicted_vs_measured,
    trial_history,
)
from workbench.display.plots.frontiers import frontier
from workbench.display.plots.layers import error_by_block, explanation
from workbench.display.plots.maps import bit_map, recipe_difference, sensitivity_map

__all__ = [
    "bit_map",
    "bytes_by_role",
    "error_by_block",
    "explanation",
    "frontier",
    "kl_by_domain",
    "kl_by_position",
    "kl_difference",
    "predicted_vs_measured",
    "recipe_difference",
    "sensitivity_map",
    "trial_history",
]


def __dir__() -> list[str]:
    return __all__
