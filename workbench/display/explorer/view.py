"""ipywidgets controls around the board. Each calls the explorer, and shows the state that is published."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anywidget
import ipywidgets as w
import traitlets
from IPython.display import display

from workbench.display import markup
from workbench.display.explorer import scene
from workbench.display.explorer.solution import Problem, Solution
from workbench.display.explorer.state import ExplorerState, StateStore
from workbench.display.explorer.still import Still
from workbench.display.figures import Point
from workbench.display.wording import caveats, kl_name, nats, size_unit
from workbench.errors import WorkbenchError, collected_notes
from workbench.schemes.roundings import ROUNDINGS
from workbench.searching.settings import REFINING_TRIALS
from workbench.targets import TARGETS
from workbench.util.console import size_text
from workbench.util.files import as_path

if TYPE_CHECKING:
    from workbench.display.explorer.explorer import Explorer

_DRAG_SECONDS = 0.6  # Slider moves closer together than this are one drag, and one step to undo.
_NEXT, _EXPLAIN = "next", "explain"


class Board(anywidget.AnyWidget):
    """The heat map, the frontier and their panels."""

    _esm = Path(__file__).with_name("board.js").read_text(encoding="utf-8")
    _css = Path(__file__).with_name("board.css").read_text(encoding="utf-8")
    catalogue = traitlets.Dict().tag(sync=True)
    scene = traitlets.Dict().tag(sync=True)


class View:
    def __init__(self, explorer: "Explorer", store: StateStore) -> None:
        self._explorer, self._store, self._still = explorer, store, Still(store)
        self._shown: object = None  # What the catalogue was made from.
        self._measured: dict[tuple[str, str, int], Point] = {}
        self._written: set[Path] = set()
        self._dragged: tuple[float, Solution | None] = (0.0, None)
        self._refreshing, self._lock = False, threading.RLock()
        self._refining = False
        self.job: threading.Thread | None = None

        self.header, self.status = w.HTML(), w.HTML()
        self.board = Board()
        self.board.on_msg(lambda _, event, __: self._attempt(lambda: self._on_board(event)))
        self.box = _classed(w.VBox([self.header, *self._controls(), self.board, *self._actions()]), "wb-explorer")
        store.subscribe(self._refresh)
        self._refresh()

    def display(self) -> None:
        """Two outputs. The live one hides the picture, which is what remains without a kernel."""
        bundle = self.box._repr_mimebundle_() | {"text/plain": "The explorer. Run this cell in Jupyter to use it."}
        self.box.add_class("wb-has-still")
        display(bundle, raw=True, metadata={"tags": ["needs-kernel"]})  # By which nbconvert can leave it out.
        self._still.display()

    def _controls(self) -> list[w.Widget]:
        explorer = self._explorer
        self.budget = _classed(w.FloatSlider(description="Budget"), "wb-budget")
        self.bpw = w.FloatText(step=0.05, layout={"width": "76px"})
        self.target = _picker("Target", list(TARGETS))
        self.rounding = _picker("Rounding", list(ROUNDINGS))
        self.widths, self.groups = _classed(w.HBox(), "wb-toggles"), _classed(w.HBox(), "wb-toggles")
        self.group_menu = _row(w.Label("Groups"), self.groups)
        self.inputs = _picker("Inputs", (("16-bit", 16),))
        self.embedding = w.Checkbox(description="Embedding and head", indent=False, layout={"width": "auto"})
        self.colour = _picker("Colour by", ("bits", "sensitivity"))
        self.brush = _picker("A click", ())
        self.undo = self._button("Undo", explorer.undo)
        self.reset = self._button("Reset", explorer.reset)
        self._follow(self.budget, self._on_slider)
        self._follow(self.bpw, lambda value: explorer.set_budget(f"{value}bpw"))
        self._follow(self.target, lambda name: explorer.set_menu(target=name))
        self._follow(self.rounding, lambda name: explorer.set_menu(rounding=name))
        self._follow(self.inputs, lambda bits: explorer.set_menu(act_bits=bits))
        self._follow(self.embedding, lambda searched: explorer.set_menu(embedding=searched))
        self._follow(self.colour, explorer.colour_by)
        self._follow(self.brush, lambda _: self._refresh())
        widths = _row(w.Label("Widths"), self.widths)
        return [
            _row(self.budget, self.bpw, _classed(w.Label("bits per weight"), "wb-unit")),
            _row(self.target, self.rounding, widths, self.group_menu, self.inputs, self.embedding),
            _row(self.colour, self.brush, _classed(w.Box(), "wb-spacer"), self.undo, self.reset),
        ]

    def _actions(self) -> list[w.Widget]:
        explorer = self._explorer
        self.trials = w.BoundedIntText(REFINING_TRIALS, min=1, max=10_000, layout={"width": "60px"})
        self.refine = self._button("Refine with Optuna", self._on_refine)
        self.stop = self._button("Stop", explorer.stop)
        self.measure = self._button("Measure KL", lambda: self._start(explorer.measure))
        self.folder = w.Text("out/explored", description="Folder", style={"description_width": "auto"})
        self.folder.layout.width = "190px"
        self.save = self._button("Save recipe", lambda: self._write(explorer.save, "recipe.json"))
        self.export = self._button("Export config", self._on_export)
        self.quantize = self._button("Write checkpoint", self._on_quantize)
        self.progress = _classed(w.FloatProgress(max=1.0, layout={"width": "140px"}), "wb-progress")
        running = (self.refine, self.trials, _classed(w.Label("trials"), "wb-unit"), self.stop, self.measure)
        writing = _row(self.folder, self.save, self.export, self.quantize)
        actions = _classed(_row(*running, _classed(w.Box(), "wb-spacer"), writing), "wb-actions")
        return [actions, _classed(w.HBox([self.progress, self.status]), "wb-status")]

    # From the controls to the explorer

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            with collected_notes():  # The state's message has them, and there is no cell to warn in.
                action()
        except (WorkbenchError, OSError) as error:
            self._store.refuse(str(error))

    def _follow(self, control: w.Widget, action: Callable[[Any], object]) -> None:
        def changed(change: Any) -> None:
            with self._lock:
                by_user = not self._refreshing
            if by_user:
                self._attempt(lambda: action(change.new))

        control.observe(changed, "value")

    def _button(self, label: str, action: Callable[[], object]) -> w.Button:
        button = w.Button(description=label, layout={"width": "auto"})
        button.on_click(lambda _: self._attempt(action))
        return button

    def _on_slider(self, value: float) -> None:
        explorer, (low, high) = self._explorer, self._store.state.solution.problem.reach
        if self._slider_shows(
            self._store.state.solution
        ):  # The browser's echo of our own value, give or take float noise.
            return
        then, reached = self._dragged
        continuing = time.monotonic() - then < _DRAG_SECONDS and reached is self._store.state.solution
        explorer.set_budget(min(max(round(value * size_unit(high)[1]), low), high))
        if continuing:
            self._store.join_last_steps()
        self._dragged = time.monotonic(), self._store.state.solution

    def _on_board(self, event: dict[str, Any]) -> None:
        explorer, kind = self._explorer, event["kind"]
        if kind == "budget":
            explorer.set_budget(int(event["bytes"]))
        elif kind == "pin":
            explorer.pin(event["layer"], event["bits"])
        elif kind == "unpin":
            explorer.unpin(event["layer"])
        elif kind == "explain" or self.brush.value == _EXPLAIN or self._is_folded(event["layer"]):
            explorer.why(event["layer"])
        else:
            self._on_cell(event["layer"])

    def _is_folded(self, layer: str) -> bool:
        """The first click on a block's experts opens them, and only the next pins."""
        problem, selected = self._store.state.solution.problem, self._store.state.selected
        is_open = problem.owners.get(selected or "") == problem.owners.get(layer)
        return bool(problem.space.layout.by_name[layer].container) and not is_open

    def _on_cell(self, layer: str) -> None:
        explorer, solution = self._explorer, self._store.state.solution
        number, bits = solution.problem.numbers_of(layer)[0], self.brush.value
        now = solution.scheme(number).bits
        if solution.problem.space.decisions[number].pinned and bits in (_NEXT, now):
            self._store.change(selected=layer)
            explorer.unpin(layer)
            return
        if bits == _NEXT:
            widths = {a.space.decisions[i].schemes[o].bits for a, i, o in solution.problem.offers(number)}
            bits = min((width for width in widths if width > now), default=min(widths))
        explorer.pin(layer, bits)

    def _on_refine(self) -> None:
        self._start(lambda: self._explorer.refine(self.trials.value), stoppable=True)

    def _on_export(self) -> None:
        target = self._store.state.solution.problem.space.target
        self._write(self._explorer.export, f"{target.name}-config{target.config.suffix}")

    def _on_quantize(self) -> None:
        out = self._path("checkpoint")
        self._start(lambda: self._explorer.quantize(out))

    def _start(self, action: Callable[[], object], stoppable: bool = False) -> None:
        """In a thread, so that the kernel stays free to hear Stop."""
        if self.job and self.job.is_alive():
            return

        def run() -> None:
            with suppress(Exception):  # The widget shows it, and a thread has no cell to raise in.
                self._attempt(action)
            self._refining = False

        self._refining = stoppable
        self.job = threading.Thread(target=run, daemon=True)
        self.job.start()

    def _path(self, name: str) -> Path:
        self._store.say("")  # So that a refusal is shown beside the buttons.
        return as_path(self.folder.value.strip() or ".") / name

    def _write(self, action: Callable[[Path], Path], name: str) -> None:
        """A button is pressed more lightly than a line is typed, so it replaces only what it wrote itself."""
        path = self._path(name)
        if path.exists() and path.resolve() not in self._written:
            raise WorkbenchError(f"{path} already exists. Choose another folder, or move that file.")
        self._written.add(action(path).resolve())

    # From the explorer to the controls

    def _refresh(self, _: ExplorerState | None = None) -> None:
        with self._lock:  # The newest state, since another thread may have published while this one waited.
            state, self._refreshing = self._store.state, True
            problem = state.solution.problem
            try:
                with self.board.hold_sync():
                    if (problem.free, problem.off_menu) != self._shown:
                        self._show_problem(problem)
                    self._show_solution(state)
                self._show_controls(state)
            finally:
                self._refreshing = False

    def _show_problem(self, problem: Problem) -> None:
        self._shown, space = (problem.free, problem.off_menu), problem.space
        self.board.catalogue = scene.catalogue(problem)
        unit, factor = size_unit(problem.reach[1])
        low, high = (size / factor for size in problem.reach)
        digits = max(0, 3 - math.floor(math.log10(max(high - low, high / 100))))
        with self.budget.hold_trait_notifications():
            self.budget.min = math.floor(low * 10**digits) / 10**digits
            self.budget.max = math.ceil(high * 10**digits) / 10**digits
        self.budget.step, self.budget.readout_format = 10**-digits, f".{digits}f"
        self.budget.description = f"Budget, {unit}"
        self._toggles(self.widths, (*space.target.rules.widths, 16), "bits")
        self._toggles(self.groups, space.target.rules.group_sizes, "group_sizes")
        self.inputs.options = [(f"{bits}-bit", bits) for bits in (16, *reversed(space.target.rules.input_widths))]
        brushes = [("pins at the next width", _NEXT), *((f"pins at {bits} bits", bits) for bits in space.bits)]
        brush, self.brush.options = self.brush.value, [*brushes, ("only explains", _EXPLAIN)]
        self.brush.value = brush if brush in (*space.bits, _EXPLAIN) else _NEXT

    def _toggles(self, box: w.HBox, values: Sequence[int], setting: str) -> None:
        names = ["row" if value == -1 else str(value) for value in values]
        if names == [toggle.description for toggle in box.children]:
            return

        def changed(_: bool) -> None:
            chosen: Any = [value for value, toggle in zip(values, box.children, strict=True) if toggle.value]
            self._explorer.set_menu(**{setting: chosen})

        for toggle in box.children:
            toggle.close()
        box.children = [w.ToggleButton(description=name, layout={"width": "auto"}) for name in names]
        for toggle in box.children:
            self._follow(toggle, changed)

    def _show_solution(self, state: ExplorerState) -> None:
        solution, space, message = state.solution, state.solution.problem.space, state.message
        kind = space.target.name, solution.problem.allocator.rounding
        numbers = [(size_text(solution.size.bytes), "size"), (f"{solution.size.bpw:.2f}", "bits per weight")]
        numbers.append((size_text(solution.bytes_per_token), "read per token"))
        numbers.append((nats(solution.predicted_kl), f"{kl_name(solution.sensitivity)}, nats per token"))
        if (kl := solution.measured_kl) is not None:
            numbers.append((nats(kl), "measured KL"))
            self._measured[*kind, solution.size.bytes] = Point(
                "measured", solution.size.bytes, *(solution.measured or [kl] * 3)
            )
        self.header.value = markup.page(space.layout.name, markup.figures(*numbers))

        measured = [point for key, point in self._measured.items() if key[:2] == kind]
        self.board.scene = scene.scene(solution, self.board.catalogue["schemes"], state.selected, measured) | {
            "colour": state.colour,
            "hint": self._hint(),
            "busy": message.kind == "busy",
            "message": message._asdict() if message.place == "map" else None,
            "notes": caveats(solution.sensitivity) + solution.notes,
        }

    def _slider_place(self, solution: Solution) -> float:
        """On a step: the browser would round any other value to one, and send that back as if the user had moved it."""
        return round(solution.budget / size_unit(solution.problem.reach[1])[1], round(-math.log10(self.budget.step)))

    def _slider_shows(self, solution: Solution) -> bool:
        return abs(self.budget.value - self._slider_place(solution)) < self.budget.step / 2

    def _hint(self) -> str:
        if self.brush.value == _EXPLAIN:
            return "Click a cell to see why it has its width."
        return "Click a cell to pin it, and again to release it. Shift-click only explains."

    def _show_controls(self, state: ExplorerState) -> None:
        solution, space, message = state.solution, state.solution.problem.space, state.message
        if not self._slider_shows(solution):
            self.budget.value = self._slider_place(solution)
        largest = space.largest
        self.bpw.value = round(largest.bpw - 8 * max(0, largest.bytes - solution.budget) / space.weights, 2)
        self.target.value, self.rounding.value = space.target.name, solution.problem.allocator.rounding
        self.colour.value = state.colour
        _tick(self.widths.children, (*space.target.rules.widths, 16), space.bits)
        _tick(self.groups.children, space.target.rules.group_sizes, space.group_sizes)
        self.inputs.value = space.constraints.act_bits
        _show(self.inputs, bool(space.target.rules.input_widths))
        self.embedding.value, rules = space.constraints.embedding, space.target.rules
        _show(self.embedding, not (rules.why_embedding_kept(space.source) or rules.searches(space.source.layers[0])))
        _show(
            self.group_menu, not space.target.rules.menu(space.bits, [])
        )  # Some targets have one size for each width.

        busy = message.kind == "busy"
        settings = (self.budget, self.bpw, self.target, *self.widths.children, *self.groups.children)
        actions = (self.trials, self.refine, self.measure, self.save, self.export, self.quantize)
        for control in (*settings, self.inputs, self.embedding, *actions):
            control.disabled = busy
        self.rounding.disabled = self.quantize.disabled = busy
        self.undo.disabled, self.reset.disabled = busy or not state.history, busy or solution is state.first
        self.stop.disabled = not (busy and self._refining)
        _show(self.progress, busy and message.place == "actions")
        self.progress.value = message.progress or 0.0
        (self.progress.add_class if message.progress is None else self.progress.remove_class)("wb-unknown")
        shown = message.text if message.place == "actions" else ""
        self.status.value = markup.tag("div", shown, class_=f"wb-message wb-{message.kind}") if shown else ""


def _show(widget: w.Widget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def _tick(toggles: Iterable[w.ToggleButton], values: Iterable[int], chosen: Iterable[int]) -> None:
    for toggle, value in zip(toggles, values, strict=True):
        toggle.value = value in chosen


def _picker(description: str, options: Sequence[Any]) -> w.Dropdown:
    style, layout = {"description_width": "auto"}, {"width": "auto"}
    return w.Dropdown(description=description, options=options, style=style, layout=layout)


def _row(*children: w.Widget) -> w.HBox:
    return _classed(w.HBox(children), "wb-row")


def _classed(widget: Any, name: str) -> Any:
    widget.add_class(name)
    return widget
