"""The picture that stands in for the explorer in a saved notebook."""

import base64
import copy
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from IPython.display import DisplayHandle
from matplotlib.figure import Figure

from workbench.display import plots
from workbench.display.plots.canvas import TEXT_SIZE, THEMES, png
from workbench.display.plots.maps import map_height
from workbench.display.wording import kl_name, nats
from workbench.util.console import size_text

if TYPE_CHECKING:
    from workbench.display.explorer.explorer import Explorer

_QUIET_SECONDS = 2.0  # Drawing is slower than solving, so it waits until the user pauses.


class Still:
    def __init__(self, explorer: "Explorer") -> None:
        self._explorer, self._drawn = explorer, explorer._solution
        self._handle: DisplayHandle | None = None
        self._timer: threading.Timer | None = None

    def display(self) -> None:
        self._handle = self._handle or DisplayHandle()
        self._handle.display(**self._output())

    def refresh_soon(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._handle and self._drawn is not self._explorer._solution:
            self._timer = threading.Timer(_QUIET_SECONDS, self._refresh)
            self._timer.daemon = True
            self._timer.start()

    def _refresh(self) -> None:
        with suppress(RuntimeError):  # The kernel is shutting down.
            if self._handle:
                self._handle.update(**self._output())

    def _output(self) -> dict[str, Any]:
        frozen = copy.copy(self._explorer)  # The user may move on while this is drawn.
        heights = [map_height(len(frozen._solution.problem.grid.roles)), 3.0]
        caption = (
            f"A still of the explorer at {size_text(frozen.size.bytes)} and {frozen.size.bpw:.2f} bits per weight, "
        )
        caption += f"{kl_name(frozen.sensitivity)} {nats(frozen.predicted_kl)}. Run the cell to use it."

        def draw(figure: Figure) -> None:
            above, below = figure.subplots(2, height_ratios=heights)
            plots.bit_map(frozen, ax=above, theme="light")
            plots.frontier(frozen, ax=below, theme="light")
            figure.supxlabel(caption, x=0.01, ha="left", fontsize=TEXT_SIZE, color=THEMES["light"].text)

        data = {"image/png": base64.b64encode(png(draw, sum(heights), dpi=100)).decode(), "text/plain": repr(frozen)}
        self._drawn = frozen._solution
        return {"obj": data, "raw": True}
