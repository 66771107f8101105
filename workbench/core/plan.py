"""Where every byte of a checkpoint goes, worked out before any is written."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from workbench.checkpoint.header import DTYPES, TensorInfo
from workbench.checkpoint.layout import Layer
from workbench.errors import WorkbenchError
from workbench.ranks import Ranks
from workbench.recipe.fitting import Fitted
from workbench.schemes.scheme import FULL
from workbench.targets.shards import HEADER_FRAME_BYTES, HEADER_OPENING, Piece, shard_files

# A job holds about five bytes for each of these, and larger tensors are cut into runs of rows.
TASK_ELEMENTS = 2**23
_ROW_MULTIPLE = 32  # Zero points are packed along the rows.


class Job(NamedTuple):
    """A layer or other tensor of the source, or a run of its rows, and the pieces that it goes into."""

    number: int
    content: Layer | TensorInfo
    pieces: list[Piece]
    rows: range | None = None

    @property
    def tensor(self) -> str:
        return _tensor_of(self.content)

    @property
    def nbytes(self) -> int:
        whole = sum(piece.nbytes for piece in self.pieces)
        return whole if self.rows is None else whole * len(self.rows) // _matrix(self.content)[0]


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]  # In the order of the source's files.
    headers: dict[str, bytes]  # By file, with the length in front.
    tensors: dict[str, TensorInfo]  # As they will lie in the files.

    def place(self, job: Job, piece: Piece) -> tuple[str, Sequence[int], int]:
        """The file, the starts and the size of the stretches that take a job's part of a piece."""
        tensor = self.tensors[piece.name]
        start = tensor.start + piece.slot * piece.nbytes
        if job.rows is None or piece.row_axis is None:
            return tensor.file, [start], piece.nbytes
        line, rows = piece.nbytes // math.prod(piece.shape[: piece.row_axis]), _matrix(job.content)[0]
        first, last = (line * row // rows for row in (job.rows.start, job.rows.stop))
        return tensor.file, range(start + first, start + piece.nbytes, line), last - first

    def share(self, ranks: Ranks) -> list[Job]:
        """A rank's jobs. Machines get whole files, as network file systems may lose writes that share a page."""
        one_machine = ranks.local_size == ranks.size

        def unit(job: Job) -> str:
            return job.content.name if one_machine else self.tensors[job.pieces[0].name].file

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


def make_plan(fitted: Fitted, stored: Mapping[str, TensorInfo]) -> Plan:
    layout, target, shards = fitted.layout, fitted.target, shard_files(fitted.layout)
    contents: list[tuple[Layer | TensorInfo, list[Piece]]] = []
    contents += [(x, target.pieces(x, fitted.assignment.get(x.name, FULL), layout)) for x in layout.layers]
    contents += [(tensor, [target.other_piece(tensor, layout)]) for tensor in layout.others]
    by_file: dict[str, list[Piece]] = {file: [] for file in shards.values()}
    for content, pieces in contents:
        for piece in pieces:
            if not piece.slot:
                shard = shards[content.block if isinstance(content, Layer) else None]
                by_file.setdefault(piece.file or shard, []).append(piece)
    headers: dict[str, bytes] = {}
    tensors: dict[str, TensorInfo] = {}
    for file, pieces in by_file.items():
        headers[file] = _lay_out(file, pieces, tensors)
    contents.sort(key=lambda pair: stored[_tensor_of(pair[0])].file)
    runs = ((content, pieces, rows) for content, pieces in contents for rows in _runs(content, pieces))
    return Plan([Job(number, *run) for number, run in enumerate(runs)], headers, tensors)


def _tensor_of(content: Layer | TensorInfo) -> str:
    return content.tensor if isinstance(content, Layer) else content.name


def _matrix(content: Layer | TensorInfo) -> tuple[int, int]:
    if isinstance(content, Layer):
        return content.rows, content.columns
    return math.prod(content.shape[:-1]), math.prod(content.shape[-1:])


def _runs(content: Layer | TensorInfo, pieces: list[Piece]) -> Sequence[range | None]:
    rows, columns = _matrix(content)
    reordered = content.transposed if isinstance(content, Layer) else content.shape != pieces[0].shape
    if reordered or rows * columns <= TASK_ELEMENTS:
        return [None]
    step = max(1, TASK_ELEMENTS // columns // _ROW_MULTIPLE) * _ROW_MULTIPLE
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]


def _lay_out(file: str, pieces: Iterable[Piece], tensors: dict[str, TensorInfo]) -> bytes:
    """Add the file's tensors to `tensors`, and return its header."""
    ordered = sorted(pieces, key=lambda piece: -DTYPES[piece.dtype][1])  # Widest first keeps all aligned.
    length = HEADER_FRAME_BYTES + sum(piece.header_bytes for piece in ordered)
    entries, offset = [], 0
    for piece in ordered:
        if piece.name in tensors:
            raise WorkbenchError(f"Two source tensors would both be written as {piece.name}. Remove one.")
        tensor = tensors[piece.name] = TensorInfo(piece.name, piece.dtype, piece.whole_shape, file, 8 + length + offset)
        entries.append(piece.header_entry(offset, offset + tensor.nbytes))
        offset += tensor.nbytes
    return length.to_bytes(8, "little") + f"{HEADER_OPENING}{''.join(entries)}}}".encode().ljust(length)
