"""What can be read from an `Explorer`."""

import copy
from typing import TYPE_CHECKING, Any

from workbench.display.explorer import reasons
from workbench.display.explorer.solution import Solution
from workbench.display.explorer.state import StateStore
from workbench.recipe.recipe import Recipe
from workbench.searching.allocator import Allocation
from workbench.searching.space import Constraints
from workbench.sensitivity.table import Sensitivity
from workbench.targets.sizes import Size

if TYPE_CHECKING:
    import optuna


class Readings:
    _store: StateStore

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
    def bytes_per_token(self) -> int:
        """Of weights that generating one token reads."""
        return self._solution.bytes_per_token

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
        return self._solution.sensitivity

    @property
    def study(self) -> "optuna.Study | None":
        """Of the search that gave the current recipe."""
        return self._solution.study

    @property
    def options(self) -> dict[str, Any]:
        """The budget, the menu and the pins, as arguments for `search`, `run` and `explore`."""
        return copy.deepcopy(self._solution.arguments)

    @property
    def code(self) -> str:
        """The state as a line of Python, in which `sens` stands for the analysis."""
        return self._solution.code

    @property
    def allocation(self) -> Allocation:
        """For the plots."""
        return self._solution.allocation

    @property
    def _solution(self) -> Solution:
        return self._store.state.solution

    @property
    def _constraints(self) -> Constraints:
        return self._solution.problem.space.constraints
