"""What people would do without measuring: the recipes that ours are compared with."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from workbench.checkpoint.layout import Layer, Layout
from workbench.recipe.fitting import Fitted, fit
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES, FULL, Assignment, Scheme
from workbench.targets.target import Size, Sizer, Target

RULE_OF_THUMB = "rule-of-thumb mix"
START = "the starting recipe"
SAME_SIZE = 0.1  # One module of a shallow model is several percent of it.
MOST_EXCESS = 0.02  # Of the bytes of the quantizable layers, by which a rival may be larger.
_FAR_BELOW = 3  # Times that. A uniform scheme that is smaller still is not worth rounding for a verdict.


class Baseline(NamedTuple):
    name: str
    assignment: dict[str, Scheme]
    size: Size
    predicted_kl: float | None = None
    score: float | None = None  # By the analysis's metric, which need not be KL.

    def __repr__(self) -> str:
        predicted = "" if self.predicted_kl is None else f", predicted KL {self.predicted_kl:.4f}"
        return f"Baseline({self.name}: {self.size}{predicted})"


def largest_rival(size: int, bpw: float, layout: Layout, target: Target) -> float:
    """Return the most bytes that a rival of a checkpoint of this size and these bits per weight may have."""
    weights = sum(layer.weights for layer in layout.layers if target.rules.searches(layer))
    return size + MOST_EXCESS * min(size, bpw * weights / 8)


class Baselines:
    """These are the baselines in groups of 64, or of the nearest size that the search was allowed; `of_equal_size` is
    free of the menu.
    """

    def __init__(
        self,
        layout: Layout,
        target: Target,
        bits: Sequence[int],
        group_sizes: Sequence[int],
        fuse: bool = True,
        tensor_parallel: int = 1,
        start: Fitted | None = None,
        unfit: Callable[[Scheme], Collection[str]] = lambda _: (),
        shared: Assignment | None = None,
    ) -> None:
        """`unfit` names the layers that cannot take a scheme although their shapes can. They stay at 16 bits.

        `shared` are the schemes of layers outside the usual search, such as the head, that every baseline gets too.
        """
        self._unfit, self._shared = unfit, dict(shared or {})
        self._given = [Baseline(START, start.assignment, start.size)] if start else []
        self._layout, self._target, self._fuse, self._tensor_parallel = layout, target, fuse, tensor_parallel
        self._widths = sorted({width for width in bits if width in target.rules.widths} | {16})
        self._group_sizes = group_sizes
        self._uniform: dict[int, Baseline] = {}

    def at(self, size: int) -> list[Baseline]:
        """Uniform 4 and 8 bits, a rule-of-thumb mix of about `size` bytes, and the search's start if it had one."""
        uniform = [self.uniform(bits) for bits in (4, 8) if bits in self._target.rules.widths]
        return [*uniform, self.rule_of_thumb(size), *self._given]

    def uniform(self, bits: int) -> Baseline:
        if bits not in self._uniform:
            target = self._target
            menu = target.rules.menu([bits], self._group_sizes) or target.rules.menu([bits], target.rules.group_sizes)
            scheme = min(menu, key=lambda scheme: abs(scheme.group(2**20) - 64), default=FULL)
            name = f"uniform {scheme.label}" if scheme.custom else f"uniform {bits}-bit"
            self._uniform[bits] = self._all_at(scheme, name)
        return self._uniform[bits]

    def _all_at(self, scheme: Scheme, name: str) -> Baseline:
        layout, rules = self._layout, self._target.rules
        requested = {layer.name: scheme for layer in layout.layers if rules.searches(layer)}
        given = fit(requested, layout, self._target, fuse=self._fuse, tensor_parallel=self._tensor_parallel).assignment
        unfit = {layer for own in set(given.values()) for layer in self._unfit(own) if given.get(layer) == own}
        for layers in rules.decisions(layout, self._fuse).values() if unfit else ():
            if not unfit.isdisjoint(names := {layer.name for layer in layers}):
                given = {layer: own for layer, own in given.items() if layer not in names}
        given = given | self._shared
        return Baseline(name, given, Sizer(layout, self._target).size(given))

    def of_equal_size(self, size: int, group_sizes: Collection[int]) -> list[Baseline]:
        """The uniform scheme just above `size`, and the one just below if it is nearer. Any width of the target counts.

        `group_sizes` are tried besides the usual ones.
        """
        by_size = self._uniform_near(size, group_sizes)
        near = sorted(by_size, key=lambda own: abs(own - size))
        return [by_size[own] for own in dict.fromkeys([*near[:1], *[own for own in near if own >= size][:1]])]

    def rivals(self, size: int, group_sizes: Collection[int], needs: str | None) -> list[Baseline]:
        """Return only those that a verdict needs, on a checkpoint that `needs` this of its runtime.

        They are the uniform width below it, the rule-of-thumb mix, and a uniform scheme of nearly its size.
        """
        low, by_size, rules = self.around(size)[0], self._uniform_near(size, group_sizes), self._target.rules
        limit = largest_rival(size, low.size.bpw, self._layout, self._target)
        fair = [n for n, own in by_size.items() if n <= limit and rules.needs(own.assignment.values()) in (None, needs)]
        least = max(low.size.bytes + 1, size - _FAR_BELOW * (limit - size))
        uniform = [by_size[max(fair)]] if fair and max(fair) >= least else []
        return [low, self.rule_of_thumb(size), *uniform]

    def _uniform_near(self, size: int, group_sizes: Collection[int]) -> dict[int, Baseline]:
        rules, by_size = self._target.rules, dict[int, Baseline]()
        for bits in rules.widths:
            menu = rules.menu([bits], sorted({*group_sizes, *DEFAULT_GROUP_SIZES}))
            # The plainest first: a scheme that fits no layer turns into another, which keeps its own name.
            for found in (self.uniform(bits), *(self._all_at(scheme, f"uniform {scheme.label}") for scheme in menu)):
                if any(own.bits == bits and name not in self._shared for name, own in found.assignment.items()):
                    by_size.setdefault(found.size.bytes, found)
        return {own: baseline for own, baseline in by_size.items() if abs(own - size) <= SAME_SIZE * size}

    def around(self, size: int) -> tuple[Baseline, Baseline]:
        """The uniform widths just below and above `size`."""
        above = next((i for i, bits in enumerate(self._widths) if self.uniform(bits).size.bytes >= size), -1)
        return self.uniform(self._widths[above - 1 if above else 0]), self.uniform(self._widths[above])

    def rule_of_thumb(self, size: int) -> Baseline:
        """Widen modules in the order that llama.cpp's and mlx-lm's mixes favour, until `size` is reached.

        It ends before a module that would make it too large to be a rival, so that the mix for a larger size has all
        of this one's, and a search can round them beforehand. Only an embedding or a head is passed over.
        """
        low, high = self.around(size)
        sizer = Sizer(self._layout, self._target)
        limit = largest_rival(size, low.size.bpw, self._layout, self._target)
        schemes, total = dict(low.assignment), low.size.bytes
        for layers in sorted(self._target.rules.decisions(self._layout, self._fuse).values(), key=self._priority):
            if total >= size:
                break
            before, after = (baseline.assignment.get(layers[0].name, FULL) for baseline in (low, high))
            if (widened := total + sizer.bytes(layers, after) - sizer.bytes(layers, before)) <= limit:
                total = widened
                schemes |= dict.fromkeys((layer.name for layer in layers), after)
            elif layers[0].in_decoder:
                break
        assignment = {name: scheme for name, scheme in schemes.items() if scheme.quantized}
        return Baseline(RULE_OF_THUMB, assignment, sizer.size(assignment))

    def _priority(self, layers: list[Layer]) -> tuple[bool, bool, bool, int]:
        """Routed experts last; before that the head, then `v` and `down` in outer and every third block."""
        block, blocks = layers[0].block, self._layout.blocks
        if block is None:
            return False, False, False, -1
        from_edge = min(block, blocks - 1 - block)
        favoured_block = from_edge < blocks / 8 or (block - blocks // 8) % 3 == 2
        favoured_role = any(layer.role.rpartition("_")[2] in ("v", "qkv", "down") for layer in layers)
        return layers[0].kind == "expert", not favoured_role, not favoured_block, from_edge
