"""The widgets that the explorer is made of."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as w
import traitlets

from workbench.display.wording import size_unit


def _beside(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


class Board(anywidget.AnyWidget):
    """The heat map, the frontier and their panels."""

    _esm, _css = _beside("board.js"), _beside("board.css")
    catalogue = traitlets.Dict().tag(sync=True)
    scene = traitlets.Dict().tag(sync=True)
    still = traitlets.Dict().tag(sync=True)  # The notebook's output with the latest picture.


class Slider(anywidget.AnyWidget):
    """That of ipywidgets sends back the values that a new range makes it take, which look like a user's."""

    _esm = _beside("slider.js")
    shown = traitlets.Dict().tag(sync=True)
    answered: str | None = None  # The last move that has been dealt with.

    def show(self, reach: tuple[int, int], budget: int, disabled: bool) -> None:
        name, factor = size_unit(reach[1])
        low, high = (size / factor for size in reach)
        digits = max(0, 3 - math.floor(math.log10(max(high - low, high / 100))))
        ends = {"low": math.floor(low * 10**digits) / 10**digits, "high": math.ceil(high * 10**digits) / 10**digits}
        scale = {"name": name, "factor": factor, "digits": digits}
        self.shown = ends | scale | {"value": budget / factor, "disabled": disabled, "answered": self.answered}


def show(widget: w.Widget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def picker(description: str, options: Sequence[Any]) -> w.Dropdown:
    style, layout = {"description_width": "auto"}, {"width": "auto"}
    return w.Dropdown(description=description, options=options, style=style, layout=layout)


def row(*children: w.Widget) -> w.HBox:
    return classed(w.HBox(children), "wb-row")


def classed(widget: Any, name: str) -> Any:
    widget.add_class(name)
    return widget
