"""Why a module has its width, what the pins cost, and what refining changed."""

from dataclasses import dataclass
from typing import NamedTuple

from workbench.display.explorer.solution import ExplorerSolution
from workbench.display.style import counted, size_change, with_error
from workbench.schemes.scheme import FULL, Scheme
from workbench.sensitivity.metrics import Metric
from workbench.util.console import HtmlRepr, Table, nats, size_text

_MB = 1e6
_MOVES_PRINTED = 12


class Option(NamedTuple):
    scheme: Scheme
    bytes: int
    kl: float
    kl_se: float
    gain: float | None  # Nats per MB, between this option and the chosen one. None for the chosen one.


@dataclass(frozen=True, repr=False)
class Why(HtmlRepr):
    """A module's options, with predicted KL in nats per token, against the budget's cut-off in nats per MB."""

    module: str
    scheme: Scheme
    options: list[Option]
    cut_off: float
    reason: str
    _metric: Metric

    @property
    def title(self) -> str:
        return f"{self.module} is {self.scheme.label}"

    @property
    def table(self) -> Table:
        rows = [
            (o.scheme.label, size_text(o.bytes), with_error(o.kl, o.kl_se), "now" if o.gain is None else nats(o.gain))
            for o in self.options
        ]
        return Table(("option", "size", self._metric.label, f"{self._metric.unit} per MB"), rows)

    def __repr__(self) -> str:
        return f"{self.title}. {self.reason}\n{self.table}"


def why(solution: ExplorerSolution, number: int) -> Why:
    problem, chosen = solution.problem, solution.scheme(number)
    decision, cut_off = problem.space.decisions[number], solution.cut_off * _MB
    size, kl = (
        int(decision.sizes[solution.choice[number]]),
        float(problem.allocator.costs[number][solution.choice[number]]),
    )
    options, metric = [], problem.allocator.metric
    for allocator, index, option in problem.offers(number):
        own, cost = allocator.space.decisions[index], float(allocator.costs[index][option])
        growth = int(own.sizes[option]) - size
        gain = None if own.schemes[option] == chosen else (kl - cost) / growth * _MB if growth else 0.0
        error = float(allocator.sensitivity.standard_error(allocator.fold_costs[index][option]))
        options.append(Option(own.schemes[option], size + growth, cost, error, gain))

    up = max((o for o in options if o.bytes > size), key=lambda o: o.gain or 0.0, default=None)
    down = min((o for o in options if o.bytes < size), key=lambda o: o.gain or 0.0, default=None)
    words = ["You pinned it."] if decision.pinned else []
    if not (up or down):
        return Why(
            decision.name, chosen, options, cut_off, " ".join([*words, "Nothing else on the menu fits."]), metric
        )
    words.append(
        f"At this budget each MB must save {nats(cut_off)} {metric.unit}." if cut_off else "The budget pays for all."
    )
    against_the_rule = False
    if down:
        against_the_rule |= (down.gain or 0.0) < cut_off
        words.append(f"The step up from {down.scheme.label} saves {_against(down.gain or 0.0, cut_off)}.")
    if up:
        against_the_rule |= (up.gain or 0.0) > cut_off
        words.append(f"Going on to {up.scheme.label} would save {_against(up.gain or 0.0, cut_off)}.")
    if against_the_rule and not decision.pinned:
        measured = solution.facts.winning_trial
        words.append("A measured trial chose otherwise." if measured else "This choice best fills the last bytes.")
    return Why(decision.name, chosen, options, cut_off, " ".join(words), metric)


def _against(gain: float, cut_off: float) -> str:
    if gain <= 0:
        return "nothing"
    ratio = gain / cut_off if cut_off else None
    if ratio is not None and ratio < 0.01:
        return f"{nats(gain)} per MB, under a hundredth of the cut-off"
    return f"{nats(gain)} per MB" + (
        "" if ratio is None else f", {ratio:,.{0 if ratio >= 10 else 2}f} times the cut-off"
    )


class Move(NamedTuple):
    module: str
    before: Scheme
    after: Scheme
    bytes: int  # The change, as is the next.
    kl: float
    pinned: bool


@dataclass(frozen=True, repr=False)
class Price(HtmlRepr):
    """Predicted KL with the pins minus that without, at one budget, and the modules that moved."""

    kl: float
    unpinned_kl: float
    moves: list[Move]
    _metric: Metric

    @property
    def summary(self) -> str:
        if not self.moves:
            return "Nothing: the search chooses the same without pins."
        others = [move for move in self.moves if not move.pinned]
        paid, gained = [m for m in others if m.bytes < 0], [m for m in others if m.bytes > 0]
        share = f" ({self.kl / self.unpinned_kl:+.1%})" if self.unpinned_kl > 0 else ""
        words = [f"{nats(self.kl, '+')}{' nats per token' * self._metric.in_nats}{share} in {self._metric.label}."]
        if paid:
            words.append(f"{counted(len(paid), 'module')} gave up {size_text(-sum(m.bytes for m in paid))}.")
        if gained:
            words.append(f"{counted(len(gained), 'module')} gained {size_text(sum(m.bytes for m in gained))}.")
        return " ".join(words)

    @property
    def table(self) -> Table:
        rows = [
            (
                f"{m.module} (pinned)" if m.pinned else m.module,
                f"{m.before.label} → {m.after.label}",
                size_change(m.bytes),
                nats(m.kl, "+"),
            )
            for m in self.moves
        ]
        return Table(("module", "change", "size", "KL" if self._metric.in_nats else self._metric.label), rows, (0, 1))

    def __repr__(self) -> str:
        header, rows, _ = self.table
        more = [f"and {len(rows) - _MOVES_PRINTED:,} more"] if len(rows) > _MOVES_PRINTED else []
        return "\n".join([self.summary, str(Table(header, rows[:_MOVES_PRINTED])), *more]) if rows else self.summary


def price(solution: ExplorerSolution) -> Price:
    """Both sides are plain knapsacks, so that a search's own changes are not put down to the pins."""
    problem, allocator, free = solution.problem, solution.allocator, solution.problem.free
    metric = allocator.metric
    if free is allocator:
        return Price(0.0, solution.score, [], metric)
    choice = allocator.solve(solution.budget) if solution.facts.winning_trial else solution.choice
    unpinned = free.solve(max(solution.budget, free.space.smallest.bytes))
    moves = []
    for decision, costs, option in zip(allocator.space.decisions, allocator.costs, choice, strict=True):
        if (index := problem.free_numbers.get(decision.name)) is None:  # Searched only because it is pinned.
            before, size, kl = FULL, allocator.space.sizer.bytes(decision.layers, FULL), 0.0
        else:
            other, was = free.space.decisions[index], unpinned[index]
            before, size, kl = other.schemes[was], int(other.sizes[was]), float(free.costs[index][was])
        if (after := decision.schemes[option]) != before:
            growth, cost = int(decision.sizes[option]) - size, float(costs[option]) - kl
            moves.append(Move(decision.name, before, after, growth, cost, decision.pinned))
    moves.sort(key=lambda move: (not move.pinned, -abs(move.kl)))
    return Price(allocator.predict(choice) - free.predict(unpinned), free.predict(unpinned), moves, metric)


def outcome(refined: ExplorerSolution) -> str:
    facts, changed = refined.facts, len(refined.changed)
    words = [f"Measured KL is {nats(facts.measured_kl or 0.0)} after {counted(facts.trials or 0, 'trial')}."]
    if facts.winning_trial:
        words.append(f"Trial {facts.winning_trial} beat the first, which has {nats(facts.knapsack_kl or 0.0)}.")
    else:
        words.append("The first is kept: the knapsack again, with predictions that were measured under this rounding.")
    words.append(f"The map marks the {counted(changed, 'module')} that changed." if changed else "No module changed.")
    return " ".join(words)
