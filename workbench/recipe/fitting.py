"""Fitting wished-for schemes to a model's shapes and a target's rules, saying what had to change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from workbench.checkpoint.layout import Layer, Layout
from workbench.console import size_text
from workbench.errors import WorkbenchError
from workbench.names import brief
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets.base import Target
from workbench.targets.sizes import Size, Sizer


class Change(NamedTuple):
    layers: tuple[str, ...]
    wished: Scheme
    given: Scheme
    reason: str
    extra_bytes: int

    def __str__(self) -> str:
        sign = "+" if self.extra_bytes >= 0 else ""
        change = f"{self.wished.label} becomes {self.given.label} ({sign}{size_text(self.extra_bytes)})"
        return f"{brief(self.layers)}: {change}, since {self.reason}."


@dataclass(frozen=True)
class Fitted:
    """A recipe as it will be written for one model."""

    layout: Layout
    target: Target
    assignment: dict[str, Scheme]  # Quantized layers only.
    changes: list[Change]
    size: Size


def require_supported(target: Target, layout: Layout) -> None:
    if refusal := target.refusal(layout):
        raise WorkbenchError(refusal)


def group_obstacle(
    target: Target, layers: Sequence[Layer], scheme: Scheme, layout: Layout, tensor_parallel: int
) -> str | None:
    if not scheme.quantized:
        return None
    if not target.holds(scheme):
        return f"{target.name} cannot hold {scheme.label}"
    reasons = (target.obstacle(layer, scheme, layout, tensor_parallel) for layer in layout.tally(layers))
    return next(filter(None, reasons), None)


def nearest_legal(
    target: Target, layers: Sequence[Layer], wished: Scheme, layout: Layout, tensor_parallel: int
) -> Scheme:
    """Never fewer bits; then the closest group size, a finer one before a coarser; else 16 bits."""
    if not group_obstacle(target, layers, wished, layout, tensor_parallel):
        return wished
    columns = max(layer.columns for layer in layers)

    def distance(scheme: Scheme) -> tuple[int, bool, int]:
        gap = scheme.group(columns) - wished.group(columns)
        return scheme.bits, gap > 0, abs(gap)

    sizes = [size for size in target.group_sizes if size != -1 or wished.group_size == -1]
    menu = sorted(target.menu(range(wished.bits, 16), sizes), key=distance)
    legal = (s for s in menu if not group_obstacle(target, layers, s, layout, tensor_parallel))
    return next(legal, FULL)


def fit(
    wishes: Mapping[str, Scheme],
    layout: Layout,
    target: Target,
    *,
    fuse: bool = True,
    tensor_parallel: int = 1,
    repair: bool = False,
    origin: Target | None = None,
) -> Fitted:
    """Members of a fused module that disagree are refused, or with `repair` all take the widest.

    `origin` is the target that the wishes were made for. Changes are priced against its bytes.
    """
    require_supported(target, layout)
    target = target.suited_to(set(wishes.values()))
    sizer, before = Sizer(layout, target), Sizer(layout, origin or target)

    def extra_bytes(layers: Sequence[Layer], wished: Scheme, given: Scheme) -> int:
        return sizer.split(layers, given)[0] - _data_bytes(before, layers, wished)

    assignment: dict[str, Scheme] = {}
    changed: dict[tuple[Scheme, Scheme, str], list[Layer]] = {}
    split, repair_bytes = [], 0
    for module, members in target.decisions(layout, fuse).items():
        by_wish: dict[Scheme, list[Layer]] = {}
        for layer in members:
            by_wish.setdefault(wishes.get(layer.name, FULL), []).append(layer)
        widest = max(by_wish, key=lambda scheme: (scheme.bits, -scheme.group(2**30)))
        shapes = list(layout.tally(members))
        given = nearest_legal(target, shapes, widest, layout, tensor_parallel)
        # If the width grows, the reason is what bars the target's own scheme of the wished width.
        barred = widest
        if given.bits > widest.bits and not target.holds(widest):
            barred = next(iter(target.menu([widest.bits], target.group_sizes)), widest)
        obstacle = group_obstacle(target, shapes, barred, layout, tensor_parallel)
        for wished, layers in by_wish.items():
            if wished != given:
                reason = (wished == widest and obstacle) or "a fused module takes one scheme"
                changed.setdefault((wished, given, reason), []).extend(layers)
        if len(by_wish) > 1:
            split.append(module)
            alone = {wished: nearest_legal(target, shapes, wished, layout, tensor_parallel) for wished in by_wish}
            repair_bytes += sum(sizer.split(x, given)[0] - sizer.split(x, alone[s])[0] for s, x in by_wish.items())
        if given.quantized:
            assignment |= dict.fromkeys((layer.name for layer in members), given)
    if split and not repair:
        raise split_error(split, repair_bytes, "pass --repair (repair=True)")
    changes = [
        Change(tuple(layer.name for layer in layers), wished, given, reason, extra_bytes(layers, wished, given))
        for (wished, given, reason), layers in changed.items()
    ]
    return Fitted(layout, target, assignment, changes, sizer.size(assignment))


def _data_bytes(sizer: Sizer, layers: Sequence[Layer], scheme: Scheme) -> int:
    if not scheme.quantized or sizer.target.holds(scheme):
        return sizer.split(layers, scheme)[0]
    # The target has no size for it: count the codes and a 16-bit scale a group.
    return sum(x.weights * scheme.bits // 8 + 2 * x.weights // scheme.group(x.columns) for x in layers)


def conversion_cost(wishes: Mapping[str, Scheme], origin: Target, fitted: Fitted) -> str:
    """The sum of all changes, with what the two formats spend differently on the same scheme."""
    before, after = Sizer(fitted.layout, origin), Sizer(fitted.layout, fitted.target)
    layers = [x for x in fitted.layout.layers if wishes[x.name].quantized or x.name in fitted.assignment]
    old = sum(_data_bytes(before, [layer], wishes[layer.name]) for layer in layers)
    new = sum(after.split([layer], fitted.assignment.get(layer.name, FULL))[0] for layer in layers)
    return (
        f"Converted from {origin.name} to {fitted.target.name}: "
        f"its {len(layers):,} layers go from {old:,} to {new:,} bytes ({new - old:+,})."
    )


def split_error(modules: Sequence[str], repair_bytes: int, how: str) -> WorkbenchError:
    escape = ""
    if not all(".experts" in module for module in modules):
        escape = " If the checkpoint is not for vLLM, pass --no-fuse (fuse=False)."
    return WorkbenchError(
        f"The members of the fused module {brief(modules)} have different schemes, and the runtime needs one. "
        f"Giving them all the widest costs {repair_bytes:,} more bytes: {how}.{escape}"
    )
