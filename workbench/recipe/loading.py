"""Holding a checkpoint's tensors and config, planned or written, against the model that its loader builds."""

from collections.abc import Mapping
from typing import Any

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError, warn
from workbench.recipe.fitting import Fitted
from workbench.targets.findings import Finding
from workbench.targets.target import Target


def loading_findings(
    target: Target, layout: Layout, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
) -> list[Finding]:
    if (replacement := target.rules.replacement) is None:
        return []
    return replacement.findings(
        layout, target.config.read(config, layout.name), *target.codec.unpacked(config, tensors)
    )


def require_loadable(fitted: Fitted, tensors: Mapping[str, TensorInfo]) -> None:
    """`tensors` are those that will be written."""
    target, layout = fitted.target, fitted.layout
    config = target.config.config_files(layout, fitted.assignment)["config.json"]
    for finding in loading_findings(target, layout, config, tensors):
        if finding.severity == "error":
            raise WorkbenchError(
                f"As {target.name}, {layout.name} would not load in transformers. {finding.modules}: {finding.problem} "
                "Check that config.json belongs to these weights, or use another target."
            )
        warn(finding.problem)
    if reason := target.rules.why_only_vllm(fitted.assignment, layout):
        warn(reason)
