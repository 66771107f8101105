"""The picture that stands in for the explorer in a saved notebook."""

import base64
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from IPython.display import DisplayHandle
from matplotlib.figure import Figure

from workbench.display import plots
from workbench.display.explorer.state import ExplorerState, StateStore
from workbench.display.plots.canvas import TEXT_SIZE, THEMES, png
from workbench.display.plots.frontiers import lay_over
from workbench.display.plots.maps import map_height
from workbench.display.wording import kl_name, nats, size_unit
from workbench.util.console import size_text

_QUIET_SECONDS = 2.0  # Drawing is slower than solving, so it waits until the user pauses.


class Still:
    def __init__(self, store: StateStore, to_page: Callable[[dict[str, Any]], object]) -> None:
        """After a reload the page no longer takes updates of an output, so `to_page` hands them to the widget too."""
        self._latest = self._drawn = store.state
        self._to_page = to_page
        store.subscribe(self._refresh_soon)
        self._handle: DisplayHandle | None = None
        self._timer: threading.Timer | None = None

    def display(self) -> None:
        self._handle = self._handle or DisplayHandle()
        self._handle.display(**self._output(self._handle))

    def _refresh_soon(self, state: ExplorerState) -> None:
        self._latest = state
        if self._timer:
            self._timer.cancel()
        if self._handle and (self._drawn.solution is not state.solution or self._drawn.others != state.others):
            self._timer = threading.Timer(_QUIET_SECONDS, self._refresh)
            self._timer.daemon = True
            self._timer.start()

    def _refresh(self) -> None:
        with suppress(RuntimeError):  # The kernel is shutting down.
            if self._handle:
                self._handle.update(**self._output(self._handle))

    def _output(self, handle: DisplayHandle) -> dict[str, Any]:
        state = self._latest  # The user may move on while this is drawn.
        solution = state.solution
        heights = [map_height(len(solution.problem.grid.roles)), 3.0]
        caption = (
            f"A still of the explorer at {size_text(solution.size.bytes)} and {solution.size.bpw:.2f} bits per weight, "
        )
        caption += f"{kl_name(solution.sensitivity)} {nats(solution.predicted_kl)}. Run the cell to use it."

        def draw(figure: Figure) -> None:
            above, below = figure.subplots(2, height_ratios=heights)
            plots.bit_map(solution, ax=above, theme="light")
            plots.frontier(solution, ax=below, theme="light")
            if others := [point for point in state.others if point.kl > 0]:
                lay_over(below, others, size_unit(solution.problem.space.largest.bytes)[1])
            figure.supxlabel(caption, x=0.01, ha="left", fontsize=TEXT_SIZE, color=THEMES["light"].text)

        data = {
            "image/png": base64.b64encode(png(draw, sum(heights), dpi=100)).decode(),
            "text/plain": f"{solution.summary}\n{solution.code}",
        }
        self._drawn, metadata = state, {"workbench_still": handle.display_id}
        self._to_page({"output_type": "display_data", "data": data, "metadata": metadata})
        return {"obj": data, "raw": True, "metadata": metadata}
