"""Checking a written checkpoint against its plan before it is let out."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from workbench.checkpoint.layout import Layer
from workbench.errors import WorkbenchError
from workbench.model.checkpoint_weights import CheckpointWeights
from workbench.recipe.fitting import Fitted
from workbench.rounding.quantizer import Quantizer
from workbench.schemes.scheme import Scheme
from workbench.writer.partial import WORK
from workbench.writer.plan import Job, WritePlan

_DECODED_SAMPLES = 4


def read_back(folder: Path, plan: WritePlan, jobs: Sequence[Job], fitted: Fitted, quantizer: Quantizer) -> None:
    """Check headers, config and size in full, and decode a few of the layers of `jobs`."""
    written = CheckpointWeights(folder, fitted.layout)
    checks = {
        "tensors": written.tensors == plan.tensors,
        "config": written.assignment == fitted.assignment,
        "size": written.bytes == fitted.size.bytes,
    }
    for scheme, layer in list(_samples(jobs, fitted, quantizer).items())[:_DECODED_SAMPLES]:
        expected = quantizer.values(layer, scheme).cpu()
        checks[layer.name] = all(checks.values()) and torch.allclose(written.layer(layer), expected, 1e-5, 1e-9)
    if wrong := [name for name, right in checks.items() if not right]:
        shutil.rmtree(folder / WORK)  # Or the next run would resume the same bytes.
        raise WorkbenchError(
            f"Read back, the checkpoint differs from the recipe in its {wrong[0]}, so it was not kept. "
            "Check the disk; if it is sound, please report this."
        )


def _samples(jobs: Sequence[Job], fitted: Fitted, quantizer: Quantizer) -> dict[Scheme, Layer]:
    """The smallest layer of each scheme, unless it is too large to hold whole or its shard was dropped."""
    source = quantizer.source
    if source.drops_shards:
        jobs = [job for job in jobs if source.shards_of(job.tensor)[0] == source.shards_of(jobs[-1].tensor)[0]]
    layers = [job.content for job in jobs if isinstance(job.content, Layer) and job.rows is None]
    layers.sort(key=lambda layer: -layer.weights)
    return {fitted.assignment[layer.name]: layer for layer in layers if layer.name in fitted.assignment}
