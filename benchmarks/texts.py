"""The benchmarks' texts, from a folder or from the Hub. docs/benchmarks.md credits them."""

import json
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from shared import kept

from workbench.text.sequences import Sequences

WIKI_TEST, WIKI_VALID = "wiki.test.raw", "wiki.valid.raw"
CHAT, MATHS, XQUAD = "chat-oasst.jsonl", "math-gsm8k.jsonl", "multilingual-xquad.jsonl"
_LANGUAGES = ("ar", "de", "el", "en", "es", "hi", "ro", "ru", "th", "tr", "vi", "zh")
_MODULES = ("argparse", "difflib", "fractions", "statistics")


class Texts:
    def __init__(self, data: Path | None, out: Path) -> None:
        self._data, self._out = data, out / "texts"

    def file(self, name: str) -> Path:
        if self._data is None:
            return kept(self._out / name, lambda path: path.write_text(_FROM_HUB[name](), encoding="utf-8"))
        if not (self._data / name).is_file():
            sys.exit(f"{self._data} has no {name}. Add it, or leave out --data to download the texts.")
        return self._data / name

    def domains(self, tokenizer: Any) -> dict[str, str]:
        """Evaluation text, which nothing is calibrated on. The code is from Python's standard library."""

        def chats(name: str) -> str:
            rows = [row["messages"] for row in self._rows(name)]
            if tokenizer.chat_template:
                return "".join(tokenizer.apply_chat_template(messages, tokenize=False) for messages in rows)
            return "".join(message["content"] + "\n\n" for messages in rows for message in messages)

        library = Path(sysconfig.get_path("stdlib"))
        return {
            "wiki": self.file(WIKI_TEST).read_text("utf-8"),
            "chat": chats(CHAT),
            "maths": chats(MATHS),
            "code": "".join((library / f"{name}.py").read_text("utf-8") for name in _MODULES),
        }

    def languages(self) -> tuple[dict[str, str], dict[str, str]]:
        """XQuAD by language: the first half of its articles, to fit on, and the other half, to judge on."""
        articles: dict[str, list[str]] = {}
        for row in self._rows(XQUAD):
            articles.setdefault(row["lang"], []).append(row["text"])
        first = {language: "\n\n".join(own[: len(own) // 2]) for language, own in articles.items()}
        return first, {language: "\n\n".join(own[len(own) // 2 :]) for language, own in articles.items()}

    def _rows(self, name: str) -> list[dict]:
        return [json.loads(row) for row in self.file(name).read_text("utf-8").split("\n") if row]


def spaced_sequences(texts: Mapping[str, str], tokenizer: Any, count: int = 8, length: int = 256) -> Sequences:
    """`count` of each text, evenly spaced, and so the same on every run."""
    pieces = (text[len(text) // count * i :][: 12 * length] for text in texts.values() for i in range(count))
    rows = [tokenizer(piece, verbose=False).input_ids[:length] for piece in pieces]
    if min(map(len, rows)) < length:
        sys.exit(f"A text is too short for {count} sequences of {length} tokens. Ask for fewer or shorter ones.")
    return Sequences(np.array(rows), tuple(name for name in texts for _ in range(count)))


def _dataset(name: str, config: str | None, split: str) -> Iterable[dict]:
    from datasets import load_dataset

    try:
        return load_dataset(name, config, split=split)
    except OSError as error:
        sys.exit(f"Could not download {name}: {error}\nGive the texts with --data; see docs/benchmarks.md.")


def _json_lines(rows: Iterable[dict]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _chat(question: str, answer: str) -> dict:
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def _wiki(split: str) -> str:
    return "".join(row["text"] or " \n" for row in _dataset("Salesforce/wikitext", "wikitext-2-raw-v1", split))


def _maths() -> str:
    rows = islice(_dataset("openai/gsm8k", "main", "train"), 300)
    return _json_lines(_chat(row["question"], re.sub(r"<<.*?>>", "", row["answer"])) for row in rows)


def _conversations() -> str:
    """English openings with their best-ranked answer."""
    rows = list(_dataset("OpenAssistant/oasst1", None, "validation"))
    openings = {row["message_id"]: row["text"] for row in rows if row["parent_id"] is None and row["lang"] == "en"}
    answers = (row for row in rows if row["parent_id"] in openings and row["rank"] == 0)
    return _json_lines(_chat(openings[row["parent_id"]], row["text"]) for row in islice(answers, 95))


def _xquad() -> str:
    """The first twenty paragraphs of each language, five to an article."""
    rows = []
    for language in _LANGUAGES:
        questions = _dataset("google/xquad", f"xquad.{language}", "validation")
        paragraphs = list(dict.fromkeys(row["context"] for row in questions))
        rows += [{"lang": language, "text": "\n\n".join(paragraphs[i : i + 5])} for i in range(0, 20, 5)]
    return _json_lines(rows)


_FROM_HUB: dict[str, Callable[[], str]] = {
    WIKI_TEST: partial(_wiki, "test"),
    WIKI_VALID: partial(_wiki, "validation"),
    CHAT: _conversations,
    MATHS: _maths,
    XQUAD: _xquad,
}
