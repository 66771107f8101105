"""Holding a planned checkpoint's tensors and config against the model that its loader builds."""

import itertools
from functools import lru_cache

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layout
from workbench.checkpoint.placement import placement_of
from workbench.errors import WorkbenchError, warn
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.targets import target_named
from workbench.targets.findings import Finding
from workbench.targets.target import Target


def require_loadable(target: Target, layout: Layout, assignment: Assignment) -> None:
    """Of the checkpoint that is about to be written."""
    for finding in _planned_findings(target, layout, assignment):
        warn(finding.problem)
    if reason := target.rules.why_only_vllm(assignment, layout):
        warn(reason)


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
