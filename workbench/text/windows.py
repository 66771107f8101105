"""Equal windows of tokens, split into parts that never share any."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.text.documents import Domain
from workbench.text.rows import Chat, Document

# What each part is for: statistics, scoring trials, confirming the winner, and the final report.
SPLITS = ("calibration", "validation", "confirmation", "test")
_CHARACTERS_A_TOKEN = 6  # Generous, so that most pieces fill a window.


@dataclass(frozen=True, eq=False)
class Windows:
    tokens: np.ndarray  # int32 [windows, length]
    domains: tuple[str, ...]  # Of each window.
    pictures: tuple[tuple[bytes, ...], ...] = ()  # The image files in each window. Empty if none has any.

    def __len__(self) -> int:
        return len(self.domains)

    def take(self, indices: Sequence[int]) -> "Windows":
        pictures = tuple(self.pictures[i] for i in indices) if self.pictures else ()
        domains = tuple(self.domains[i] for i in indices)
        return Windows(self.tokens[list(indices)], domains, pictures if any(pictures) else ())


def split_sizes(samples: int) -> dict[str, int]:
    held = min(8, max(2, samples // 4))
    return dict(zip(SPLITS, (samples, held, held, 2 * held), strict=True))


def split_windows(windows: Windows, sizes: Mapping[str, int]) -> dict[str, Windows]:
    """Cut windows that take turns by domain into consecutive parts."""
    ends = itertools.accumulate(sizes.values())
    return {name: windows.take(range(end - size, end)) for (name, size), end in zip(sizes.items(), ends, strict=True)}


def cut_windows(
    domains: Sequence[Domain],
    tokenizer: Any,
    count: int,
    length: int,
    seed: int,
    avoid: Sequence[Windows] = (),
    unseen: Callable[[Windows], bool] | None = None,
) -> Windows:
    """Up to `count` windows, the domains taking turns.

    Those that mostly repeat `avoid` are passed over, and so are those that `unseen` finds false, given one at a time.
    """
    seen = {run for windows in avoid for row in windows.tokens.tolist() for run in _runs(row)}
    streams = {domain.name: _stream(domain.documents, tokenizer, length, seed) for domain in domains}
    rows: list[list[int]] = []
    names: list[str] = []
    while streams and len(rows) < count:
        for name, stream in list(streams.items()):
            fresh = (row for row in stream if not _mostly_in(row, seen))
            row = next(
                (row for row in fresh if not unseen or unseen(Windows(np.array([row], np.int32), (name,)))), None
            )
            if row is None:
                del streams[name]
            elif len(rows) < count:
                rows.append(row)
                names.append(name)
    return Windows(np.array(rows, dtype=np.int32).reshape(-1, length), tuple(names))


def split_text(domains: Sequence[Domain], tokenizer: Any, samples: int, length: int, seed: int) -> dict[str, Windows]:
    sizes = split_sizes(samples)
    needed = sum(sizes.values())
    windows = cut_windows(domains, tokenizer, needed, length, seed)
    if len(windows) < needed:
        raise WorkbenchError(
            f"The text fills {len(windows)} windows of {length} tokens, and {needed} are needed: {samples} to "
            f"calibrate and {needed - samples} held out. Add text, or lower --samples or --seq-len."
        )
    return split_windows(windows, sizes)


def chat_text(tokenizer: Any, chat: Chat, reply_next: bool = False) -> str:
    if not tokenizer.chat_template:
        return "\n\n".join(turn["content"] for turn in chat)
    # Templates of vision-language models take each message as a list of parts, and drop plain strings.
    in_parts = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in chat]
    reason = "it drops the messages' text"
    for form in (chat, in_parts):
        try:
            text = tokenizer.apply_chat_template(form, tokenize=False, add_generation_prompt=reply_next)
        except Exception as error:  # A template can raise anything.
            reason = str(error)
        else:
            if any(turn["content"].strip()[-20:] in text for turn in chat):
                return text
    raise WorkbenchError(f"The model's chat template rejects a conversation ({reason}). Fix or remove that row.")


def opening_tokens(tokenizer: Any) -> list[int]:
    """The start token, if the tokenizer puts one before every text."""
    return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]


def _runs(row: list[int]) -> list[tuple[int, ...]]:
    size = min(16, len(row))
    return [tuple(row[i : i + size]) for i in range(len(row) - size + 1)]


def _mostly_in(row: list[int], seen: set[tuple[int, ...]]) -> bool:
    """Not "any", since every chat shares its template's words."""
    return bool(seen) and 4 * sum(run in seen for run in _runs(row)) > len(row)


def _stream(documents: Sequence[Document], tokenizer: Any, length: int, seed: int) -> Iterator[list[int]]:
    """Windows from random places. Only the pieces that are used get tokenized, however long a document is."""
    size = _CHARACTERS_A_TOKEN * length
    places = [
        (index, start)
        for index, document in enumerate(documents)
        for start in (range(0, len(document), size) if isinstance(document, str) else [0])
    ]
    random.Random(seed).shuffle(places)
    opening = opening_tokens(tokenizer)
    row: list[int] = []
    spare: list[int] = []
    for index, start in places:
        document = documents[index]
        if isinstance(document, str):
            text = document[_word_start(document, start) : _word_start(document, start + size)]
            text += "\n\n" if start + size >= len(document) else ""
        else:
            text = chat_text(tokenizer, document)[: 64 * size]
        tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        row += tokens if row or tokens[:1] == opening else opening + tokens
        if len(row) >= length:
            yield row[:length]
            spare += row[length:]
            row = []
    spare += row
    body = length - len(opening)
    for start in range(0, len(spare) - body + 1, body):
        yield opening + spare[start : start + body]


def _word_start(text: str, position: int) -> int:
    space = text.find(" ", position, position + 20)
    return space if position and space >= 0 else position
