"""Holding a planned checkpoint's tensors and config against the runtimes that will load it."""

import itertools
from functools import lru_cache

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layout
from workbench.checkpoint.placement import placement_of
from workbench.errors import WorkbenchError, warn
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.targets import TARGETS, target_named
from workbench.targets.autoround.target import AUTOROUND
from workbench.targets.findings import Finding
from workbench.targets.loading import IN_VLLM, TRANSFORMERS
from workbench.targets.target import Target


def require_loadable(target: Target, layout: Layout, assignment: Assignment) -> None:
    """Of the checkpoint that is about to be written."""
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
            f"{reason} {'Use --target autoround, or give' if served else 'Give'} them one such scheme (--repair widens "
            "quantized ones), or pass --runtime vllm for a checkpoint that is for vLLM alone."
        )


def why_refused(target: Target, layout: Layout) -> str | None:
    """Return why no recipe gives this model a checkpoint that is right in vLLM, and what to do instead."""
    if target.rules.runtime == TRANSFORMERS or not (reason := target.rules.why_not_in_vllm(layout)):
        return None
    loading = [
        own.rules for own in TARGETS.values() if own.rules.runtimes and not own.rules.why_model_unsupported(layout)
    ]
    if right := [rules.name for rules in loading if not rules.why_not_in_vllm(layout)]:
        remedy = f"For vLLM, use --target {' or '.join(right)}."
    else:
        remedy = "No target writes this model for vLLM."
    if alone := [rules.name for rules in loading if TRANSFORMERS in rules.runtimes]:
        other = "" if target.name in alone else f"--target {alone[0]} "
        remedy += f" For transformers alone, pass {other}--runtime transformers."
    return f"As {target.name}, {layout.name} would be wrong in vLLM: {reason} {remedy}"


def require_any_loadable(target: Target, layout: Layout) -> None:
    """Before a recipe exists, so that no analysis or search is spent on a model that cannot be written."""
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
