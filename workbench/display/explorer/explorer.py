"""`Explorer`: the recipe as something to push around. Every control in the widget calls a method here."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from workbench.display.explorer import reasons
from workbench.display.explorer.saving import Clicks, keep_predictions, reopened
from workbench.display.explorer.solution import ExplorerSolution, Problem, Worker, as_patterns, at_least, layers_named
from workbench.display.explorer.state import Message, StateStore
from workbench.display.figures import Point
from workbench.errors import WorkbenchError
from workbench.evaluation.comparison import Comparison
from workbench.evaluation.measurement import Interval
from workbench.evaluation.report import SourceId
from workbench.recipe.recipe import Recipe
from workbench.schemes.custom import Bits
from workbench.schemes.scheme import Pin, pin_words
from workbench.searching.options import REFINING_TRIALS
from workbench.searching.space import Constraints
from workbench.sensitivity.table import Sensitivity
from workbench.targets import target_named
from workbench.targets.target import Size
from workbench.util.console import size_text
from workbench.util.files import PathLike, as_path
from workbench.util.options import with_shared_options
from workbench.writer.export import write_export

if TYPE_CHECKING:
    import ipywidgets
    import optuna

    from workbench.writer.quantization import Checkpoint


class Explorer:
    """Made by `explore`. A refused change raises WorkbenchError, shows in the widget, and changes nothing."""

    def __init__(
        self, store: StateStore, worker: Worker, clicks: Clicks, make_view: Callable[["Explorer", StateStore], Any]
    ) -> None:
        self._store, self._worker, self._clicks, self._make_view = store, worker, clicks, make_view

    # State

    @property
    def recipe(self) -> Recipe:
        """The current recipe."""
        return self.solution.recipe

    @property
    def budget(self) -> int:
        """The budget in bytes."""
        return self.solution.budget

    @property
    def size(self) -> Size:
        return self.solution.size

    @property
    def bytes_per_token(self) -> int:
        """The bytes of weights that generating one token reads."""
        return self.solution.bytes_per_token

    @property
    def pins(self) -> dict[str, Pin]:
        """The pins in the form that `search` takes."""
        return dict(self._constraints.pins)

    @property
    def predicted_kl(self) -> float | None:
        """None under a metric that is not in nats."""
        return self.solution.predicted_kl

    @property
    def score(self) -> float:
        """The sum of the layers' scores by the analysis's metric."""
        return self.solution.score

    @property
    def measured_kl(self) -> float | None:
        """The KL on the confirmation text; None until this very recipe has been measured."""
        return self.solution.measured_kl

    @property
    def price(self) -> reasons.Price:
        """What the pins cost in predicted KL, and which modules paid."""
        return reasons.price(self.solution)

    @property
    def sensitivity(self) -> Sensitivity:
        return self.solution.sensitivity

    @property
    def study(self) -> "optuna.Study | None":
        """The Optuna study of the search that gave the current recipe."""
        return self.solution.study

    @property
    def options(self) -> dict[str, Any]:
        """The budget, the menu and the pins, as arguments for `search`, `run` and `explore`."""
        return copy.deepcopy(self.solution.arguments)

    @property
    def code(self) -> str:
        """The state as a line of Python, in which `sens` stands for the analysis."""
        return self.solution.code

    @property
    def solution(self) -> ExplorerSolution:
        """The current solution, which the plots draw."""
        return self._store.state.solution

    @property
    def _constraints(self) -> Constraints:
        return self.solution.space.constraints

    # Changes

    @with_shared_options
    def set_budget(self, budget: str | float) -> None:
        """Solve the knapsack at another size.

        Args:

        Raises:
            WorkbenchError: If the budget is unreadable or below the smallest size.

        Example:
            >>> explorer.set_budget("7bpw")
            >>> explorer.size.bpw <= 7
            True
        """
        with self._store.acting("map"):
            self._store.go(ExplorerSolution.solved(self.solution.problem, budget))

    @with_shared_options
    def set_menu(
        self,
        bits: Bits | None = None,
        target: str | None = None,
        *,
        group_sizes: Sequence[int] | None = None,
        rounding: str | None = None,
        act_bits: int | None = None,
        embedding: bool | None = None,
    ) -> None:
        """Change what the search may choose from. The budget, the pins and options left at None stay.

        Args:
            bits: The widths to choose from, or "all".
            rounding: "rtn", "weighted", "gptq" or "tuned".

        Raises:
            WorkbenchError: If the target lacks those widths, or they need a larger budget.

        Example:
            >>> explorer.set_menu(bits=[4, 5, 8])
            >>> explorer.recipe.provenance["bits"]
            [4, 5, 8]
        """
        given = dict(locals())
        with self._store.acting("map"):
            dropped = {} if target is None else self.solution.problem.dropped_under(target_named(target))
            constraints = replace(self._constraints, **dropped).changed(given)
            rounding = rounding or self.solution.problem.rounding
            if constraints.bits is not None and not (set(constraints.bits) - {16} or constraints.custom):
                raise WorkbenchError("Nothing would be quantized. Keep at least one width below 16.")
            if group_sizes is not None and not group_sizes:
                raise WorkbenchError("Quantized layers need a group size. Keep at least one.")
            access, tell = self._worker.access, self._store.tell
            free = Problem.of(self.sensitivity, replace(constraints, pins={}), rounding, access, tell)
            free = replace(free, measured_by=self.solution.problem.measured_by)
            self._solve(free.repinned(self.solution.problem.pins_under(free), access, tell), "That menu")

    def pin(self, layers: str, bits: Pin) -> None:
        """Fix a width or a type, and solve the rest again.

        Args:
            layers: A layer, a fused module or a pattern. Their fused partners are pinned too.
            bits: The width, or for the gguf target a type such as "iq2_s".

        Raises:
            WorkbenchError: If nothing matches, the target lacks the width, or the pin needs a larger budget.

        Example:
            >>> explorer.pin("layers.0.mlp.down_proj", 8)
            >>> explorer.pins
            {'model.layers.0.mlp.down_proj': 8}
        """
        with self._store.acting("map"):
            named = self._with_partners(layers)
            self._store.change(selected=named[0])
            self._repin(
                self.solution.problem.pinned_layers() | dict.fromkeys(named, bits), f"{layers} at {pin_words(bits)}"
            )

    def unpin(self, layers: str | None = None) -> None:
        """Release pins, and solve again.

        Args:
            layers: A layer, a fused module or a pattern. None releases all.

        Raises:
            WorkbenchError: If nothing that matches is pinned.

        Example:
            >>> explorer.unpin()
            >>> explorer.pins
            {}
        """
        with self._store.acting("map"):
            pins = self.solution.problem.pinned_layers()
            released = set(pins if layers is None else self._with_partners(layers))
            if layers is not None and not released & pins.keys():
                raise WorkbenchError(f"{layers} is not pinned. `pins` lists what is.")
            self._repin({name: bits for name, bits in pins.items() if name not in released}, None)

    def undo(self) -> None:
        """Take back the last change, if there is one. The last 100 are kept.

        Raises:
            WorkbenchError: While another action is running.

        Example:
            >>> before = explorer.budget
            >>> explorer.set_budget("7bpw")
            >>> explorer.undo()
            >>> explorer.budget == before
            True
        """
        with self._store.acting("map"):
            self._store.go_back()

    def reset(self) -> None:
        """Go back to the opening state. This too can be undone.

        Raises:
            WorkbenchError: While another action is running.

        Example:
            >>> explorer.pin("layers.0.mlp.down_proj", 8)
            >>> explorer.reset()
            >>> explorer.pins
            {}
        """
        with self._store.acting("map"):
            self._store.go(self._store.state.first)

    def restore(self) -> None:
        """Go to where the widget was last left on this analysis, in any notebook. This too can be undone.

        Raises:
            WorkbenchError: If the widget had not been used on this analysis when the explorer was opened.

        Example:
            >>> wb.explore(sens.with_metric("weight-error")).restore()  # doctest: +ELLIPSIS
            Traceback (most recent call last):
            workbench.errors.WorkbenchError: There are no earlier clicks...
        """
        with self._store.acting("map"):
            if (recipe := self._store.state.offer) is None:
                raise WorkbenchError("There are no earlier clicks on this analysis to restore.")
            self._store.go(reopened(recipe, self.sensitivity.as_analysed, self._worker.access))
            self._store.change(
                offer=None, message=Message("These are your last clicks. Reset gives what the cell says.")
            )

    def why(self, layer: str) -> reasons.Why:
        """Why a layer has its width. The widget shows the same, and opens a block's experts.

        Args:
            layer: A layer or a fused module.

        Returns:
            Each option's bytes and predicted KL in nats per token, against the budget's cut-off in nats per MB.

        Raises:
            WorkbenchError: If it matches no searched module, or several.

        Example:
            >>> explorer.why("layers.0.self_attn.k_proj").module
            'model.layers.0.self_attn.qkv_proj'
        """
        problem = self.solution.problem
        first, *more = problem.numbers_of(layer)
        if more:
            name = problem.space.decisions[first].name
            raise WorkbenchError(f"{layer} matches {1 + len(more)} modules. Name one, such as {name}.")
        self._store.publish(
            selected=next(x.name for x in layers_named(layer, problem.space.layout) if x.name in problem.owners)
        )
        return reasons.why(self.solution, first)

    def colour_by(self, what: Literal["bits", "sensitivity"]) -> None:
        """Choose what the colours of the map show.

        Args:
            what: "bits" or "sensitivity".

        Raises:
            WorkbenchError: For any other value.

        Example:
            >>> explorer.colour_by("sensitivity")
        """
        if what not in ("bits", "sensitivity"):
            raise WorkbenchError(f"Cannot colour by {what!r}. Use 'bits' or 'sensitivity'.")
        self._store.publish(colour=what)

    def overlay(self, comparison: Comparison | PathLike | None) -> None:
        """Lay the files of a comparison over the frontier. They were measured on its text, not on the analysis's.

        A file that was compared without a name of its own is labelled by its number.

        Args:
            comparison: The result of `compare` or its file. None takes them away.

        Raises:
            WorkbenchError: If it is of another model.

        Example:
            >>> explorer.overlay(comparison)
        """
        found = None if comparison is None else Comparison.load(comparison)
        if found and not found.source_id.matches(SourceId.model_validate(self.sensitivity.facts.to_json())):
            raise WorkbenchError(
                f"The comparison is of other weights than those of {self.sensitivity.layout.name}. "
                "Compare files of this model."
            )
        found = found and found.for_sharing()  # A saved notebook keeps the image, with the files' names.
        files = [Point(x.name, x.bytes, *found.interval(x)) for x in found.entries] if found else []
        self._store.publish(others=tuple(files))

    # Actions

    def refine(self, trials: int = REFINING_TRIALS) -> None:
        """Run measured Optuna trials at this budget. Stopped or repeated, it keeps the trials that finished.

        Args:
            trials: How many to add.

        Raises:
            WorkbenchError: If the analysis is data-free, or the model is not at hand.

        Example:
            >>> explorer.refine(1)
            >>> len(explorer.study.trials)
            1
        """
        with self._store.acting("actions"):
            self._worker.stopping.clear()
            self._store.go(self._worker.refine(self.solution, trials, self._store.tell))
            self._store.say(reasons.outcome(self.solution))

    def stop(self) -> None:
        """End `refine`, running in another thread, after the trial in progress.

        Example:
            >>> explorer.stop()
        """
        self._worker.stopping.set()
        if self._store.state.message.kind == "busy":
            self._store.tell("Stopping after the trial in progress…", self._store.state.message.progress)

    def measure(self) -> Interval:
        """Measure the current recipe on held-out text.

        Returns:
            KL in nats per token, as `.mean`, and `.low` and `.high` of its 95% interval.

        Raises:
            WorkbenchError: If the analysis is data-free, or the model is not at hand.

        Example:
            >>> explorer.measure().mean == explorer.measured_kl
            True
        """
        with self._store.acting("actions"):
            measured = self._worker.measure(self.solution, self._store.tell)
            self._store.change(solution=replace(self.solution, measured=measured))
            self._store.say(f"Measured KL is {measured.text()} nats per token, with its 95% interval.")
        return measured

    def save(self, path: PathLike) -> Path:
        """Write the current recipe.

        Args:
            path: The file to write. It appears whole or not at all.

        Raises:
            WorkbenchError: If `path` cannot be written.

        Example:
            >>> wb.Recipe.load(explorer.save("out/recipe.json")) == explorer.recipe
            True
        """
        with self._store.acting("actions"):
            self._store.say(f"Saved the recipe as {self.recipe.save(path)}.")
            keep_predictions(self.solution, self._worker.access.runtime.cache)
        return as_path(path)

    def export(self, path: PathLike) -> Path:
        """Write the target's own config, and for gguf an imatrix beside it.

        Args:
            path: The file to write. It appears whole or not at all.

        Raises:
            WorkbenchError: If `path` cannot be written.

        Example:
            >>> explorer.export("out/config.json").name
            'config.json'
        """
        with self._store.acting("actions"):
            (space := self.solution.space).target.require_written()
            config = space.target.config.export_for(space.layout, self.solution.assignment)
            usage = write_export(as_path(path), space.target, config, self.sensitivity).get("usage", "")
            self._store.say(f"Exported the {space.target.name} config as {path}. {usage}")
        return as_path(path)

    def quantize(self, out: PathLike) -> "Checkpoint":
        """Write the checkpoint of the current recipe, as `wb.quantize` does.

        Args:
            out: A folder that is new, empty, or an earlier checkpoint of ours.

        Raises:
            WorkbenchError: If the model is not at hand, or `out` holds other files.

        Example:
            >>> explorer.quantize("out/explored").size == explorer.size
            True
        """
        with self._store.acting("actions"):
            checkpoint = self._worker.write(self.solution, out, self._store.tell)
            keep_predictions(self.solution, self._worker.access.runtime.cache)
            self._store.say(f"Wrote {checkpoint.path}: {checkpoint.size}.")
        return checkpoint

    # Display

    @property
    def widget(self) -> "ipywidgets.Widget":
        """The widget, for a layout of your own."""
        return self._view.box

    def __repr__(self) -> str:
        return self.solution.summary

    def _ipython_display_(self) -> None:
        self._view.display()

    @cached_property
    def _view(self) -> Any:
        return self._make_view(self, self._store)

    def _with_partners(self, pattern: str) -> list[str]:
        space = self.solution.space
        named = dict.fromkeys(layer.name for layer in layers_named(pattern, space.layout))
        searched = (decision.layers for decision in self.solution.problem.free.space.decisions)
        groups = [*space.target.rules.decisions(space.layout, space.constraints.fuse).values(), *searched]
        partners = (x.name for group in groups if any(x.name in named for x in group) for x in group)
        return list(named | dict.fromkeys(partners))

    def _repin(self, pins: Mapping[str, Pin], added: str | None) -> None:
        patterns = as_patterns(pins, self.solution.space.layout)
        problem = self.solution.problem.repinned(patterns, self._worker.access, self._store.tell)
        self._solve(problem, f"Pinning {added}" if added else "Releasing that pin")

    def _solve(self, problem: Problem, change: str) -> None:
        if (needed := problem.space.smallest.bytes) > self.budget:
            raise WorkbenchError(
                f"{change} needs a budget of {at_least(problem.space)}, which is {size_text(needed - self.budget)} "
                "more than now. Raise the budget first."
            )
        self._store.go(ExplorerSolution.solved(problem, self.budget))
