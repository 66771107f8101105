"""Pieces from random places in a domain's documents, packed into rows of one length."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from workbench.errors import WorkbenchError
from workbench.text.rows import Document
from workbench.text.templates import Template
from workbench.text.turns import Chat, text_of

RUN = 16  # Tokens in a row that are taken to be the same text if they occur twice.
PATIENCE = 1000  # After so many repeats in a row, a text is taken to have nothing new.
_CHARACTERS_A_TOKEN = 6  # Generous, so that most pieces fill a sequence.
_LONGEST_REPEAT = 2 * RUN  # A template's own words fit in this, and a shared system prompt does not.
_BEFORE_IMAGE, _AFTER_IMAGE = 8, 32  # Tokens of text that stay with an image, where there is room.


class ImageTokens(NamedTuple):
    """The tokens that stand for one image. No sequence ends among them."""

    tokens: tuple[int, ...]
    file: bytes


Piece = list[int | ImageTokens]


class ImageProcessor(Protocol):
    @property
    def template(self) -> Template: ...

    def encode(self, text: str, files: Sequence[bytes], place: str) -> Piece: ...


def opening_tokens(tokenizer: Any) -> list[int]:
    """The start token, if the tokenizer puts one before every text."""
    return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]


def runs(row: Sequence[Any]) -> list[tuple[Any, ...]]:
    size = min(RUN, len(row))
    return [tuple(row[i : i + size]) for i in range(len(row) - size + 1)]


def images_in(piece: Piece) -> list[ImageTokens]:
    return [item for item in piece if isinstance(item, ImageTokens)]


def _size(piece: Piece) -> int:
    return len(piece) + sum(len(image.tokens) - 1 for image in images_in(piece))


class Packer:
    """This packs a domain into rows. Only the pieces that are used get tokenized, however large a domain is."""

    def __init__(
        self, tokenizer: Any, processor: ImageProcessor | None, length: int, seed: int, trims_repeats: bool
    ) -> None:
        self._tokenizer, self._processor, self._template = tokenizer, processor, Template(tokenizer)
        self._length, self._seed, self._trims_repeats = length, seed, trims_repeats
        self._opening: Piece = list(opening_tokens(tokenizer))
        self._body = length - len(self._opening)
        self._used: set[Any] = set()  # Runs and images, of all domains.
        self.lost: dict[str, str] = {}  # What the template left out, and the first row that had it.

    def rows(self, documents: Sequence[Document]) -> Iterator[Piece]:
        """Rows with images hold whole pieces, and so fall short of the length. All others have it."""
        if not self._processor:
            documents = [text_of(x[-1]) if isinstance(x, Chat) and x.is_caption else x for x in documents]
        has_chats = any(isinstance(document, Chat) for document in documents)
        row: Piece = []
        with_images: Piece = []
        spare: Piece = []

        def leftovers() -> Iterator[Piece]:
            spare.extend(row)
            row.clear()
            whole = [spare[start : start + self._body] for start in range(0, len(spare), self._body)]
            yield from (self._opening + piece for piece in (map(self._trimmed, whole) if has_chats else whole) if piece)

        for piece in itertools.chain(self._pieces(documents), leftovers()):
            if images := images_in(piece):
                if not any(isinstance(a, int) and isinstance(b, int) for a, b in itertools.pairwise(piece)):
                    # Images alone give nothing to predict.
                    continue
                if _size(with_images) + _size(piece) > self._length:
                    yield with_images
                    with_images = []
                with_images = self._joined(with_images, piece)
                self._used.update(runs(piece), images)
                continue
            row[:] = self._joined(row, piece)
            if has_chats:
                self._used.update(runs(row[: self._length]))
            if len(row) >= self._length:
                yield row[: self._length]
                spare += row[self._length :]
                row.clear()
        if with_images:
            yield with_images

    def _joined(self, row: Piece, piece: Piece) -> Piece:
        return row + piece if row or piece[:1] == self._opening else self._opening + piece

    def _pieces(self, documents: Sequence[Document]) -> Iterator[Piece]:
        size = _CHARACTERS_A_TOKEN * self._length
        places = [
            (index, number * size)
            for index, document in enumerate(documents)
            for number in range(math.ceil(_characters(document) / size))
        ]
        random.Random(self._seed).shuffle(places)
        unused: dict[int, Iterator[Piece]] = {}
        repeats = 0
        for index, start in places:
            document = documents[index]
            if isinstance(document, str):
                text = document[_word_start(document, start) : _word_start(document, start + size)]
                yield self._encode(text + ("\n\n" if start + size >= len(document) else ""))
                continue
            if index not in unused:
                pieces = [piece for whole in self._encode_chat(document) for piece in self._cut(whole, document.place)]
                chance = random.Random(f"{self._seed} {index}")
                # In a random order in which each token is as likely to come first, so that short ends seldom do.
                pieces.sort(key=lambda piece: chance.expovariate(max(1, _size(piece))))
                unused[index] = filter(None, map(self._trimmed, pieces))
                repeats += 1
            if piece := next(unused[index], None):
                repeats = 0
                yield piece
            elif repeats > PATIENCE:
                break
        while unused:
            for index, rest in list(unused.items()):
                if piece := next(rest, None):
                    yield piece
                else:
                    del unused[index]

    def _encode(self, text: str) -> Piece:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def _encode_chat(self, chat: Chat) -> Iterator[Piece]:
        processor = self._processor if chat.images else None
        template = processor.template if processor else self._template
        for part, rendering in template.renderings(chat if processor else chat.without_images()):
            for kind, _ in rendering.lost:
                self.lost.setdefault(kind, chat.place)
            if processor and part.images:
                files = [image.read(chat.place) for image in part.images]
                yield processor.encode(rendering.text, files, chat.place)
            else:
                yield list(rendering.tokens or self._encode(rendering.text))

    def _cut(self, whole: Piece, place: str) -> Iterator[Piece]:
        """Cut a text into pieces that each fit a sequence."""
        piece: Piece = []
        room = self._length if whole[:1] == self._opening else self._body
        for item in whole:
            size = len(item.tokens) if isinstance(item, ImageTokens) else 1
            if isinstance(item, ImageTokens) and size + _BEFORE_IMAGE > self._body:
                raise WorkbenchError(
                    f"{place} has an image of {size} tokens, and a sequence of {self._length} must hold it with some "
                    f"text. Raise --seq-len to {64 * math.ceil(size / 64) + 128}, or give the model a processor that "
                    "makes fewer tokens of an image."
                )
            crowded = isinstance(item, ImageTokens) and size + _AFTER_IMAGE > room
            if crowded and len(piece) > _BEFORE_IMAGE and not images_in(piece[-_BEFORE_IMAGE:]):
                yield piece[:-_BEFORE_IMAGE]
                piece, room = piece[-_BEFORE_IMAGE:], self._body - _BEFORE_IMAGE
            elif size > room:
                yield piece
                piece, room = [], self._body
            piece.append(item)
            room -= size
        yield piece

    def _trimmed(self, piece: Piece) -> Piece:
        """Return the piece with each long passage that earlier rows have cut down to its end.

        Empty if nothing else is left.
        """
        if not self._trims_repeats:
            return piece
        if not self._used.isdisjoint(images_in(piece)):
            return []
        repeated = [False] * len(piece)
        for start, run in enumerate(runs(piece)):
            if run in self._used:
                repeated[start : start + len(run)] = [True] * len(run)
        return [] if all(repeated) else list(_without_long_repeats(piece, repeated))


def _without_long_repeats(piece: Piece, repeated: Sequence[bool]) -> Iterable[int | ImageTokens]:
    for is_repeat, group in itertools.groupby(zip(piece, repeated, strict=True), key=lambda pair: pair[1]):
        passage = [item for item, _ in group]
        yield from passage[1 - RUN :] if is_repeat and len(passage) > _LONGEST_REPEAT else passage


def _characters(document: Document) -> int:
    return len(document) if isinstance(document, str) else max(1, sum(map(len, document.texts())))


def _word_start(text: str, position: int) -> int:
    space = text.find(" ", position, position + 20)
    return space if position and space >= 0 else position
