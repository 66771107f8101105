"""Carrying out a plan, a tensor at a time."""

from pathlib import Path

import torch
from torch import Tensor

from workbench.checkpoint.layout import Layer
from workbench.checkpoint.reader import bytes_of, require_finite, torch_dtype
from workbench.console import progress
from workbench.core.plan import Job, Plan
from workbench.errors import WorkbenchError
from workbench.recipe.fitting import Fitted
from workbench.rounding.rounder import Rounder


def write_weights(plan: Plan, fitted: Fitted, rounder: Rounder, folder: Path) -> None:
    for file, size in plan.file_sizes.items():
        (folder / file).parent.mkdir(exist_ok=True)
        with (folder / file).open("wb") as stream:
            stream.write(plan.headers[file])
            stream.truncate(size)
    with progress("Writing", sum(tensor.nbytes for tensor in plan.tensors.values()), "B") as bar:
        for job in plan.jobs:
            for piece, tensor in zip(job.pieces, _convert(job, fitted, rounder), strict=True):
                assert (tensor.shape, tensor.dtype) == (piece.shape, torch_dtype(piece.dtype)), piece
                file, start = plan.place(piece)
                with (folder / file).open("r+b") as stream:
                    stream.seek(start)
                    stream.write(bytes_of(tensor.contiguous().cpu()))
                bar.update(piece.nbytes)


def _convert(job: Job, fitted: Fitted, rounder: Rounder) -> list[Tensor]:
    content, dtype = job.content, torch_dtype(job.pieces[0].dtype)
    if not isinstance(content, Layer):
        return [
            fitted.target.encode_other(_kept(rounder.reader.tensor(content.name), dtype, content.name), content.name)
        ]
    scheme = fitted.assignment.get(content.name)
    if scheme is None:
        return [fitted.target.encode_plain(_kept(rounder.reader.stored(content), dtype, content.tensor), content)]
    quantized = rounder.quantized(content, scheme)
    if not all(part is None or part.isfinite().all() for part in quantized.scales):
        raise WorkbenchError(
            f"{content.tensor} has weights so large that their scales overflow 16 bits. Keep it at 16 bits."
        )
    return fitted.target.encode(quantized, content, fitted.layout, rounder.input_scale(content, scheme))


def _kept(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    require_finite(tensor, name)
    if tensor.dtype == dtype:
        return tensor
    if not (narrowed := tensor.to(dtype)).isfinite().all():
        raise WorkbenchError(f"{name} has values too large for {dtype}. Convert the model to bfloat16 first.")
    return narrowed
