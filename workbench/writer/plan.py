"""Where every byte of a checkpoint goes, worked out before any is written."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer
from workbench.checkpoint.placement import LOADED
from workbench.errors import WorkbenchError
from workbench.recipe.fitting import Fitted
from workbench.runtime.distributed import Ranks
from workbench.schemes.scheme import FULL
from workbench.targets.container import FileLayout, TensorSpec
from workbench.util.runs import runs_of

# A job holds about five bytes for each of these, and larger tensors are cut into runs of rows.
TASK_ELEMENTS = 2**23
_ROW_MULTIPLE = 32  # Zero points are packed along the rows.
_MADE = TensorInfo("", "BF16", ())  # Stands for a tensor that is in no file of the source.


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
    files: FileLayout

    def place(self, job: Job, spec: TensorSpec) -> tuple[str, Sequence[int], int]:
        """The file, the starts and the size of the spans that take a job's part of a spec."""
        tensor = self.files.tensors[spec.name]
        if spec.scatter:
            line, places = spec.nbytes // spec.shape[0], spec.scatter.places[spec.scatter.within(job.rows)]
            if isinstance(places, range) and places.step == 1:
                return tensor.file, [tensor.start + places.start * line], len(places) * line
            return tensor.file, [tensor.start + place * line for place in places], line
        start = tensor.start + spec.slot * spec.turns * spec.nbytes
        if spec.turns > 1:
            line, own = (
                spec.nbytes // spec.shape[0],
                job.rows if job.rows and spec.row_axis == 0 else range(spec.shape[0]),
            )
            starts = range(start + spec.turn * line, start + spec.turns * spec.nbytes, spec.turns * line)
            return tensor.file, starts[own.start : own.stop], line
        if job.rows is None or spec.row_axis is None:
            return tensor.file, [start], spec.nbytes
        line, rows = spec.nbytes // math.prod(spec.shape[: spec.row_axis]), _matrix(job.content)[0]
        first, last = (line * row // rows for row in (job.rows.start, job.rows.stop))
        return tensor.file, range(start + first, start + spec.nbytes, line), last - first

    def share(self, ranks: Ranks) -> list[Job]:
        """A rank's jobs. Machines get whole files, as network file systems may lose writes that share a page."""
        one_machine = ranks.local_size == ranks.size

        def unit(job: Job) -> str:
            return job.content.name if one_machine else self.files.tensors[job.specs[0].name].file

        own = set(ranks.share(list(dict.fromkeys(map(unit, self.jobs)))))
        return [job for job in self.jobs if unit(job) in own]


def make_plan(fitted: Fitted, stored: Mapping[str, TensorInfo]) -> WritePlan:
    layout, codec = fitted.layout, fitted.target.codec
    contents: list[tuple[Layer | TensorInfo, list[TensorSpec]]] = []
    contents += [(x, codec.specs(x, fitted.assignment.get(x.name, FULL), layout)) for x in layout.layers]
    contents += [(tensor, [codec.other_spec(tensor, layout)]) for tensor in codec.others(layout)]
    placed: dict[str, tuple[int | None, TensorSpec]] = {}
    for content, specs in contents:
        for spec in (spec for spec in specs if spec.is_first):
            if spec.name in placed:
                raise WorkbenchError(f"Two source tensors would both be written as {spec.name}. Remove one.")
            placed[spec.name] = content.block if isinstance(content, Layer) else None, spec
    contents.sort(key=lambda pair: stored.get(_tensor_of(pair[0]), _MADE).file)
    runs = ((content, specs, rows) for content, specs in contents if specs for rows in _runs(content, specs))
    return WritePlan(
        [Job(number, *run) for number, run in enumerate(runs)], codec.container.lay_out(layout, placed.values())
    )


def _tensor_of(content: Layer | TensorInfo) -> str:
    return content.tensor if isinstance(content, Layer) else content.name


def _matrix(content: Layer | TensorInfo) -> tuple[int, int]:
    if isinstance(content, Layer):
        return content.rows, content.columns
    return math.prod(content.shape[:-1]), math.prod(content.shape[-1:])


def _runs(content: Layer | TensorInfo, specs: list[TensorSpec]) -> Sequence[range | None]:
    rows, columns = _matrix(content)
    reordered = content.transposed if isinstance(content, Layer) else content.shape != specs[0].shape
    if reordered or content.name.endswith(LOADED) or rows * columns <= TASK_ELEMENTS:
        return [None]
    step = max(1, TASK_ELEMENTS // columns // _ROW_MULTIPLE) * _ROW_MULTIPLE
    return runs_of(rows, step)
