"""Names beside the points of a plot, where they cover least."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.transforms import Bbox

from workbench.display.plots.canvas import Theme, plain

_DIRECTIONS = ((1, 0), (-1, 0), (1, 1), (1, -1), (-1, 1), (-1, -1), (0, 1), (0, -1))
_DISTANCES = (7, 16, 28, 42)  # Points.
_RING = 4  # What the ring around a highlighted point takes.


def name_points(ax: Axes, theme: Theme, points: Sequence[tuple[str, float, float]], bold: str | None = None) -> None:
    """Call it last, when the axes have their size."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()
    pixels, places = figure.dpi / 72, ax.transData.transform([point[1:] for point in points])
    taken = [Bbox([place - 5 * pixels, place + 5 * pixels]) for place in places]
    curves = [ax.transData.transform(np.asarray(x.get_xydata())) for x in ax.lines if x.get_linestyle() != "None"]
    bars = (bar for x in ax.collections if isinstance(x, LineCollection) for bar in x.get_segments() if len(bar))
    curves += map(ax.transData.transform, bars)
    along = np.concatenate([np.linspace(own[:-1], own[1:], 30).reshape(-1, 2) for own in curves] or [np.zeros((0, 2))])
    for (name, *point), place in zip(points, places, strict=True):
        style: dict[str, Any] = {"fontsize": 8, "color": theme.text, "fontweight": "bold" if name == bold else "normal"}
        text = ax.text(0, 0, plain(name, 32), style)
        size = text.get_window_extent().size
        text.remove()
        ring = _RING if name == bold else 0
        options: list[tuple[float, int, Bbox]] = []
        for distance in _DISTANCES:
            for direction in map(np.array, _DIRECTIONS):
                reach = direction * (distance + ring) * pixels / np.hypot(*direction)
                corner = place + reach + (direction - 1) * size / 2
                box = Bbox([corner, corner + size]).padded(pixels)
                outside = 4 - ax.bbox.count_contains(box.corners())
                cost = 1000 * outside + 300 * box.count_overlaps(taken) + 6 * min(5, box.count_contains(along))
                options.append((cost + distance + len(options) / 100, distance, box))
        _, distance, box = min(options, key=lambda option: option[0])
        taken.append(box)
        line = {"arrowstyle": "-", "color": theme.muted, "linewidth": 0.6, "shrinkA": 0, "shrinkB": 4}
        ax.annotate(
            plain(name, 32), (point[0], point[1]), tuple(((box.p0 + box.p1) / 2 - place) / pixels),
            textcoords="offset points", ha="center", va="center", in_layout=False, zorder=6,
            arrowprops=line if distance > _DISTANCES[0] else None, **style,
        )  # fmt: skip
