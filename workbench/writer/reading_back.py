"""Checking a written checkpoint against its plan before it is let out."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from workbench.checkpoint.layout import Layer
from workbench.errors import WorkbenchError
from workbench.model.checkpoint_weights import CheckpointWeights
from workbench.model.gguf_weights import GgufWeights
from workbench.model.model import Model
from workbench.recipe.fitting import Fitted
from workbench.rounding.weights import QuantizedWeights
from workbench.writer.partial import WORK
from workbench.writer.plan import Job, WritePlan

_DECODED_SAMPLES = 4


def read_back(folder: Path, model: Model, fitted: Fitted, plan: WritePlan, weights: QuantizedWeights) -> None:
    """Check headers, config and size in full, and decode a few of the layers that `weights` quantizes."""
    written = GgufWeights(folder, model, fitted.layout) if fitted.layout.template else CheckpointWeights(folder, model)
    checks = {
        "tensors": written.files.tensors == plan.files.tensors,
        "config": written.assignment == fitted.assignment,
        "size": written.files.nbytes == fitted.size.bytes,
        "cache scales": written.cache == {block: weights.cache[block] for block in fitted.layout.fp8_cache},
    }
    for layer in _samples(plan.jobs, weights)[:_DECODED_SAMPLES]:
        expected = weights.layer(layer).cpu()
        kept = slice(written.rows_held(layer))
        checks[layer.name] = all(checks.values()) and torch.allclose(
            written.layer(layer)[kept], expected[kept], 1e-5, 1e-9
        )
    if wrong := [name for name, right in checks.items() if not right]:
        shutil.rmtree(folder / WORK)  # Or the next run would resume the same bytes.
        raise WorkbenchError(
            f"Read back, the checkpoint differs from the recipe in its {wrong[0]}, so it was not kept. "
            "Check the disk; if it is sound, please report this."
        )


def _samples(jobs: Sequence[Job], weights: QuantizedWeights) -> list[Layer]:
    """The smallest layer of each scheme, unless it is too large to hold whole or its shard was dropped."""
    source, assignment = weights.reader.source, weights.assignment
    jobs = [job for job in jobs if job.content.name in assignment]
    if source.shards and source.shards.drops_shards:
        jobs = [job for job in jobs if all(map(source.shards.is_at_hand, source.shards_of(job.tensor)))]
    layers = [job.content for job in jobs if isinstance(job.content, Layer) and job.rows is None]
    layers.sort(key=lambda layer: -layer.weights)
    return list({assignment[layer.name]: layer for layer in layers}.values())
