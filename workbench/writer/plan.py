"""Where every byte of a checkpoint goes, worked out before any is written."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from workbench.checkpoint.header import DTYPES, TensorInfo
from workbench.checkpoint.layout import Layer
from workbench.errors import WorkbenchError
from workbench.recipe.fitting import Fitted
from workbench.runtime.distributed import Ranks
from workbench.schemes.scheme import FULL
from workbench.targets.shards import HEADER_FRAME_BYTES, HEADER_OPENING, TensorSpec, shard_files

# A job holds about five bytes for each of these, and larger tensors are cut into runs of rows.
TASK_ELEMENTS = 2**23
_ROW_MULTIPLE = 32  # Zero points are packed along the rows.


class Job(NamedTuple):
    """A layer or other tensor of the source, or a run of its rows, and the specs that it goes into."""

    number: int
    content: Layer | TensorInfo
    specs: list[TensorSpec]
    rows: range | None = None

    @property
    def tensor(self) -> str:
        return _tensor_of(self.content)

    @property
    def nbytes(self) -> int:
        whole = sum(spec.nbytes for spec in self.specs)
        return whole if self.rows is None else whole * len(self.rows) // _matrix(self.content)[0]


@dataclass(frozen=True)
class WritePlan:
    jobs: list[Job]  # In the order of the source's files.
    headers: dict[str, bytes]  # By file, with the length in front.
    tensors: dict[str, TensorInfo]  # As they will lie in the files.

    def place(self, job: Job, spec: TensorSpec) -> tuple[str, Sequence[int], int]:
        """The file, the starts and the size of the clip_ratios that take a job's part of a spec."""
        tensor = self.tensors[spec.name]
        start = tensor.start + spec.slot * spec.nbytes
        if job.rows is None or spec.row_axis is None:
            return tensor.file, [start], spec.nbytes
        line, rows = spec.nbytes // math.prod(spec.shape[: spec.row_axis]), _matrix(job.content)[0]
        first, last = (line * row // rows for row in (job.rows.start, job.rows.stop))
        return tensor.file, range(start + first, start + spec.nbytes, line), last - first

    def share(self, ranks: Ranks) -> list[Job]:
        """A rank's jobs. Machines get whole files, as network file systems may lose writes that share a page."""
        one_machine = ranks.local_size == ranks.size

        def unit(job: Job) -> str:
            return job.content.name if one_machine else self.tensors[job.specs[0].name].file

        own = set(ranks.share(list(dict.fromkeys(map(unit, self.jobs)))))
        return [job for job in self.jobs if unit(job) in own]

    @property
    def file_sizes(self) -> dict[str, int]:
        sizes = {file: len(header) for file, header in self.headers.items()}
        for tensor in self.tensors.values():
            sizes[tensor.file] += tensor.nbytes
        return sizes

    def index(self, left_out: Collection[str]) -> dict[str, object]:
        """Of the tensors in all files but those `left_out`."""
        listed = sorted(tensor for tensor in self.tensors.values() if tensor.file not in left_out)
        total, files = sum(tensor.nbytes for tensor in listed), {tensor.name: tensor.file for tensor in listed}
        return {"metadata": {"total_size": total}, "weight_map": files}


def make_plan(fitted: Fitted, stored: Mapping[str, TensorInfo]) -> WritePlan:
    layout, target, shards = fitted.layout, fitted.target, shard_files(fitted.layout)
    contents: list[tuple[Layer | TensorInfo, list[TensorSpec]]] = []
    contents += [(x, target.specs(x, fitted.assignment.get(x.name, FULL), layout)) for x in layout.layers]
    contents += [(tensor, [target.other_spec(tensor, layout)]) for tensor in layout.others]
    by_file: dict[str, list[TensorSpec]] = {file: [] for file in shards.values()}
    for content, specs in contents:
        for spec in specs:
            if not spec.slot:
                shard = shards[content.block if isinstance(content, Layer) else None]
                by_file.setdefault(spec.file or shard, []).append(spec)
    headers: dict[str, bytes] = {}
    tensors: dict[str, TensorInfo] = {}
    for file, specs in by_file.items():
        headers[file] = _lay_out(file, specs, tensors)
    contents.sort(key=lambda pair: stored[_tensor_of(pair[0])].file)
    runs = ((content, specs, rows) for content, specs in contents for rows in _runs(content, specs))
    return WritePlan([Job(number, *run) for number, run in enumerate(runs)], headers, tensors)


def _tensor_of(content: Layer | TensorInfo) -> str:
    return content.tensor if isinstance(content, Layer) else content.name


def _matrix(content: Layer | TensorInfo) -> tuple[int, int]:
    if isinstance(content, Layer):
        return content.rows, content.columns
    return math.prod(content.shape[:-1]), math.prod(content.shape[-1:])


def _runs(content: Layer | TensorInfo, specs: list[TensorSpec]) -> Sequence[range | None]:
    rows, columns = _matrix(content)
    reordered = content.transposed if isinstance(content, Layer) else content.shape != specs[0].shape
    if reordered or rows * columns <= TASK_ELEMENTS:
        return [None]
    step = max(1, TASK_ELEMENTS // columns // _ROW_MULTIPLE) * _ROW_MULTIPLE
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]


def _lay_out(file: str, specs: Iterable[TensorSpec], tensors: dict[str, TensorInfo]) -> bytes:
    """Add the file's tensors to `tensors`, and return its header."""
    ordered = sorted(specs, key=lambda spec: -DTYPES[spec.dtype][1])  # Widest first keeps all aligned.
    length = HEADER_FRAME_BYTES + sum(spec.header_bytes for spec in ordered)
    entries, offset = [], 0
    for spec in ordered:
        if spec.name in tensors:
            raise WorkbenchError(f"Two source tensors would both be written as {spec.name}. Remove one.")
        tensor = tensors[spec.name] = TensorInfo(spec.name, spec.dtype, spec.whole_shape, file, 8 + length + offset)
        entries.append(spec.header_entry(offset, offset + tensor.nbytes))
        offset += tensor.nbytes
    return length.to_bytes(8, "little") + f"{HEADER_OPENING}{''.join(entries)}}}".encode().ljust(length)
