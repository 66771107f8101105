"""Where every byte of a checkpoint goes, worked out before any is written."""

import math
import shutil
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, runs_of
from workbench.checkpoint.placement import LOADED
from workbench.errors import WorkbenchError, explaining_full_disk
from workbench.recipe.fitting import Fitted
from workbench.runtime.distributed import Ranks
from workbench.schemes.scheme import FULL
from workbench.targets.container import FileLayout, TensorSpec
from workbench.util.files import list_folder

# A job holds about five bytes for each of these, and larger tensors are cut into runs of rows.
TASK_ELEMENTS = 2**23
_ROW_MULTIPLE = 32  # Zero points are packed along the rows.
_MADE = TensorInfo("", "BF16", ())  # Stands for a tensor that is in no file of the source.


class Job(NamedTuple):
    """A layer or other tensor of the source, or a run of its rows, and the specs that it goes into."""

    number: int
    content: Layer | TensorInfo
    tensor: str  # Of the source, from which it is read.
    specs: list[TensorSpec]
    rows: range | None = None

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


def make_plan(fitted: Fitted, stored: Mapping[str, TensorInfo], size_class: str | None = None) -> WritePlan:
    codec = fitted.target.codec
    layout = codec.labelled(fitted.layout, size_class) if size_class else fitted.layout
    contents: list[tuple[Layer | TensorInfo, list[TensorSpec]]] = []
    contents += [(x, codec.specs(x, fitted.assignment.get(x.name, FULL), layout)) for x in layout.layers]
    contents += [(x, [codec.other_spec(x, layout)]) for x in (*codec.others(layout), *codec.companions(layout))]
    placed: dict[str, tuple[int | None, TensorSpec]] = {}
    for content, specs in contents:
        for spec in (spec for spec in specs if spec.is_first):
            if spec.name in placed:
                raise WorkbenchError(f"Two source tensors would both be written as {spec.name}. Remove one.")
            placed[spec.name] = content.block if isinstance(content, Layer) else None, spec

    def source(content: Layer | TensorInfo) -> str:
        return content.tensor if isinstance(content, Layer) else codec.source_of(content.name, layout)

    contents.sort(key=lambda pair: stored.get(source(pair[0]), _MADE).file)
    runs = ((own, source(own), specs, rows) for own, specs in contents if specs for rows in _runs(own, specs))
    return WritePlan(
        [Job(number, *run) for number, run in enumerate(runs)], codec.container.lay_out(layout, placed.values())
    )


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


# A half-written checkpoint, with a journal from which a later run goes on.
#
# The journal holds a checksum of each finished job. A later run trusts only the bytes that still match, so
# nothing has to be synced to disk, and even a power cut loses no more than what it damaged.

WORK = ".work"


class PartialCheckpoint:
    def __init__(self, folder: Path, plan: WritePlan, identity: str, ranks: Ranks) -> None:
        """Whatever a run of another `identity` has left in `folder` is dropped."""
        self.folder, self._plan = folder, plan
        mark, self._journal = folder / WORK / identity, folder / WORK / f"{ranks.rank}.log"
        if ranks.first:
            self._lay_out(mark)
        ranks.wait()
        if not ranks.all(mark.exists()):
            raise WorkbenchError(f"Not every rank sees {folder.parent}. Put --out on a file system that all share.")
        lines = (line.split() for log in mark.parent.glob("*.log") for line in log.read_bytes().splitlines())
        self._checksums = {words[0]: words[1] for words in lines if len(words) == 2}

    def _lay_out(self, mark: Path) -> None:
        if not mark.exists():
            shutil.rmtree(self.folder)
        for file in set(list_folder(self.folder)) - self._plan.files.headers.keys():
            (self.folder / file).unlink(missing_ok=True)  # macOS deletes a `._` file with its owner.
        for file, size in self._plan.files.sizes.items():
            (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / file).touch()
            with (self.folder / file).open("r+b") as stream:
                stream.write(self._plan.files.headers[file])
                stream.truncate(size)
        mark.parent.mkdir(exist_ok=True)
        mark.touch()

    def write(self, job: Job, spec: TensorSpec, data: memoryview) -> None:
        file, starts, size = self._plan.place(job, spec)
        assert len(data) == len(starts) * size, spec
        with explaining_full_disk(self.folder), (self.folder / file).open("r+b") as stream:
            for number, start in enumerate(starts):
                stream.seek(start)
                stream.write(data[number * size : (number + 1) * size])

    def note(self, job: Job, checksum: int) -> None:
        with explaining_full_disk(self.folder), self._journal.open("ab") as journal:
            journal.write(b"\n%d %d" % (job.number, checksum))

    def holds(self, job: Job) -> bool:
        if (noted := self._checksums.get(b"%d" % job.number)) is None:
            return False
        checksum = 0
        for spec in job.specs:
            file, starts, size = self._plan.place(job, spec)
            with (self.folder / file).open("rb") as stream:
                for start in starts:
                    stream.seek(start)
                    checksum = zlib.crc32(stream.read(size), checksum)
        return noted == b"%d" % checksum
