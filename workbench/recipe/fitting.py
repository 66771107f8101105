"""Fitting requested schemes to a model's shapes and a target's rules, saying what had to change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import WorkbenchError
from workbench.recipe.loading import require_any_loadable
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets.loading import IN_VLLM
from workbench.targets.sizes import Size, Sizer
from workbench.targets.target import Target
from workbench.util.console import size_text
from workbench.util.names import brief

_ALL_EXPERTS = "transformers needs FP8 or one symmetric integer scheme for all experts"


class Change(NamedTuple):
    layers: tuple[str, ...]
    requested: Scheme
    given: Scheme
    reason: str
    extra_bytes: int

    def __str__(self) -> str:
        sign = "+" if self.extra_bytes >= 0 else ""
        change = f"{self.requested.label} becomes {self.given.label} ({sign}{size_text(self.extra_bytes)})"
        return f"{brief(self.layers)}: {change}, since {self.reason}."


@dataclass(frozen=True)
class Fitted:
    """A recipe as it will be written for one model."""

    layout: Layout
    target: Target
    assignment: dict[str, Scheme]  # Quantized layers only.
    changes: list[Change]
    size: Size


def require_supported(target: Target, layout: Layout, fuse: bool = True) -> None:
    if target.rules.runtime == IN_VLLM and not fuse:
        raise WorkbenchError("vLLM cannot load what --no-fuse allows. Leave out that or --runtime vllm.")
    if reason := target.rules.why_model_unsupported(layout):
        raise WorkbenchError(reason)
    require_any_loadable(target, layout)


def why_group_unsupported(
    target: Target, layers: Sequence[Layer], scheme: Scheme, layout: Layout, tensor_parallel: int
) -> str | None:
    if not scheme.quantized:
        return None
    if not target.rules.holds(scheme):
        return f"{target.name} cannot hold {scheme.label}"
    reasons = (target.rules.why_unsupported(layer, scheme, layout, tensor_parallel) for layer in layout.tally(layers))
    return next(filter(None, reasons), None)


def nearest_legal(
    target: Target, layers: Sequence[Layer], wanted: Scheme, layout: Layout, tensor_parallel: int
) -> Scheme:
    """Never fewer bits; then the closest group size, a finer one before a coarser; else 16 bits."""
    if not why_group_unsupported(target, layers, wanted, layout, tensor_parallel):
        return wanted
    columns = max(layer.columns for layer in layers)
    usual = target.rules.default_bits  # Who asks for one of these gets no slower kernel unasked.

    def distance(scheme: Scheme) -> tuple[bool, int, bool, int]:
        gap = scheme.group(columns) - wanted.group(columns)
        return wanted.bits in usual and scheme.bits not in usual, scheme.bits, gap > 0, abs(gap)

    sizes = [size for size in target.rules.group_sizes if size != -1 or wanted.group_size == -1]
    menu = target.rules.menu(range(wanted.bits, 16), sizes)
    if target.rules.act_bits == 8:  # A layer with no kernel for such inputs still has its weights quantized.
        menu += target.with_act_bits(16).rules.menu(range(wanted.bits, 16), sizes)
    legal = (
        s for s in sorted(menu, key=distance) if not why_group_unsupported(target, layers, s, layout, tensor_parallel)
    )
    return next(legal, FULL)


def fit(
    requested: Mapping[str, Scheme],
    layout: Layout,
    target: Target,
    *,
    fuse: bool = True,
    tensor_parallel: int = 1,
    repair: bool = False,
    origin: Target | None = None,
) -> Fitted:
    """Members of a fused module that disagree are refused, or with `repair` all take the widest.

    `origin` is the target that the schemes were made for. Changes are priced against its bytes.
    """
    require_supported(target, layout, fuse)
    target = target.suited_to(set(requested.values()))
    sizer, before = Sizer(layout, target), Sizer(layout, origin or target)

    def extra_bytes(layers: Sequence[Layer], wanted: Scheme, given: Scheme) -> int:
        return sizer.split(layers, given)[0] - _data_bytes(before, layers, wanted)

    assignment: dict[str, Scheme] = {}
    changed: dict[tuple[Scheme, Scheme, str], list[Layer]] = {}
    split, repair_bytes = [], 0
    groups = target.rules.choices(layout, fuse, {}) if repair else target.rules.decisions(layout, fuse)
    for module, members in groups.items():
        by_request: dict[Scheme, list[Layer]] = {}
        for layer in members:
            by_request.setdefault(requested.get(layer.name, FULL), []).append(layer)
        widest = max(by_request, key=lambda scheme: (scheme.bits, -scheme.group(2**30)))
        shapes = list(layout.tally(members))
        given = nearest_legal(target, shapes, widest, layout, tensor_parallel)
        if repair and given.quantized:  # One runtime may misread what the other runs, and read plain integers.
            integers = Scheme(given.bits, given.group_size if given.data_type == "int" else 32)
            plain = target.rules.offered(members, [given, integers], layout)[0]
            if plain != given:
                given = nearest_legal(target.with_act_bits(16), shapes, plain, layout, tensor_parallel)
        # If the width grows, the reason is what bars the target's own scheme of the wanted width.
        barred = widest
        if given.bits > widest.bits and not target.rules.holds(widest):
            barred = next(iter(target.rules.menu([widest.bits], target.rules.group_sizes)), widest)
        unsupported = why_group_unsupported(target, shapes, barred, layout, tensor_parallel)
        blocks = {layer.container for layer in members}
        for wanted, layers in by_request.items():
            if wanted != given:
                shared = "a fused module takes one scheme" if len(blocks) == 1 else _ALL_EXPERTS
                reason = (wanted == widest and (unsupported or _ALL_EXPERTS)) or shared
                changed.setdefault((wanted, given, reason), []).extend(layers)
        if len(by_request) > 1:
            split.append(module)
            alone = {wanted: nearest_legal(target, shapes, wanted, layout, tensor_parallel) for wanted in by_request}
            repair_bytes += sum(sizer.split(x, given)[0] - sizer.split(x, alone[s])[0] for s, x in by_request.items())
        if given.quantized:
            assignment |= dict.fromkeys((layer.name for layer in members), given)
    if split and not repair:
        raise split_error(split, repair_bytes, "pass --repair (repair=True)")
    changes = [
        Change(tuple(layer.name for layer in layers), wanted, given, reason, extra_bytes(layers, wanted, given))
        for (wanted, given, reason), layers in changed.items()
    ]
    return Fitted(layout, target, assignment, changes, sizer.size(assignment))


def _data_bytes(sizer: Sizer, layers: Sequence[Layer], scheme: Scheme) -> int:
    if not scheme.quantized or sizer.target.rules.holds(scheme):
        return sizer.split(layers, scheme)[0]
    # The target has no size for it: count the codes and a 16-bit scale per group.
    return sum(x.weights * scheme.bits // 8 + 2 * x.weights // scheme.group(x.columns) for x in layers)


def conversion_cost(requested: Mapping[str, Scheme], origin: Target, fitted: Fitted) -> str:
    """The sum of all changes, with what the two formats spend differently on the same scheme."""
    before, after = Sizer(fitted.layout, origin), Sizer(fitted.layout, fitted.target)
    layers = [x for x in fitted.layout.layers if requested[x.name].quantized or x.name in fitted.assignment]
    old = sum(_data_bytes(before, [layer], requested[layer.name]) for layer in layers)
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
