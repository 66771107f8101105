"""ipywidgets controls around the board. Each calls the explorer, and shows the state that is published."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import ipywidgets as w
from IPython.display import display

from workbench.display import markup
from workbench.display.explorer import scene
from workbench.display.explorer.actions import Actions
from workbench.display.explorer.controls import Board, Slider, classed, picker, row, show
from workbench.display.explorer.rewording import reworded
from workbench.display.explorer.solution import Problem, Solution
from workbench.display.explorer.state import ExplorerState, StateStore
from workbench.display.explorer.still import Still
from workbench.display.figures import Point
from workbench.display.wording import caveats, kl_name, nats
from workbench.errors import WorkbenchError, collected_notes
from workbench.schemes.roundings import ROUNDINGS
from workbench.targets import TARGETS
from workbench.util.console import size_text

if TYPE_CHECKING:
    from workbench.display.explorer.explorer import Explorer

_NEXT, _EXPLAIN = "next", "explain"


class View:
    def __init__(self, explorer: "Explorer", store: StateStore) -> None:
        self._explorer, self._store = explorer, store
        self._shown: object = None  # What the catalogue was made from.
        self._measured: dict[tuple[str, str, int], Point] = {}
        self._dragged: tuple[str | None, Solution | None] = (None, None)
        self._refreshing, self._lock = False, threading.RLock()

        self.header, self.board, self.actions = w.HTML(), Board(), Actions(explorer, store, self._attempt)
        self._still = Still(store, lambda output: self.board.set_trait("still", output))
        self.board.on_msg(lambda _, event, __: self._attempt(lambda: self._on_board(event)))
        self.box = classed(w.VBox([self.header, *self._controls(), self.board, *self.actions.rows]), "wb-explorer")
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
        self.budget = Slider()
        self.bpw = w.FloatText(step=0.05, layout={"width": "76px"})
        self.target = picker("Target", list(TARGETS))
        self.rounding = picker("Rounding", list(ROUNDINGS))
        self.widths, self.groups = classed(w.HBox(), "wb-toggles"), classed(w.HBox(), "wb-toggles")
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
        widths = row(w.Label("Widths"), self.widths)
        return [
            row(self.budget, self.bpw, classed(w.Label("bits per weight"), "wb-unit")),
            row(self.target, self.rounding, widths, self.group_menu, self.inputs, self.embedding),
            row(self.colour, self.brush, classed(w.Box(), "wb-spacer"), self.undo, self.reset),
        ]

    # From the controls to the explorer

    def _attempt(self, action: Callable[[], object]) -> None:
        self._store.change(clicked=True)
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
        self.header.value = markup.page(solution.model_name, markup.figures(*numbers))

        measured = [point for key, point in self._measured.items() if key[:2] == kind]
        self.board.scene = scene.scene(solution, self.board.catalogue["schemes"], state.selected, measured) | {
            "colour": state.colour,
            "hint": self._hint(),
            "busy": message.kind == "busy",
            "message": message._asdict() if message.place == "map" else None,
            "notes": [reworded(note) for note in caveats(solution.sensitivity) + solution.notes],
            "others": [point._asdict() for point in state.others if point.kl > 0],
            "code": solution.code,
        }

    def _hint(self) -> str:
        if self.brush.value == _EXPLAIN:
            return "Click a cell to see why it has its width."
        return "Click a cell to pin it, and again to release it. Shift-click only explains."

    def _show_controls(self, state: ExplorerState) -> None:
        solution, space, message = state.solution, state.solution.problem.space, state.message
        largest = space.largest
        self.bpw.value = round(largest.bpw - 8 * max(0, largest.bytes - solution.budget) / space.weights, 2)
        self.target.value, self.rounding.value = space.target.name, solution.problem.allocator.rounding
        self.colour.value = state.colour
        _tick(self.widths.children, (*space.target.rules.widths, 16), space.bits)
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


def _tick(toggles: Iterable[w.ToggleButton], values: Iterable[int], chosen: Iterable[int]) -> None:
    for toggle, value in zip(toggles, values, strict=True):
        toggle.value = value in chosen
