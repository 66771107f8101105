"""Hashes of the text that a checkpoint was fitted to. They tell which sequences are held out.

Runs of tokens are hashed at every few positions of the seen text and looked up at every position of a new sequence,
so a repeated passage is found whatever the sequences' length or offset. An image is hashed whole.
"""

import base64
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydantic

from workbench.errors import WorkbenchError
from workbench.text.sequences import Sequences
from workbench.util.files import read_json_object, require_format

FORMAT, FORMAT_VERSION = "workbench-seen-text", 1
SEEN_TEXT_FILE = "workbench_seen_text.json"  # In a checkpoint, unless the text was the user's.
MAX_HASHES = 2**20  # 4 million tokens, in a file of 5.6 MB.

_RUN = 12  # Tokens. Unrelated texts seldom share so many.
_STRIDES_A_RUN = 3
# An unseen run matches once in 2**12 look-ups. Longer hashes would make it easier to confirm guesses of the text.
_SPARE_BITS = 12
_COMMON_SEQUENCES = 3  # A run in this many sequences is taken for a chat template's or a system prompt's.
_MOST_SHARE, _MOST_SHARE_WITH_COMMON = 1 / 16, 1 / 2


class Overlap(NamedTuple):
    seen: bool
    share: float  # Of the sequence's tokens, those in a run that matches.


class _File(pydantic.BaseModel):
    complete: bool
    run: int = pydantic.Field(ge=_STRIDES_A_RUN, le=_RUN)
    bits: int = pydantic.Field(ge=_SPARE_BITS, le=32)
    hashes: str
    common: str


@dataclass(frozen=True, eq=False)
class SeenText:
    complete: bool  # False: some of the text was not at hand, or there was more than MAX_HASHES hold.
    run: int
    bits: int
    hashes: np.ndarray  # uint32, sorted
    common: np.ndarray  # Those of `hashes` that many sequences have.

    @classmethod
    def of(cls, parts: Sequence[Sequences], complete: bool = True) -> "SeenText":
        run = min([_RUN, *(max(_RUN // 2, part.tokens.shape[1] // 2) for part in parts)])
        kept, in_sequences = [np.zeros(0, np.uint64)], [np.zeros(0, np.uint64)]
        for part, index in [(own, number) for own in parts for number in range(len(own))]:
            found = _run_hashes(part.text_tokens(index), run)
            kept += [found[:: run // _STRIDES_A_RUN], found[-1:], _image_hashes(part, index)]
            in_sequences.append(np.unique(found))
        hashes = np.unique(np.concatenate(kept))
        complete, hashes = complete and len(hashes) <= MAX_HASHES, hashes[:MAX_HASHES]
        runs, counts = np.unique(np.concatenate(in_sequences), return_counts=True)
        common = np.intersect1d(hashes, runs[counts >= _COMMON_SEQUENCES])
        bits = min(32, len(hashes).bit_length() + _SPARE_BITS)
        return cls(complete, run, bits, np.unique(_shortened(hashes, bits)), np.unique(_shortened(common, bits)))

    @property
    def shortest_sequence(self) -> int:
        """The shortest sequence that can be checked.

        In a shorter one, with its start token, seen text can fall between the hashed runs.
        """
        return self.run + self.run // _STRIDES_A_RUN if len(self.hashes) else 0

    def overlaps(self, sequences: Sequences) -> list[Overlap]:
        return [self._overlap(sequences, index) for index in range(len(sequences))]

    def _overlap(self, sequences: Sequences, index: int) -> Overlap:
        length = len(tokens := sequences.text_tokens(index))
        found = _shortened(_run_hashes(tokens, self.run), self.bits)
        matches = _among(found, self.hashes)
        matched, rare = (self._covered(starts) for starts in (matches, matches & ~_among(found, self.common)))
        # One run alone can be a set phrase, or chance.
        seen = rare > max(self.run, _MOST_SHARE * length) or matched > _MOST_SHARE_WITH_COMMON * length
        if len(images := _image_hashes(sequences, index)):  # The same words about a new image are new.
            seen = bool(_among(_shortened(images, self.bits), self.hashes).any())
        return Overlap(seen, matched / max(length, 1))

    def _covered(self, starts: np.ndarray) -> int:
        return int(np.count_nonzero(np.convolve(starts, np.ones(self.run)))) if len(starts) else 0

    def to_bytes(self) -> bytes:
        arrays = {"hashes": self.hashes, "common": self.common}
        encoded = {name: base64.b64encode(array.astype("<u4").tobytes()).decode() for name, array in arrays.items()}
        file = _File(complete=self.complete, run=self.run, bits=self.bits, **encoded)
        return json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, **file.model_dump()}, indent=2).encode()

    @classmethod
    def load(cls, folder: Path) -> "SeenText | None":
        """Return a folder's hashes, or None for a checkpoint without hashes."""
        if not (path := folder / SEEN_TEXT_FILE).exists():
            return None
        data = read_json_object(path)
        require_format(data, FORMAT, FORMAT_VERSION, path)
        try:
            file = _File.model_validate(data)
            decoded = (base64.b64decode(text, validate=True) for text in (file.hashes, file.common))
            return cls(file.complete, file.run, file.bits, *(np.unique(np.frombuffer(x, "<u4")) for x in decoded))
        except ValueError:
            raise WorkbenchError(f"{path} is damaged. Download or write the checkpoint again.") from None


def _run_hashes(tokens: np.ndarray, run: int) -> np.ndarray:
    data = tokens.astype("<u4").tobytes()
    return _hashes(data[4 * start : 4 * (start + run)] for start in range(len(tokens) - run + 1))


def _image_hashes(sequences: Sequences, index: int) -> np.ndarray:
    return _hashes(sequences.images[index] if sequences.images else ())


def _hashes(contents: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.blake2b(content, digest_size=8).digest() for content in contents), "<u8")


def _shortened(hashes: np.ndarray, bits: int) -> np.ndarray:
    return (hashes & np.uint64(2**bits - 1)).astype(np.uint32)


def _among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """`np.isin` would sort a million hashes again for each sequence."""
    return ordered.searchsorted(values, "right") > ordered.searchsorted(values, "left")
