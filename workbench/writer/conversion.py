"""Carrying out a plan. Each thread reads, rounds and writes a run of rows, so that the three overlap."""

import shutil
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from workbench.checkpoint.decoding import bytes_of, torch_dtype
from workbench.checkpoint.layout import Layer
from workbench.errors import WorkbenchError
from workbench.model.checkpoint_weights import written_weights
from workbench.model.model import Model
from workbench.recipe.fitting import Fitted
from workbench.rounding.quantizer import QuantizedWeights
from workbench.runtime.settings import Runtime
from workbench.writer.plan import WORK, Job, PartialCheckpoint, WritePlan


def write_weights(
    weights: QuantizedWeights, fitted: Fitted, jobs: Sequence[Job], partial: PartialCheckpoint, runtime: Runtime
) -> int:
    """Returns how many bytes an earlier run had already written."""
    source, resumed, lock = weights.reader.source, [], threading.Lock()

    def carry_out(job: Job) -> None:
        if partial.holds(job):
            resumed.append(job.nbytes)
        else:
            checksum = 0
            for spec, tensor in zip(job.specs, _on_host(_by_spec(job, _convert(job, weights, fitted))), strict=True):
                assert tensor.dtype == torch_dtype(spec.dtype), spec
                partial.write(job, spec, data := bytes_of(tensor))
                checksum = zlib.crc32(data, checksum)
            partial.note(job, checksum)
        with lock:
            bar.update(job.nbytes)

    dropping = source.shards if source.shards and source.shards.drops_shards else None

    def shards(job: Job) -> list[str]:
        return source.shards_of(job.tensor) if dropping else []

    stages = [list(stage) for _, stage in groupby(jobs, lambda job: shards(job)[:1])]
    with runtime.progress("Writing the checkpoint", sum(job.nbytes for job in jobs), "B") as bar:
        for stage in stages:
            if dropping:
                dropping.drop(keep={shard for job in stage for shard in shards(job)})
            _in_threads(carry_out, stage, runtime.device)
    return sum(resumed)


def _in_threads(work: Callable[[Job], None], jobs: Sequence[Job], device: torch.device) -> None:
    """One job a core beats torch's own threads, whose tensors would not stay in cache."""
    cores, pending, stop = torch.get_num_threads(), iter(jobs), threading.Event()

    def worker() -> None:
        torch.set_num_threads(1)
        try:
            with _own_stream(device):
                while not stop.is_set() and (job := next(pending, None)):
                    work(job)
        except BaseException:
            stop.set()
            raise

    # One more than there are cores, for the time that each waits for the disk. MPS is not thread-safe.
    count = {"mps": 1, "cuda": min(cores + 1, 8)}.get(device.type, cores + 1)
    with ThreadPoolExecutor(count) as pool:
        try:
            for future in [pool.submit(worker) for _ in range(count)]:
                future.result()
        finally:
            stop.set()
            pool.shutdown()
            torch.set_num_threads(cores)


@contextmanager
def _own_stream(device: torch.device) -> Iterator[None]:
    """Give the thread a stream, so that one thread's copies overlap another's kernels."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        yield


def _on_host(tensors: list[Tensor]) -> list[Tensor]:
    copies = [tensor.contiguous().to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
    if any(tensor.is_cuda for tensor in tensors):
        torch.cuda.current_stream().synchronize()
    return copies


def _by_spec(job: Job, tensors: list[Tensor]) -> list[Tensor]:
    """Scattered specs each take their own rows of one tensor."""
    if len(tensors) > 1:
        return tensors
    first, taken = job.rows.start if job.rows else 0, []
    for scatter in (spec.scatter for spec in job.specs if spec.scatter):
        rows = scatter.rows[scatter.within(job.rows)]
        taken.append(tensors[0] if len(rows) == len(tensors[0]) else tensors[0][[row - first for row in rows]])
    return taken or tensors


def _convert(job: Job, weights: QuantizedWeights, fitted: Fitted) -> list[Tensor]:
    codec, layout = fitted.target.codec, fitted.layout
    content, reader, dtype = job.content, weights.reader, torch_dtype(job.specs[0].dtype)
    if not isinstance(content, Layer):
        for block, names in codec.cache_scales(layout).items():
            if content.name in names:
                return [torch.tensor([weights.cache[block][names.index(content.name)]], dtype=dtype)]
        stored = codec.read_other(content.name, job.rows, reader, layout)
        return [codec.encode_other(_narrowed(stored, dtype, job), content.name)]
    if (quantized := weights.quantized(content, job.rows)) is None:
        stored, is_packed = reader.stored(content, job.rows), job.specs[0].block_type  # As the source had it.
        return [codec.encode_plain(stored if is_packed else _narrowed(stored, dtype, job), content, layout)]
    if not all(part is None or part.isfinite().all() for part in quantized.scales):
        raise WorkbenchError(
            f"{content.tensor} has weights so large that their scales overflow 16 bits. Keep it at 16 bits."
        )
    return codec.encode(quantized, content, layout, weights.input_scale(content))


def _narrowed(tensor: Tensor, dtype: torch.dtype, job: Job) -> Tensor:
    if tensor.dtype != dtype and not (tensor := tensor.to(dtype)).isfinite().all():
        raise WorkbenchError(f"{job.tensor} has values too large for {dtype}. Convert the model to bfloat16 first.")
    return tensor


# Checking a written checkpoint against its plan before it is let out.

_DECODED_SAMPLES = 4


def read_back(folder: Path, model: Model, fitted: Fitted, plan: WritePlan, weights: QuantizedWeights) -> None:
    """Check headers, config and size in full, and decode a few of the layers that `weights` quantizes."""
    written = written_weights(folder, model, fitted.layout)
    beside = {tensor.name for tensor in fitted.target.codec.companions(fitted.layout)}
    checks = {
        "tensors": written.files.tensors == {name: x for name, x in plan.files.tensors.items() if name not in beside},
        "config": written.assignment == fitted.assignment,
        "size": written.files.nbytes == fitted.size.bytes,
        "cache scales": written.cache == {block: weights.cache[block] for block in fitted.layout.fp8_cache},
    }
    for layer in _samples(plan.jobs, weights)[:_DECODED_SAMPLES]:
        expected = weights.layer(layer)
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
