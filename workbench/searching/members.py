"""The checkpoints that budgets and targets ask for, and their sizes. `run` writes them, and `inspect` foresees them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from workbench.errors import WorkbenchError
from workbench.model.forecast import JobForecast
from workbench.model.model import Model
from workbench.searching.allocator import largest_budget
from workbench.searching.options import SearchOptions
from workbench.searching.procedure import Search
from workbench.searching.space import Constraints, Space
from workbench.targets import GGUF, target_named
from workbench.targets.gguf.sizes import LADDER, size_named
from workbench.targets.target import Sizer
from workbench.util.console import parse_budget, size_text

MOST_MEMBERS = 24
Budget = str | float | None


def is_list(value: object) -> TypeGuard[Iterable[Any]]:
    return isinstance(value, Iterable) and not isinstance(value, str)


def as_list(value: object) -> list[Any]:
    return list(value) if is_list(value) else [value]


def member_options(given: Mapping[str, Any]) -> dict[str, SearchOptions]:
    """Return the options of each checkpoint that a function's arguments ask for, under a name for its folder."""
    members = named_members(as_list(given["target"]), as_list(given["budget"]))
    in_family = is_list(given["target"]) or is_list(given["budget"]) or len(members) > 1

    def unused(name: str) -> set[str]:
        own = target_named(name)
        return set(Constraints.idle_under(own)) | (set() if own.takes_template else {"gguf_base"})

    # In a family, an option is for those targets that have a use for it. If none has, it is refused.
    refused, found = set.intersection(*(unused(target) for target, _ in members.values())), {}
    for name, (target, budget) in members.items():
        own = dict.fromkeys(unused(target) - refused) | {"target": target, "budget": budget, "in_family": in_family}
        found[name] = SearchOptions.of({**given, **own})
    return found


def named_members(targets: Sequence[str | None], budgets: Sequence[Budget]) -> dict[str, tuple[str, Budget]]:
    """Return each target with each of its budgets, under a name that serves for a folder and as the end of a Hub id."""
    if not 1 <= len(pairs := _pairs(targets, budgets)) <= MOST_MEMBERS:
        raise WorkbenchError(f"These targets and budgets make {len(pairs)} checkpoints. Give 1 to {MOST_MEMBERS}.")
    members: dict[str, tuple[str, Budget]] = {}
    seen: set[object] = set()
    for target, budget in pairs:
        parsed = None if budget is None else size_named(budget) or parse_budget(budget)
        size = re.sub(r"[^\w.]", "", str(budget).replace("%", "pct").replace(",", "."), flags=re.ASCII).rstrip(".")
        name = target if budget is None else f"{target}-{size}"
        if not seen.isdisjoint(keys := {name.lower(), (target, parsed)}):
            raise WorkbenchError(f"{name} is asked for twice. Give each budget and each target once.")
        seen |= keys
        members[name] = target, budget
    return members


def _pairs(targets: Sequence[str | None], budgets: Sequence[Budget]) -> list[tuple[str, Budget]]:
    """A number is for every target. llama.cpp's names are for gguf, and for a target that has no other budget."""
    asked: list[tuple[str | None, Budget]] = []
    for budget in budgets:
        owner = None
        if isinstance(budget, str) and ":" in budget:
            prefix, _, budget = budget.partition(":")
            target_named(prefix).require_written()
            owner = target_named(prefix).name
        sizes = LADDER if str(budget).strip().lower() == "ladder" else [size_named(budget) or budget]
        asked += [(owner, size) for size in sizes]
    shared = [budget for owner, budget in asked if owner is None]
    default = GGUF.name if any(map(size_named, shared)) else Constraints.target
    listed, pairs = [target_named(own or default).name for own in targets if own or shared], []
    for target in listed:
        has_others = any(owner == target or not (owner or size_named(budget)) for owner, budget in asked)
        if not (has_others or shared) and budgets:
            raise WorkbenchError(f"The target {target} has no budget. Give it one, as in --budget {target}:5bpw.")
        takes_names = target == GGUF.name or GGUF.name not in listed or not has_others
        pairs += [(target, budget) for budget in shared if takes_names or not size_named(budget)]
    return pairs + [(owner, budget) for owner, budget in asked if owner]


def search_on(model: Model, options: SearchOptions, estimated: bool = False) -> Search:
    """`estimated`: go by the shapes alone, without the target's template."""
    layout = model.layout if estimated else model.layout_for(target_named(options.constraints.target), options.base)
    return Search(Space(layout, options.constraints).reaching(options.goal.budget), options)


def expected_bytes(name: str, search: Search) -> int:
    """Return the bytes that a member can be expected to have, or raise if its goal is out of reach."""
    space, goal = search.space, search.options.goal
    try:
        if goal.machine:
            return largest_budget(space, goal.machine)
        return space.smallest.bytes if goal.budget is None else space.budget_bytes(goal.budget, quiet=True)
    except WorkbenchError as error:
        if not search.options.study.in_family:
            raise
        raise WorkbenchError(f"{name}: {error}") from None


class DiskNeeds(NamedTuple):
    """The bytes that a run adds to the disk."""

    download: int
    cache: int
    outputs: int


def disk_needs(model: Model, job: JobForecast, searches: Sequence[Search], checkpoints: int, stock: bool) -> DiskNeeds:
    """`checkpoints` are the bytes of weights that are still to be written. `stock`: stock files are made too."""
    spaces, outputs = [search.space for search in searches], checkpoints + job.disk.analysis
    outputs += sum(tensor.nbytes for own in spaces for tensor in own.target.codec.companions(own.layout))
    if stock:  # A stock file is made from a 16-bit one. Both are deleted.
        sizes = (Sizer(own.layout, own.target).size({}).bytes for own in spaces if own.target.name == GGUF.name)
        outputs += max(sizes, default=0) * 3 // 2
    cache = job.disk.total + (len({own.target.name for own in spaces}) - 1) * job.disk.rounded_layers
    return DiskNeeds(sum(model.source.unfetched.values()), cache, outputs)


def forecast_words(job: JobForecast, disk: DiskNeeds, checkpoints: int) -> str:
    parts = zip(disk, ("the source's download", "the cache", "the outputs"), strict=True)
    listed = ", ".join(f"{size_text(size)} for {purpose}" for size, purpose in parts if size)
    of_one = f" That is for one of the {checkpoints} checkpoints." if checkpoints > 1 else ""
    return f"{job}{of_one} In all, {size_text(sum(disk))} of disk is needed: {listed}."
