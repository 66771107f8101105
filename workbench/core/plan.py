"""Where every byte of a checkpoint goes, worked out before any is written."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from workbench.checkpoint.header import DTYPES, TensorInfo
from workbench.checkpoint.layout import Layer
from workbench.errors import WorkbenchError
from workbench.recipe.fitting import Fitted
from workbench.schemes.scheme import FULL
from workbench.targets.shards import HEADER_FRAME_BYTES, HEADER_OPENING, Piece, shard_files


class Job(NamedTuple):
    """One layer or other tensor of the source, and the pieces that it becomes."""

    content: Layer | TensorInfo
    pieces: list[Piece]


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    headers: dict[str, bytes]  # By file, with the length in front.
    tensors: dict[str, TensorInfo]  # As they will lie in the files.

    def place(self, piece: Piece) -> tuple[str, int]:
        tensor = self.tensors[piece.name]
        return tensor.file, tensor.start + piece.slot * piece.nbytes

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


def make_plan(fitted: Fitted) -> Plan:
    layout, target, shards = fitted.layout, fitted.target, shard_files(fitted.layout)
    jobs = [Job(x, target.pieces(x, fitted.assignment.get(x.name, FULL), layout)) for x in layout.layers]
    jobs += [Job(tensor, [target.other_piece(tensor, layout)]) for tensor in layout.others]
    by_file: dict[str, list[Piece]] = {file: [] for file in shards.values()}
    for content, pieces in jobs:
        for piece in pieces:
            if not piece.slot:
                shard = shards[content.block if isinstance(content, Layer) else None]
                by_file.setdefault(piece.file or shard, []).append(piece)
    headers: dict[str, bytes] = {}
    tensors: dict[str, TensorInfo] = {}
    for file, pieces in by_file.items():
        headers[file] = _lay_out(file, pieces, tensors)
    return Plan(jobs, headers, tensors)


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
