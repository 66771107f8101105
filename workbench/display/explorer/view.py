"""ipywidgets controls around the board. Each calls the explorer, and shows the state that is published."""

import base64
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anywidget
import ipywidgets as w
import traitlets
from IPython.display import DisplayHandle, display
from matplotlib.figure import Figure

from workbench.display import markup, plots
from workbench.display.explorer import scene
from workbench.display.explorer.saving import is_same_state
from workbench.display.explorer.solution import ExplorerSolution, Problem
from workbench.display.explorer.state import ExplorerState, StateStore, reworded
from workbench.display.figures import Point
from workbench.display.html import heat_map
from workbench.display.plots.canvas import TEXT_SIZE, THEMES, plain, png
from workbench.display.plots.frontiers import lay_over
from workbench.display.plots.maps import map_height
from workbench.display.style import caveats, counted, size_unit, width_colour
from workbench.errors import WorkbenchError, collected_notes
from workbench.recipe.recipe import Recipe
from workbench.schemes.custom import definition_of
from workbench.schemes.roundings import ROUNDINGS
from workbench.searching.options import REFINING_TRIALS
from workbench.sensitivity.lookup import SENSITIVITY_FILE
from workbench.sensitivity.table import Sensitivity
from workbench.targets import TARGETS
from workbench.targets.simulated import SIMULATED
from workbench.util.console import nats, size_text
from workbench.util.files import as_path
from workbench.writer.export import exported_files

if TYPE_CHECKING:
    from workbench.display.explorer.explorer import Explorer


# The widgets that the explorer is made of.


def _beside(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


class Board(anywidget.AnyWidget):
    """The heat map, the frontier and their panels."""

    _esm, _css = _beside("board.js"), _beside("board.css")
    catalogue = traitlets.Dict().tag(sync=True)
    scene = traitlets.Dict().tag(sync=True)
    still = traitlets.Dict().tag(sync=True)  # The notebook's output with the latest image.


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


# The row of buttons that run the model or write files.

Action = Callable[[], object]


class Actions:
    """A button is pressed more lightly than a line is typed, so it asks before it replaces anything."""

    def __init__(self, explorer: "Explorer", store: StateStore, attempt: Callable[[Action], None]) -> None:
        self._explorer, self._store, self._attempt = explorer, store, attempt
        self._refining = False
        self._asked: tuple[object, Action] | None = None  # The message with the question, and what a yes does.
        self.job: threading.Thread | None = None

        self.trials = w.BoundedIntText(REFINING_TRIALS, min=1, max=10_000, layout={"width": "78px"})
        self.refine = self.button("Refine with Optuna", self._on_refine)
        self.stop = self.button("Stop", explorer.stop)
        self.measure = self.button("Measure KL", lambda: self._start(explorer.measure))
        self.folder = w.Text("out/explored", description="Folder", style={"description_width": "auto"})
        self.folder.layout.width = "190px"
        self.folder.observe(lambda _: self._withdraw_question(), "value")
        self.save = self.button("Save recipe", self._on_save)
        self.export = self.button("Export config", self._on_export)
        self.quantize = self.button("Write checkpoint", self._on_quantize)
        self.replace, self.keep = self.button("Replace", self._on_replace), self.button("Keep", self._on_keep)
        self.progress = classed(w.FloatProgress(max=1.0, layout={"width": "140px"}), "wb-progress")
        self.status = w.HTML()
        running = (self.refine, self.trials, classed(w.Label("trials"), "wb-unit"), self.stop, self.measure)
        writing = row(self.folder, self.save, self.export, self.quantize)
        self.rows = [
            classed(row(*running, classed(w.Box(), "wb-spacer"), writing), "wb-actions"),
            classed(w.HBox([self.progress, self.status, self.replace, self.keep]), "wb-status"),
        ]

    def button(self, label: str, action: Action) -> w.Button:
        button = w.Button(description=label, layout={"width": "auto"})
        button.on_click(lambda _: self._attempt(action))
        return button

    def show(self, state: ExplorerState) -> None:
        message = state.message
        busy = message.kind == "busy"
        for control in (self.trials, self.refine, self.measure, self.save, self.export, self.quantize):
            control.disabled = busy
        for control in (self.export, self.quantize):
            show(control, state.solution.space.target.rules.written)
        self.stop.disabled = not (busy and self._refining)
        if self._asked and self._asked[0] is not message:  # Any other change withdraws the question.
            self._asked = None
        for answer in (self.replace, self.keep):
            show(answer, self._asked is not None)
        show(self.progress, busy and message.place == "actions")
        self.progress.value = message.progress or 0.0
        (self.progress.add_class if message.progress is None else self.progress.remove_class)("wb-unknown")
        shown = message.text if message.place == "actions" else ""
        self.status.value = markup.tag("div", shown, class_=f"wb-message wb-{message.kind}") if shown else ""

    def _on_refine(self) -> None:
        self._start(lambda: self._explorer.refine(self.trials.value), stoppable=True)

    def _on_save(self) -> None:
        """Save the recipe with the analysis, so that the folder reopens on any machine."""
        explorer, recipe, analysis = self._explorer, self._path("recipe.json"), self._path(SENSITIVITY_FILE)
        has_analysis = False
        with suppress(WorkbenchError):
            has_analysis = Sensitivity.load(analysis).key == explorer.sensitivity.key

        def save() -> None:
            explorer.sensitivity.save(analysis)  # Also over the same one, since refining has added to it.
            explorer.save(recipe)

        self._unless_replacing([recipe] if has_analysis else [recipe, analysis], save)

    def _on_export(self) -> None:
        (target := self._store.state.solution.space.target).require_written()
        path = self._path(f"{target.name}-config{target.config.suffix}")
        self._unless_replacing(exported_files(path, target), lambda: self._explorer.export(path))

    def _on_quantize(self) -> None:
        out = self._path("checkpoint")
        self._unless_replacing([out], lambda: self._start(lambda: self._explorer.quantize(out)))

    def _unless_replacing(self, paths: Sequence[Path], write: Action) -> None:
        if not (taken := [str(path) for path in paths if path.is_file() or any(path.glob("*"))]):
            write()
            return
        self._store.say(f"{' and '.join(taken)} already exist{'s' * (len(taken) == 1)}.")
        self._asked = self._store.state.message, write
        self._store.publish()

    def _on_replace(self) -> None:
        asked, self._asked = self._asked, None
        if asked:
            asked[1]()

    def _withdraw_question(self) -> None:
        """It was about the folder that was named before."""
        if self._asked:
            self._store.say("")
            self._store.publish()

    def _on_keep(self) -> None:
        self._store.say("Nothing was written. Name another folder to keep both.")
        self._store.publish()

    def _start(self, action: Action, stoppable: bool = False) -> None:
        """Run an action in a thread, so that the kernel stays free to hear Stop."""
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


# The image that stands in for the explorer in a saved notebook.

_QUIET_SECONDS = 1.0  # Drawing is slower than solving, so it waits until the user pauses.


class Still:
    def __init__(self, store: StateStore, to_page: Callable[[dict[str, Any]], object]) -> None:
        """Follow the store.

        After a reload the page no longer takes updates of an output, so `to_page` hands them to the widget too.
        """
        self._latest, self._showing = store.state, threading.Lock()
        self._to_page = to_page
        store.subscribe(self._refresh_soon)
        self._handle: DisplayHandle | None = None
        self._timer: threading.Timer | None = None

    def display(self) -> None:
        self._handle = self._handle or DisplayHandle()
        self._handle.display(**self._output(self._handle, self._latest, self._image(self._latest)))

    def _refresh_soon(self, state: ExplorerState) -> None:
        """A plain map goes in at once, so that a notebook that is saved meanwhile never shows an earlier state."""
        if not (self._handle and (self._latest.solution is not state.solution or self._latest.others != state.others)):
            self._latest = self._latest if self._handle else state
            return
        if self._timer:
            self._timer.cancel()
        with self._showing:
            self._latest = state
            self._handle.update(**self._output(self._handle, state, {"text/html": _plain_map(state.solution)}))
        self._timer = threading.Timer(_QUIET_SECONDS, self._refresh, [state])
        self._timer.daemon = True
        self._timer.start()

    def _refresh(self, state: ExplorerState) -> None:
        with suppress(RuntimeError):  # The kernel is shutting down.
            image = self._image(state)
            with self._showing:
                if self._handle and state is self._latest:  # The user may have moved on while it was drawn.
                    self._handle.update(**self._output(self._handle, state, image))

    def _output(self, handle: DisplayHandle, state: ExplorerState, shown: dict[str, str]) -> dict[str, Any]:
        data = shown | {"text/plain": f"{state.solution.summary}\n{state.solution.code}"}
        metadata = {"workbench_still": handle.display_id}
        self._to_page({"output_type": "display_data", "data": data, "metadata": metadata})
        return {"obj": data, "raw": True, "metadata": metadata}

    def _image(self, state: ExplorerState) -> dict[str, str]:
        solution = state.solution
        heights = [map_height(len(solution.problem.grid.roles)), 3.0]

        def draw(figure: Figure) -> None:
            above, below = figure.subplots(2, height_ratios=heights)
            plots.bit_map(solution, ax=above, theme="light")
            plots.frontier(solution, ax=below, theme="light")
            if others := _measured_files(state):
                lay_over(below, others, size_unit(solution.space.largest.bytes)[1])
            figure.supxlabel(
                plain(_caption(solution), 200), x=0.01, ha="left", fontsize=TEXT_SIZE, color=THEMES["light"].text
            )

        return {"image/png": base64.b64encode(png(draw, sum(heights), dpi=100)).decode()}


def _caption(solution: ExplorerSolution) -> str:
    return (
        f"A still of the explorer at {size_text(solution.size.bytes)} and {solution.size.bpw:.2f} bits per weight, "
        f"{solution.sensitivity.metric.label} {nats(solution.score)}. Run the cell to use it."
    )


def _plain_map(solution: ExplorerSolution) -> str:
    grid = solution.problem.grid
    schemes = [cell.scheme(solution.assignment) for cell in grid.cells]
    cells = heat_map(grid, [width_colour(scheme.bits) for scheme in schemes], [scheme.label for scheme in schemes])
    return markup.tag("div", markup.page(_caption(solution), cells), class_="wb-still")


def _measured_files(state: ExplorerState) -> list[Point]:
    """They have no place on the axis of a metric that is not in nats."""
    return [point for point in state.others if point.kl > 0 and state.solution.sensitivity.metric.in_nats]


_NEXT, _EXPLAIN = "next", "explain"


class View:
    def __init__(self, explorer: "Explorer", store: StateStore) -> None:
        self._explorer, self._store = explorer, store
        self._shown: object = None  # What the catalogue was made from.
        self._measured: dict[tuple[str, str, int], Point] = {}
        self._dragged: tuple[str | None, ExplorerSolution | None] = (None, None)
        self._refreshing, self._lock = False, threading.RLock()

        self.header, self.board, self.actions = w.HTML(), Board(), Actions(explorer, store, self._attempt)
        self._still = Still(store, lambda output: self.board.set_trait("still", output))
        self.board.on_msg(lambda _, event, __: self._attempt(lambda: self._on_board(event)))
        self._explaining, self._last_asked = threading.Lock(), ""
        self.offer, self.restore = w.HTML(), self.actions.button("Restore", explorer.restore)
        self._offering = classed(row(self.offer, self.restore), "wb-offer")
        self.box = classed(
            w.VBox([self.header, self._offering, *self._controls(), self.board, *self.actions.rows]), "wb-explorer"
        )
        store.subscribe(self._refresh)
        self._refresh()

    def display(self) -> None:
        """Two outputs. The live one hides the image, which is what remains without a kernel."""
        bundle = self.box._repr_mimebundle_() | {"text/plain": "The explorer. Run this cell in Jupyter to use it."}
        self.box.add_class("wb-has-still")
        display(bundle, raw=True, metadata={"tags": ["needs-kernel"]})  # By which nbconvert can leave it out.
        self._still.display()

    def _controls(self) -> list[w.Widget]:
        explorer = self._explorer
        self.budget = Slider()
        self.bpw = w.FloatText(step=0.05, layout={"width": "76px"})
        self.target = picker("Target", [*TARGETS, SIMULATED.name])
        self.rounding = picker("Rounding", list(ROUNDINGS))
        self.widths, self.groups = classed(w.HBox(), "wb-toggles"), classed(w.HBox(), "wb-toggles")
        self.custom = classed(w.HTML(), "wb-unit")
        self.group_menu = row(w.Label("Groups"), self.groups)
        self.inputs = picker("Inputs", (("16-bit", 16),))
        self.embedding = w.Checkbox(description="Embedding and head", indent=False, layout={"width": "auto"})
        self.colour = picker("Colour by", ("bits", "sensitivity"))
        self.brush = picker("A click", ())
        self.undo = self.actions.button("Undo", explorer.undo)
        self.reset = self.actions.button("Reset", explorer.reset)
        self.budget.on_msg(lambda _, event, __: self._attempt(lambda: self._on_slider(event)))
        self._follow(self.bpw, lambda value: explorer.set_budget(f"{value}bpw"))
        self._follow(self.target, lambda name: explorer.set_menu(target=name))
        self._follow(self.rounding, lambda name: explorer.set_menu(rounding=name))
        self._follow(self.inputs, lambda bits: explorer.set_menu(act_bits=bits))
        self._follow(self.embedding, lambda searched: explorer.set_menu(embedding=searched))
        self._follow(self.colour, explorer.colour_by)
        self._follow(self.brush, lambda _: self._refresh())
        widths = row(w.Label("Widths"), self.widths, self.custom)
        return [
            row(self.budget, self.bpw, classed(w.Label("bits per weight"), "wb-unit")),
            row(self.target, self.rounding, widths, self.group_menu, self.inputs, self.embedding),
            row(self.colour, self.brush, classed(w.Box(), "wb-spacer"), self.undo, self.reset),
        ]

    # From the controls to the explorer

    def _attempt(self, action: Callable[[], object]) -> None:
        """Whatever the widget changes is kept as the last clicks. Python's calls are not, since they run again."""
        before = self._store.state.solution
        try:
            with collected_notes():  # The state's message has them, and there is no cell to warn in.
                action()
        except (WorkbenchError, OSError) as error:
            self._store.refuse(error.message if isinstance(error, WorkbenchError) else str(error))
        if (after := self._store.state.solution) is not before:
            self._explorer._clicks.keep(after)

    def _follow(self, control: w.Widget, action: Callable[[Any], object]) -> None:
        def changed(change: Any) -> None:
            with self._lock:
                by_user = not self._refreshing
            if by_user:
                self._attempt(lambda: action(change.new))

        control.observe(changed, "value")

    def _on_slider(self, event: dict[str, Any]) -> None:
        solution, shown = self._store.state.solution, self.budget.shown
        continuing = self._dragged[0] == event["gesture"] and self._dragged[1] is solution
        budget = max(17, round(event["value"] * shown["factor"]))  # Less could be taken for bits.
        if event["value"] == shown["low"]:  # It is rounded down to a step.
            budget = solution.problem.reach[0]
        self.budget.answered = event["move"]
        self._explorer.set_budget(budget)
        if continuing:
            self._store.join_last_steps()
        self._dragged = event["gesture"], self._store.state.solution

    def _on_board(self, event: dict[str, Any]) -> None:
        explorer, kind = self._explorer, event["kind"]
        if kind == "details":
            self._last_asked = event["layer"]
            threading.Thread(target=self._send_explanation, args=[event["layer"]], daemon=True).start()
        elif kind == "budget":
            explorer.set_budget(int(event["bytes"]))
        elif kind == "pin":
            explorer.pin(event["layer"], event["bits"])
        elif kind == "unpin":
            explorer.unpin(event["layer"])
        elif kind == "explain" or self.brush.value == _EXPLAIN or self._is_folded(event["layer"]):
            explorer.why(event["layer"])
        else:
            self._on_cell(event["layer"])

    def _send_explanation(self, name: str) -> None:
        """Send it as a message, since it quotes the calibration text and a saved notebook may keep a widget's state."""
        with self._explaining, collected_notes():
            if name != self._last_asked:
                return
            sensitivity = self._store.state.solution.sensitivity
            model = self._explorer._worker.access.at_hand(sensitivity)
            try:
                with closing(model) if model else nullcontext():
                    self.board.send(scene.explanation(sensitivity.explained(sensitivity.layout.by_name[name], model)))
            except WorkbenchError as error:
                self.board.send({"layer": name, "summary": reworded(error.message), "tables": [], "notes": []})

    def _is_folded(self, layer: str) -> bool:
        """The first click on a block's experts opens them, and only the next pins."""
        problem, selected = self._store.state.solution.problem, self._store.state.selected
        is_open = problem.owners.get(selected or "") == problem.owners.get(layer)
        return bool(problem.space.layout.by_name[layer].container) and not is_open

    def _on_cell(self, layer: str) -> None:
        explorer, solution = self._explorer, self._store.state.solution
        number, bits = solution.problem.numbers_of(layer)[0], self.brush.value
        now = solution.scheme(number).bits
        if solution.space.decisions[number].pinned and bits in (_NEXT, now):
            self._store.change(selected=layer)
            explorer.unpin(layer)
            return
        if bits == _NEXT:
            widths = {a.space.decisions[i].schemes[o].bits for a, i, o in solution.problem.offers(number)}
            bits = min((width for width in widths if width > now), default=min(widths))
        explorer.pin(layer, bits)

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
            custom = self._store.state.solution.space.constraints.custom if setting == "bits" else ()
            chosen = [*map(definition_of, custom), *chosen]
            self._explorer.set_menu(**{setting: chosen})

        for toggle in box.children:
            toggle.close()
        box.children = [w.ToggleButton(description=name, layout={"width": "auto"}) for name in names]
        for toggle in box.children:
            self._follow(toggle, changed)

    def _show_solution(self, state: ExplorerState) -> None:
        solution, space, message = state.solution, state.solution.space, state.message
        kind = space.target.name, solution.allocator.rounding
        numbers = [(size_text(solution.size.bytes), "size"), (f"{solution.size.bpw:.2f}", "bits per weight")]
        numbers.append((size_text(solution.bytes_per_token), "read per token"))
        numbers.append((nats(solution.score), solution.sensitivity.metric.axis))
        if (kl := solution.measured_kl) is not None:
            numbers.append((nats(kl), "measured KL"))
            self._measured[*kind, solution.size.bytes] = Point(
                "measured", solution.size.bytes, *(solution.measured or [kl] * 3)
            )
        self.header.value = markup.page(solution.model_name, markup.figures(*numbers))

        measured = [point for key, point in self._measured.items() if key[:2] == kind and space.metric.in_nats]
        self.board.scene = scene.scene(solution, self.board.catalogue["schemes"], state.selected, measured) | {
            "colour": state.colour,
            "hint": self._hint(),
            "busy": message.kind == "busy",
            "message": message._asdict() if message.place == "map" else None,
            "notes": [reworded(note) for note in caveats(solution.sensitivity) + solution.notes],
            "others": [point._asdict() for point in _measured_files(state)],
            "code": solution.code,
        }

    def _hint(self) -> str:
        if self.brush.value == _EXPLAIN:
            return "Click a cell to see why it has its width."
        return "Click a cell to pin it, and again to release it. Shift-click only explains."

    def _show_controls(self, state: ExplorerState) -> None:
        solution, space, message = state.solution, state.solution.space, state.message
        largest = space.largest
        self.bpw.value = round(largest.bpw - 8 * max(0, largest.bytes - solution.budget) / space.weights, 2)
        self.target.value, self.rounding.value = space.target.name, solution.rounding
        self.colour.value = state.colour
        self.custom.value = markup.tag("span", "and ", ", ".join(scheme.label for scheme in space.constraints.custom))
        show(self.custom, bool(space.constraints.custom))
        _tick(self.widths.children, (*space.target.rules.widths, 16), space.built_in_bits)
        _tick(self.groups.children, space.target.rules.group_sizes, space.group_sizes)
        show(self.groups, space.target.rules.chooses_groups)
        self.inputs.value = space.constraints.act_bits
        show(self.inputs, bool(space.target.rules.input_widths))
        self.embedding.value, rules = space.constraints.embedding, space.target.rules
        show(self.embedding, not (rules.why_embedding_kept(space.source) or rules.searches(space.source.layers[0])))
        show(self.group_menu, not rules.menu(space.bits, []))  # Some targets have one size for each width.

        busy = message.kind == "busy"
        self.budget.show(solution.problem.reach, solution.budget, busy)
        settings = (self.bpw, self.target, self.rounding, self.inputs, self.embedding)
        for control in (*settings, *self.widths.children, *self.groups.children):
            control.disabled = busy
        self.undo.disabled, self.reset.disabled = busy or not state.history, busy or solution is state.first
        self.actions.show(state)
        offer = state.offer if state.offer and not is_same_state(state.offer, solution.recipe) else None
        show(self._offering, offer is not None)
        self.offer.value, self.restore.disabled = markup.tag("span", _offered(offer)) if offer else "", busy


def _offered(recipe: Recipe) -> str:
    facts = recipe.facts
    refined = f", refined in {counted(facts.trials, 'trial')}" if facts.trials else ""
    state = f"{size_text(facts.bytes or 0)} for {recipe.target}, with {counted(len(facts.pins or ()), 'pin')}{refined}"
    return f"Your last clicks on this analysis left it at {state}."


def _tick(toggles: Iterable[w.ToggleButton], values: Iterable[int], chosen: Iterable[int]) -> None:
    for toggle, value in zip(toggles, values, strict=True):
        toggle.value = value in chosen
