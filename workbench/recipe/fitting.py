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


def group_obstacle(
    target: Target, layers: Sequence[Layer], scheme: Scheme, layout: Layout, tensor_parallel: int
) -> str | None:
    if not scheme.quantized:
        return None
    if not target.holds(scheme):
        return f"{target.name} cannot hold {scheme.label}"
    shapes = {(layer.role, layer.rows, layer.columns): layer for layer in layers}
    reasons = (target.obstacle(layer, scheme, layout, tensor_parallel) for layer in shapes.values())
    return next(filter(None, reasons), None)


def nearest_legal(
    target: Target, layers: Sequence[Layer], wished: Scheme, layout: Layout, tensor_parallel: int
) -> Scheme:
    """Never fewer bits; then the closest group size, a finer one before a coarser; else 16 bits."""
    columns = max(layer.columns for layer in layers)

    def distance(scheme: Scheme) -> tuple[int, bool, int]:
        gap = scheme.group(columns) - wished.group(columns)
        return scheme.bits, gap > 0, abs(gap)

    sizes = [size for size in target.group_sizes if size != -1 or wished.group_size == -1]
    menu = sorted(target.menu(range(wished.bits, 16), sizes), key=distance)
    legal = (s for s in (wished, *menu) if not group_obstacle(target, layers, s, layout, tensor_parallel))
    return next(legal, FULL)


def fit(
    wishes: Mapping[str, Scheme],
    layout: Layout,
    target: Target,
    *,
    fuse: bool = True,
    tensor_parallel: int = 1,
    repair: bool = False,
) -> Fitted:
    """Members of a fused module that disagree are refused, or with `repair` all take the widest."""
    sizer = Sizer(layout, target)
    assignment: dict[str, Scheme] = {}
    changed: dict[tuple[Scheme, Scheme, str], list[Layer]] = {}
    split, repair_bytes = [], 0
    for module, members in target.decisions(layout, fuse).items():
        by_wish: dict[Scheme, list[Layer]] = {}
        for layer in members:
            by_wish.setdefault(wishes.get(layer.name, FULL), []).append(layer)
        widest = max(by_wish, key=lambda scheme: (scheme.bits, -scheme.group(2**30)))
        given = nearest_legal(target, members, widest, layout, tensor_parallel)
        obstacle = group_obstacle(target, members, widest, layout, tensor_parallel)
        for wished, layers in by_wish.items():
            if wished != given:
                reason = obstacle or "a fused module takes one scheme"
                changed.setdefault((wished, given, reason), []).extend(layers)
        if len(by_wish) > 1:
            split.append(module)
            repair_bytes += sum(_extra_bytes(sizer, layers, wished, given) for wished, layers in by_wish.items())
        if given.quantized:
            assignment |= dict.fromkeys((layer.name for layer in members), given)
    if split and not repair:
        raise split_error(split, repair_bytes, "pass --repair (repair=True)")
    changes = [
        Change(tuple(layer.name for layer in layers), wished, given, reason, _extra_bytes(sizer, layers, wished, given))
        for (wished, given, reason), layers in changed.items()
    ]
    return Fitted(layout, target, assignment, changes, sizer.size(assignment))


def _extra_bytes(sizer: Sizer, layers: Sequence[Layer], wished: Scheme, given: Scheme) -> int:
    if not wished.quantized or sizer.target.holds(wished):
        before = sizer.split(layers, wished)[0]
    else:  # The target has no size for it: count the codes and a 16-bit scale a group.
        before = sum(x.weights * wished.bits // 8 + 2 * x.weights // wished.group(x.columns) for x in layers)
    return sizer.split(layers, given)[0] - before


def split_error(modules: Sequence[str], repair_bytes: int, how: str) -> WorkbenchError:
    escape = ""
    if not all(module.endswith(".experts") for module in modules):
        escape = " If the checkpoint is not for vLLM, pass --no-fuse (fuse=False)."
    return WorkbenchError(
        f"The members of the fused module {brief(modules)} have different schemes, and the runtime needs one. "
        f"Giving them all the widest costs {repair_bytes:,} more bytes: {how}.{escape}"
    )
