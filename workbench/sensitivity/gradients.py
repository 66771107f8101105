"""What the probe leaves for gptq: the gradient at each block's output, so that any block can be taken backwards alone.

The calibration sequences, their supplement and the validation sequences are numbered in one row.
"""

import io
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from workbench.checkpoint.layout import Layout
from workbench.model.memory import gradient_bytes, gradient_share
from workbench.runtime.cache import BackgroundWriter, Cache, is_sound, read_checksummed, write_checksummed
from workbench.text.sequences import SUPPLEMENT, Sequences
from workbench.util.files import digest

# Unfinished work as a stream of named arrays: on disk to resume from, or as bytes for other ranks.

Arrays = Iterable[tuple[str, np.ndarray]]

INTERVAL_SECONDS = 20.0
_TIME_SHARE = 0.05  # Of a run, at most, goes to saving.


class Savepoint:
    """A file from which an interrupted pass resumes. If `key` is None, it saves and loads nothing."""

    def __init__(self, cache: Cache, key: str | None, folder: str = "unfinished") -> None:
        self._path = cache.folder(folder) / key if key else None
        self._due = time.monotonic() + INTERVAL_SECONDS

    def load(self) -> Iterator[tuple[str, np.ndarray]]:
        if self._path and is_sound(self._path):
            with self._path.open("rb") as stream:
                yield from _read(stream)

    def save(self, arrays: Arrays) -> None:
        began = time.monotonic()
        if self._path:
            write_checksummed(self._path, _encoded(arrays), durable=True)
        self._due = time.monotonic() + max(INTERVAL_SECONDS, (time.monotonic() - began) / _TIME_SHARE)

    def save_if_due(self, arrays: Callable[[], Arrays]) -> None:
        if time.monotonic() >= self._due:
            self.save(arrays())


def discard_savepoints(cache: Cache, prefix: str) -> None:
    for path in cache.folder("unfinished").glob(f"{prefix}*"):
        path.unlink(missing_ok=True)


def to_bytes(arrays: Arrays) -> bytes:
    return b"".join(_encoded(arrays))


def from_bytes(data: bytes) -> Iterator[tuple[str, np.ndarray]]:
    return _read(io.BytesIO(data))


def _encoded(arrays: Arrays) -> Iterator[memoryview]:
    for part in chain((own for name, array in arrays for own in (np.array(name), array)), [np.array("")]):
        np.save(stream := io.BytesIO(), part)
        yield stream.getbuffer()


def _read(stream: IO[bytes]) -> Iterator[tuple[str, np.ndarray]]:
    while name := str(np.load(stream, allow_pickle=False)):
        yield name, np.load(stream, allow_pickle=False)


SPLITS = ("calibration", "validation")
_ATTENTION = {"q", "k", "v", "qkv", "o", "q_a", "q_b", "kv_a", "kv_b"}


class GradientLostError(Exception):
    """Its file was damaged, and is now gone."""


def bulk_key(analysis: str, text: Mapping[str, Sequences]) -> str:
    """Names an analysis's large files. The model's own text may come out otherwise when it is written again."""
    return digest(analysis, [text[split].tokens.tolist() for split in (*SPLITS, SUPPLEMENT) if split in text])


def with_supplement(text: Mapping[str, Sequences]) -> Sequences:
    """Return the sequences that gptq's matrices are summed over."""
    return text["calibration"].joined(text[SUPPLEMENT]) if SUPPLEMENT in text else text["calibration"]


class BlockGradients:
    def __init__(self, cache: Cache, layout: Layout, analysis: str, text: Mapping[str, Sequences]) -> None:
        self._cache, self._layout, self.writer = cache, layout, BackgroundWriter()
        self.sites = _attention_outputs(layout)
        self._folder = cache.evictable_folder(bulk_key(analysis, text), "gradients")
        fitted = with_supplement(text)
        self.sequences, first = fitted.joined(text["validation"]), len(fitted)
        self.numbers = {"calibration": range(first), "validation": range(first, len(self.sequences))}
        self.supplement = range(len(text["calibration"]), first)
        share = gradient_share(layout, self.sequences.tokens.size)
        # The first ones, in which the domains take turns as in all.
        self.kept = {split: own[: max(1, int(share * len(own)))] for split, own in self.numbers.items()}

    def kept_tokens(self, split: str) -> int:
        return len(self.kept[split]) * self.sequences.tokens.shape[1]

    def make_room(self, splits: Sequence[str]) -> None:
        self._cache.make_room(gradient_bytes(self._layout, sum(map(self.kept_tokens, splits))))

    def complete(self, split: str, blocks: int) -> bool:
        present = set(self._folder.iterdir())
        return all(self._path(block, sequence) in present for block in range(blocks) for sequence in self.kept[split])

    def keeps(self, sequence: int) -> bool:
        return any(sequence in own for own in self.kept.values())

    def put(self, block: int, sequence: int, gradient: Tensor) -> None:
        self.writer.write(self._path(block, sequence), [save({"gradient": gradient.contiguous()})])

    def get(self, block: int, sequences: Sequence[int], like: Tensor) -> Tensor:
        files = [read_checksummed(self._path(block, sequence)) for sequence in sequences]
        if None in files:
            raise GradientLostError
        return torch.stack([load(data or b"")["gradient"] for data in files]).to(like.device).to(like.dtype)

    @property
    def validation_weights(self) -> dict[str, np.ndarray] | None:
        """The weights of its tokens, as `Statistics` has those of the calibration text."""
        data = read_checksummed(self._folder / "token-weights")
        return None if data is None else dict(from_bytes(data))

    def put_validation_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        write_checksummed(self._folder / "token-weights", _encoded(weights.items()))

    def _path(self, block: int, sequence: int) -> Path:
        return self._folder / f"{block}-{sequence}{'-attention' * (block in self.sites)}"


def _attention_outputs(layout: Layout) -> dict[int, str]:
    """Return the output projection of each block whose other Linears all come before it, and that has routed experts.

    No G is wanted of experts, so the gradient is kept there, and gptq never takes the experts backwards.
    """
    routed = {layer.block for layer in layout.layers if layer.kind == "expert"}
    dense = [layer for layer in layout.layers if layer.kind == "linear" and layer.block in routed]
    others = {layer.block for layer in dense if layer.role not in _ATTENTION}
    outputs = [layer for layer in dense if layer.role == "o" and layer.block not in others]
    counts = Counter(layer.block for layer in outputs)
    return {layer.block or 0: layer.name for layer in outputs if counts[layer.block] == 1}
