"""Sharing a machine's memory between weights and KV cache. A block's cache in FP8 frees bytes for wider weights."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from workbench.checkpoint.attention import attention_modules, cache_bytes
from workbench.model.machine import Machine
from workbench.searching.allocator import Allocator
from workbench.searching.space import Space
from workbench.util.console import size_text

_RIVAL = 1.5  # A plain cache is measured too, unless its predicted KL is this many times the best.


class Share(NamedTuple):
    allocator: Allocator  # With the blocks whose cache is in FP8.
    budget: int  # For the weights.
    predicted_kl: float


def why_cache_kept(space: Space) -> str | None:
    if not space.target.rules.fp8_cache:
        return f"there is no FP8 cache that can be set by block in {space.target.loading.runtimes}"
    if space.data_free:
        return "a data-free analysis cannot price it"
    return None if attention_modules(space.layout) else "we cannot round this kind of attention's cache"


def largest_budget(space: Space, machine: Machine, fp8: Collection[int] | None = None) -> int:
    """For the weights, with all caches in FP8 that can be. Refuses a context that leaves too little."""
    if fp8 is None:
        fp8 = () if why_cache_kept(space) else tuple(attention_modules(space.layout))
    space = space.with_cache(fp8)
    if (budget := machine.weight_budget(space.layout, fp8)) < space.smallest.bytes:
        raise machine.too_small(space.layout, space.smallest.bytes, fp8)
    return min(budget, space.largest.bytes)


def shares(allocator: Allocator, machine: Machine) -> list[Share]:
    """The one of least predicted KL, and then the 16-bit and the all-FP8 cache if they come near it."""
    layout = allocator.space.layout
    kl = allocator.cache_costs @ allocator.sensitivity.statistics.fold_shares
    freed = np.array(cache_bytes(layout, machine.context, machine.cards)[: len(kl)]) // 2
    offered = [] if why_cache_kept(allocator.space) else np.flatnonzero(np.isfinite(kl) & (freed > 0)).tolist()
    offered.sort(key=lambda block: kl[block] / freed[block])
    largest_budget(allocator.space, machine, offered)
    _ = allocator.knapsack  # Made once, for all the copies.
    found = {}
    for count in range(len(offered) + 1):
        own = allocator.with_cache(offered[:count])
        budget = min(machine.weight_budget(layout, offered[:count]), own.space.largest.bytes)
        if budget >= own.space.smallest.bytes:
            found[count] = Share(own, budget, own.predict(own.solve(budget)))
    best = min(found, key=lambda count: found[count].predicted_kl)
    near = (n for n in (0, len(offered)) if n in found and found[n].predicted_kl < _RIVAL * found[best].predicted_kl)
    return [found[count] for count in dict.fromkeys([best, *near])]


def sharing_note(space: Space, machine: Machine, weights: int) -> str:
    layout, reason = space.layout, why_cache_kept(space)
    kind = f"in FP8 in {len(layout.fp8_cache)} of {layout.blocks} blocks" if layout.fp8_cache else "at 16 bits"
    return (
        f"Of the {size_text(machine.usable)} that the runtime leaves free, weights take {size_text(weights)} and "
        f"{machine.context:,} tokens of KV cache take {size_text(machine.cache(layout, layout.fp8_cache))}, "
        f"{kind}{f', since {reason}' if reason else ''}. A token at the full context reads all of that cache."
    )
