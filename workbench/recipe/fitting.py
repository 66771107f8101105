"""Fitting requested schemes to a model's shapes and a target's rules, saying what had to change."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.placement import placement_of
from workbench.errors import Wording, WorkbenchError, warn
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.targets import TARGETS, target_named
from workbench.targets.autoround.target import AUTOROUND
from workbench.targets.findings import Finding
from workbench.targets.loading import IN_VLLM, TRANSFORMERS
from workbench.targets.target import Size, Sizer, Target
from workbench.util.console import size_text
from workbench.util.names import brief

# Holding a planned checkpoint's tensors and config against the runtimes that will load it.


def require_loadable(target: Target, layout: Layout, assignment: Assignment) -> None:
    """Check the plan of the checkpoint that is about to be written."""
    require_right(target, layout, assignment)
    for finding in _planned_findings(target, layout, assignment):
        warn(finding.problem)
    if not target.rules.runtime and (reason := target.rules.why_only_vllm(assignment, layout)):
        warn(reason)


def require_right(target: Target, layout: Layout, assignment: Assignment) -> None:
    """Refuse what one of the target's runtimes gets wrong, unless it is asked for the other alone."""
    if reason := why_refused(target, layout):
        raise WorkbenchError(reason)
    require_read_rightly(target, layout, assignment)


def require_read_rightly(target: Target, layout: Layout, assignment: Assignment) -> None:
    """Refuse a mix of schemes that transformers misreads, whichever tool writes the tensors."""
    if target.rules.runtime != IN_VLLM and (reason := target.rules.why_misread(assignment, layout)):
        served = not AUTOROUND.rules.why_model_unsupported(layout) and not AUTOROUND.rules.why_not_in_vllm(layout)
        raise WorkbenchError(
            reason
            + Wording(" Use {target:autoround}, or give" if served else " Give")
            + Wording(" them one such scheme ({repair} widens quantized ones), or pass {runtime:vllm} for a checkpoint")
            + " that is for vLLM alone."
        )


def why_refused(target: Target, layout: Layout) -> str | None:
    """Return why no recipe gives this model a checkpoint that is right in vLLM, and what to do instead."""
    if target.rules.runtime == TRANSFORMERS or not (reason := target.rules.why_not_in_vllm(layout)):
        return None
    loading = [
        own.rules for own in TARGETS.values() if own.rules.runtimes and not own.rules.why_model_unsupported(layout)
    ]
    if right := [rules.name for rules in loading if not rules.why_not_in_vllm(layout)]:
        remedy: str = Wording("For vLLM, use {target} ") + f"{' or '.join(right)}."
    else:
        remedy = "No target writes this model for vLLM."
    if alone := [rules.name for rules in loading if TRANSFORMERS in rules.runtimes]:
        other = "" if target.name in alone else f"{{target:{alone[0]}}} "
        remedy += Wording(f" For transformers alone, pass {other}{{runtime:transformers}}.")
    return f"As {target.name}, {layout.name} would be wrong in vLLM: {reason} " + remedy


def require_any_loadable(target: Target, layout: Layout) -> None:
    """Check that some mix loads before a recipe exists, so that no analysis or search is spent on a model that cannot
    be written.
    """
    if target.rules.replacement and placement_of(layout):
        _try_a_mix(target.name, layout)


@lru_cache(maxsize=8)
def _try_a_mix(name: str, layout: Layout) -> None:
    target, schemes = target_named(name), itertools.cycle((Scheme(4, 32), Scheme(8, 32)))
    assignment: dict[str, Scheme] = {}
    for layers in target.rules.decisions(layout).values():
        scheme = next(schemes)
        if not any(target.rules.why_unsupported(layer, scheme, layout) for layer in layout.tally(layers)):
            assignment |= {layer.name: scheme for layer in layers if layer.in_decoder}
    _planned_findings(target, layout, assignment)


def _planned_findings(target: Target, layout: Layout, assignment: Assignment) -> list[Finding]:
    """Raises for the first error, and returns the warnings."""
    if (replacement := target.rules.replacement) is None:
        return []
    codec, layers = target.decoder, (layer for layer in layout.layers if not layer.expert)  # Expert 0 stands for all.
    specs = [spec for layer in layers for spec in codec.specs(layer, assignment.get(layer.name, FULL), layout)]
    specs += [codec.other_spec(tensor, layout) for tensor in codec.others(layout)]
    tensors = {spec.name: TensorInfo(spec.name, spec.dtype, spec.shape) for spec in specs}
    config = target.config.config_files(layout, assignment)["config.json"]
    findings = replacement.findings(layout, target.config.read(config, layout.name), *codec.unpacked(config, tensors))
    if error := next((finding for finding in findings if finding.severity == "error"), None):
        raise WorkbenchError(
            f"As {target.name}, {layout.name} would not load in transformers. {error.modules}: {error.problem} "
            "Check that config.json belongs to these weights, or use another target."
        )
    return findings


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
    """Return the nearest legal scheme: never fewer bits; then the closest group size, finer first; else 16 bits."""
    if not why_group_unsupported(target, layers, wanted, layout, tensor_parallel):
        return wanted
    columns = max(layer.columns for layer in layers)
    usual = target.rules.default_bits  # Who asks for one of these gets no slower kernel unasked.

    def distance(scheme: Scheme) -> tuple[bool, int, bool, bool, int]:
        gap = scheme.group(columns) - wanted.group(columns)
        slower = wanted.bits in usual and scheme.bits not in usual
        return slower, scheme.bits, scheme.has_codebook, gap > 0, abs(gap)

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

    `origin` is the target that the schemes were made for. Changes are counted against its bytes.
    """
    require_supported(target, layout, fuse)
    target = target.suited_to(set(requested.values()))
    sizer, before = Sizer(layout, target), Sizer(layout, origin or target)

    def extra_bytes(layers: Sequence[Layer], wanted: Scheme, given: Scheme) -> int:
        return sizer.split(layers, given)[0] - _data_bytes(before, layers, wanted)

    assignment: dict[str, Scheme] = {}
    changed: dict[tuple[Scheme, Scheme, str], list[Layer]] = {}
    split, repair_bytes = [], 0
    groups = (
        target.rules.choices(layout, fuse and target.rules.fuses, {})
        if repair
        else target.rules.decisions(layout, fuse)
    )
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
