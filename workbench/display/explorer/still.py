"""The picture that stands in for the explorer in a saved notebook."""

import base64
import threading
from contextlib import suppress
from typing import Any

from IPython.display import DisplayHandle
from matplotlib.figure import Figure

from workbench.display import plots
from workbench.display.explorer.state import ExplorerState, StateStore
from workbench.display.plots.canvas import TEXT_SIZE, THEMES, png
from workbench.display.plots.maps import map_height
from workbench.display.wording import kl_name, nats
from workbench.util.console import size_text

_QUIET_SECONDS = 2.0  # Drawing is slower than solving, so it waits until the user pauses.


class Still:
    def __init__(self, store: StateStore) -> None:
        self._latest = self._drawn = store.state.solution
        store.subscribe(self._refresh_soon)
        self._handle: DisplayHandle | None = None
        self._timer: threading.Timer | None = None

    def display(self) -> None:
        self._handle = self._handle or DisplayHandle()
        self._handle.display(**self._output())

    def _refresh_soon(self, state: ExplorerState) -> None:
        self._latest = state.solution
        if self._timer:
            self._timer.cancel()
        if self._handle and self._drawn is not self._latest:
            self._timer = threading.Timer(_QUIET_SECONDS, self._refresh)
            self._timer.daemon = True
            self._timer.start()

    def _refresh(self) -> None:
        with suppress(RuntimeError):  # The kernel is shutting down.
            if self._handle:
                self._handle.update(**self._output())

    def _output(self) -> dict[str, Any]:
        solution = self._latest  # The user may move on while this is drawn.
        heights = [map_height(len(solution.problem.grid.roles)), 3.0]
        caption = (
            f"A still of the explorer at {size_text(solution.size.bytes)} and {solution.size.bpw:.2f} bits per weight, "
        )
        caption += f"{kl_name(solution.sensitivity)} {nats(solution.predicted_kl)}. Run the cell to use it."

        def draw(figure: Figure) -> None:
            above, below = figure.subplots(2, height_ratios=heights)
            plots.bit_map(solution, ax=above, theme="light")
            plots.frontier(solution, ax=below, theme="light")
            figure.supxlabel(caption, x=0.01, ha="left", fontsize=TEXT_SIZE, color=THEMES["light"].text)

        data = {
            "image/png": base64.b64encode(png(draw, sum(heights), dpi=100)).decode(),
            "text/plain": solution.summary,
        }
        self._drawn = solution
        return {"obj": data, "raw": True}
