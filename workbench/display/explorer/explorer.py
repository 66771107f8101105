"""`explore`: the recipe as something to push around. Every control in the widget calls a method here."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from workbench.display.explorer import reasons
from workbench.display.explorer.access import Access
from workbench.display.explorer.opening import first_solution
from workbench.display.explorer.solution import Problem, Solution, as_patterns, layers_named
from workbench.display.explorer.work import Worker, collected_notes
from workbench.display.wording import counted, kl_name, nats, with_interval
from workbench.errors import WorkbenchError, warn
from workbench.evaluation.report import Interval
from workbench.model.memory import memory_limit
from workbench.recipe.recipe import Recipe
from workbench.searching.allocator import Allocator
from workbench.searching.result import SearchResult
from workbench.searching.search import DEFAULT_TRIALS
from workbench.searching.space import Constraints
from workbench.sensitivity import cache
from workbench.sensitivity.table import Sensitivity
from workbench.targets import target_named
from workbench.targets.base import write_config
from workbench.targets.sizes import Size
from workbench.util.console import size_text
from workbench.util.files import PathLike, as_path

if TYPE_CHECKING:
    import ipywidgets
    import optuna

    from workbench.display.explorer.view import View
    from workbench.writer.quantization import Checkpoint

_UNDO_DEPTH = 100


class Message(NamedTuple):
    text: str = ""
    kind: Literal["info", "error", "busy"] = "info"
    place: Literal["map", "actions"] = "map"  # Near the control that caused it.
    progress: float | None = None


def explore(
    sensitivity: Sensitivity | SearchResult | PathLike,
    budget: str | float | None = None,
    bits: Sequence[int] | None = None,
    target: str | None = None,
    *,
    group_sizes: Sequence[int] | None = None,
    rounding: str | None = None,
    pins: Mapping[str, int] | None = None,
    fuse: bool | None = None,
    tensor_parallel: int | None = None,
    head: bool | None = None,
    act_bits: int | None = None,
    model: PathLike | None = None,
    max_memory: str | int | None = None,
    device: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
) -> "Explorer":
    """Open the explorer on an analysis or its file, a search result, or the folder of a `run`.

    Options are as for `search`. Left out, they are those of the given search, or else the defaults; the budget
    then starts a quarter of the way from the narrowest width to 8 bits. The model is needed only to refine,
    measure and write.
    """
    constraints = _given(
        {"target": target, "bits": bits, "group_sizes": group_sizes, "act_bits": act_bits, "pins": pins}
    )
    constraints |= _given({"fuse": fuse, "tensor_parallel": tensor_parallel, "head": head})
    running = {"device": device, "trust_remote_code": trust_remote_code, "max_memory": memory_limit(max_memory)}
    access = Access(model, running)
    with collected_notes() as notes:
        solution = first_solution(sensitivity, budget, constraints, rounding, access)
    return Explorer(solution, Worker(access, seed), notes)


def _given(options: Mapping[str, object]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


class Explorer:
    """Made by `explore`. A refused change raises WorkbenchError, shows in the widget, and changes nothing."""

    def __init__(self, solution: Solution, worker: Worker, notes: Sequence[str]) -> None:
        self._solution = self._first = solution
        self._worker, self._history = worker, list[Solution]()
        self._selected: str | None = None  # A layer's name.
        self._colour = "bits"
        self._message = Message(" ".join(dict.fromkeys(notes)))
        self._busy = threading.Lock()
        self._listeners: list[Callable[[], None]] = []
        self._reporting = threading.local()  # `.quietly`: the widget made this call, and shows its notes itself.
        cache.remember(self.sensitivity)

    # State

    @property
    def recipe(self) -> Recipe:
        """Always the current one."""
        return self._solution.recipe

    @property
    def budget(self) -> int:
        """In bytes."""
        return self._solution.budget

    @property
    def size(self) -> Size:
        return self._solution.size

    @property
    def pins(self) -> dict[str, int]:
        """In the form that `search` takes."""
        return dict(self._constraints.pins)

    @property
    def predicted_kl(self) -> float:
        return self._solution.predicted_kl

    @property
    def measured_kl(self) -> float | None:
        """On the confirmation text; None until this very recipe has been measured."""
        return self._solution.measured_kl

    @property
    def price(self) -> reasons.Price:
        """What the pins cost in predicted KL, and which modules paid."""
        return reasons.price(self._solution)

    @property
    def sensitivity(self) -> Sensitivity:
        return self._allocator.sensitivity

    @property
    def study(self) -> "optuna.Study | None":
        """Of the search that gave the current recipe."""
        return self._solution.study

    @property
    def widget(self) -> "ipywidgets.Widget":
        """For a layout of your own."""
        return self._view.box

    # Changes

    def set_budget(self, budget: str | float) -> None:
        """Such as 127300000, "128MB", "30%" or "5.3bpw"."""
        with self._acting("map"):
            self._go(Solution.solved(self._solution.problem, budget))

    def set_menu(
        self,
        bits: Sequence[int] | None = None,
        target: str | None = None,
        *,
        group_sizes: Sequence[int] | None = None,
        rounding: str | None = None,
        act_bits: int | None = None,
    ) -> None:
        """Change what the search may choose from. The budget and the pins stay."""
        with self._acting("map"):
            if target is not None and not target_named(target).rounds_inputs:
                act_bits = act_bits or 16
            given = _given({"bits": bits, "target": target, "group_sizes": group_sizes, "act_bits": act_bits})
            constraints, rounding = replace(self._constraints, **given), rounding or self._solution.problem.rounding
            self._solve(
                Problem.of(self.sensitivity, constraints, rounding, self._worker.access, self._tell), "That menu"
            )

    def pin(self, layers: str, bits: int) -> None:
        """Fix the width of a layer, a fused module or a pattern, and of their fused partners. The rest re-solves."""
        with self._acting("map"):
            named = self._with_partners(layers)
            self._selected = named[0]
            self._repin(self._solution.problem.pinned_layers() | dict.fromkeys(named, bits), f"{layers} at {bits} bits")

    def unpin(self, layers: str | None = None) -> None:
        """Release some pins, or all."""
        with self._acting("map"):
            pins = self._solution.problem.pinned_layers()
            released = set(pins if layers is None else self._with_partners(layers))
            if layers is not None and not released & pins.keys():
                raise WorkbenchError(f"{layers} is not pinned. `pins` lists what is.")
            self._repin({name: bits for name, bits in pins.items() if name not in released}, None)

    def undo(self) -> None:
        with self._acting("map"):
            if self._history:
                self._solution = self._history.pop()

    def reset(self) -> None:
        """Back to the opening state. This too can be undone."""
        with self._acting("map"):
            self._go(self._first)

    def why(self, layer: str) -> reasons.Why:
        """Why a layer has its width. The widget shows the same, and opens a block's experts."""
        problem = self._solution.problem
        first, *more = problem.numbers_of(layer)
        if more:
            name = problem.space.decisions[first].name
            raise WorkbenchError(f"{layer} matches {1 + len(more)} modules. Name one, such as {name}.")
        self._selected = next(x.name for x in layers_named(layer, problem.space.layout) if x.name in problem.owners)
        self._notify()
        return reasons.why(self._solution, first)

    def colour_by(self, what: Literal["bits", "sensitivity"]) -> None:
        if what not in ("bits", "sensitivity"):
            raise WorkbenchError(f"Cannot colour by {what!r}. Use 'bits' or 'sensitivity'.")
        self._colour = what
        self._notify()

    # Actions

    def refine(self, trials: int = DEFAULT_TRIALS) -> None:
        """Run measured Optuna trials at this budget. Stopped or repeated, it keeps the trials that finished."""
        with self._acting("actions"):
            self._worker.stopping.clear()
            self._go(self._worker.refine(self._solution, trials, self._tell))
            facts: Mapping[str, Any] = self._solution.facts
            outcome = f"trial {facts['winning_trial']} beat the plain knapsack's {nats(facts['knapsack_kl'])}"
            self._say(
                f"Measured KL is {nats(facts['measured_kl'])} after {counted(facts['trials'], 'trial')}: "
                f"{outcome if facts['winning_trial'] else 'none beat the plain knapsack on fresh text'}."
            )

    def stop(self) -> None:
        """End `refine` after the trial in progress."""
        self._worker.stopping.set()
        if self._message.kind == "busy":
            self._tell("Stopping after the trial in progress…", self._message.progress)

    def measure(self) -> Interval:
        """KL of the current recipe on held-out text, in nats per token, with its 95% interval."""
        with self._acting("actions"):
            measured = self._worker.measure(self._solution, self._tell)
            self._solution = replace(self._solution, measured=measured)
            self._say(f"Measured KL is {with_interval(measured)} nats per token, with its 95% interval.")
        return measured

    def save(self, path: PathLike) -> Path:
        with self._acting("actions"):
            self._say(f"Saved the recipe as {self.recipe.save(path)}.")
        return as_path(path)

    def export(self, path: PathLike) -> Path:
        """Write the target's own config."""
        with self._acting("actions"):
            space = self._solution.problem.space
            write_config(as_path(path), space.target.export_for(space.layout, space.assignment(self._solution.choice)))
            self._say(f"Exported the {space.target.name} config as {path}. {space.target.usage(str(path)) or ''}")
        return as_path(path)

    def quantize(self, out: PathLike) -> "Checkpoint":
        """Write the checkpoint into the folder `out`."""
        with self._acting("actions"):
            checkpoint = self._worker.write(self._solution, out, self._tell)
            self._say(f"Wrote {checkpoint.path}: {checkpoint.size}.")
        return checkpoint

    # Display

    def __repr__(self) -> str:
        measured = "" if self.measured_kl is None else f", measured {nats(self.measured_kl)}"
        return (
            f"Explorer of {self.sensitivity.layout.name}: {self.size}, within {size_text(self.budget)}; "
            f"{kl_name(self.sensitivity)} {nats(self.predicted_kl)}{measured}; {counted(len(self.pins), 'pin')}"
        )

    def _ipython_display_(self) -> None:
        self._view.display()

    @cached_property
    def _view(self) -> "View":
        from workbench.display.explorer.view import View

        return View(self)

    # Under the same names as a search result's, so that the plots take either.

    @property
    def _allocator(self) -> Allocator:
        return self._solution.problem.allocator

    @property
    def _choice(self) -> list[int]:
        return self._solution.choice

    @property
    def _constraints(self) -> Constraints:
        return self._solution.problem.space.constraints

    def _with_partners(self, pattern: str) -> list[str]:
        space = self._solution.problem.space
        named = dict.fromkeys(layer.name for layer in layers_named(pattern, space.layout))
        groups = space.target.decisions(space.layout, space.constraints.fuse).values()
        partners = (x.name for group in groups if any(x.name in named for x in group) for x in group)
        return list(named | dict.fromkeys(partners))

    def _repin(self, pins: Mapping[str, int], added: str | None) -> None:
        patterns = as_patterns(pins, self.sensitivity.layout)
        problem = self._solution.problem.repinned(patterns, self._worker.access, self._tell)
        self._solve(problem, f"Pinning {added}" if added else "Releasing that pin")

    def _solve(self, problem: Problem, change: str) -> None:
        if (needed := problem.space.smallest.bytes) > self.budget:
            raise WorkbenchError(
                f"{change} needs a budget of {size_text(needed)} ({needed:,} bytes), which is "
                f"{size_text(needed - self.budget)} more than now. Raise the budget first."
            )
        self._go(Solution.solved(problem, min(self.budget, problem.reach[1])))

    def _go(self, solution: Solution) -> None:
        if solution is not self._solution:
            self._history = [*self._history[1 - _UNDO_DEPTH :], self._solution]
            self._solution = solution
            cache.remember(self.sensitivity)

    @contextmanager
    def _acting(self, place: Literal["map", "actions"]) -> Iterator[None]:
        """One change at a time, with its outcome shown in the widget."""
        if not self._busy.acquire(blocking=False):
            raise WorkbenchError("The explorer is still working. Wait for it, or call stop().")
        self._message = Message(place=place)
        try:
            with collected_notes() as notes:
                yield
            outcome = "" if self._message.kind == "busy" else self._message.text
            self._message = Message(" ".join([outcome, *dict.fromkeys(notes)]).strip(), place=place)
        except BaseException as error:
            known = isinstance(error, WorkbenchError | OSError)
            self._message = Message(str(error) if known else f"Stopped by {error!r}.", "error", place)
            raise
        finally:
            self._busy.release()
            self._notify()
        if not getattr(self._reporting, "quietly", False):
            for note in dict.fromkeys(notes):
                warn(note)

    def _say(self, text: str) -> None:
        self._message = Message(text, "info", "actions")

    def _tell(self, text: str, progress: float | None) -> None:
        self._message = Message(text, "busy", self._message.place, progress)
        self._notify()

    def _notify(self) -> None:
        for listener in self._listeners:
            listener()
