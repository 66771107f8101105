"""One row of a data set as a text or a conversation."""

import re
from collections.abc import Mapping
from typing import Any

from workbench.errors import WorkbenchError
from workbench.util.files import parse_json

Chat = list[dict[str, str]]
Document = str | Chat

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "question", "prompt", "problem", "input")
_ANSWERS = ("output", "response", "answer", "completion", "solution")
_TEXT_FIELDS = ("text", "content", "document", "body", "code")
FIELDS = (*_CHAT_FIELDS, *_TEXT_FIELDS, *_QUESTIONS, *_ANSWERS)
_SPEAKERS = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # What is left of an emoji cut in two. Tokenizers fail on it.


def field_name(key: object) -> str:
    return str(key).strip().lower()


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(t, Mapping) and {"role", "from"} & _fields(t).keys() for t in value
    )


def document_of(row: Any, place: str) -> Document | None:
    """None for a blank row."""
    if isinstance(row, Mapping):
        row = _content(_fields(row), place)
    if row is None or isinstance(row, str):
        return _words(row) if row and row.strip() else None
    if not is_chat(row):
        raise WorkbenchError(f"{place} is neither text nor a conversation. Give each row a string as its `text`.")
    chat = [_turn(_fields(turn)) for turn in row]
    return chat if any(turn["content"].strip() for turn in chat) else None


def _fields(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {field_name(key): value for key, value in row.items()}


def _content(fields: Mapping[str, Any], place: str) -> Any:
    filled = {key: value for key, value in fields.items() if not _is_blank(value)}

    def first(*names: str) -> Any:
        return next((filled[name] for name in names if name in filled), None)

    if (turns := first(*_CHAT_FIELDS)) is not None:
        return parse_json(turns, f"The conversation in {place}") if isinstance(turns, str) else turns
    asked, answer = [filled[name] for name in (*_QUESTIONS, "context") if name in filled], first(*_ANSWERS)
    if asked and answer is not None:
        system = [{"role": "system", "content": words}] if (words := first("system", "system_prompt")) else []
        question = asked[0] if is_chat(asked[0]) else [{"role": "user", "content": "\n\n".join(map(_words, asked))}]
        return [*system, *question, *(answer if is_chat(answer) else [{"role": "assistant", "content": answer}])]
    if filled and not fields.keys() & FIELDS:
        raise WorkbenchError(
            f"{place} has only the fields {', '.join(list(filled)[:10])}. "
            "Give each row `text`, `messages`, `conversations`, or `instruction` and `output`."
        )
    text = first(*FIELDS)
    return str(text) if isinstance(text, int | float) else text


def _is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return value != value  # pandas writes NaN for an empty cell.
    return value is None or (isinstance(value, str) and not value.strip()) or (isinstance(value, list) and not value)


def _turn(turn: Mapping[str, Any]) -> dict[str, str]:
    speaker = _words(turn.get("role") or turn.get("from")).strip().lower()
    content = next((turn[key] for key in ("content", "value", "text") if turn.get(key) is not None), None)
    return {"role": _SPEAKERS.get(speaker, speaker), "content": _words(content)}


def _words(content: Any) -> str:
    """A message can be a list of parts, of which only some are text."""
    if isinstance(content, list):
        return "".join(_words(part.get("text") if isinstance(part, Mapping) else part) for part in content)
    return "" if content is None else _HALF_CHARACTER.sub("\ufffd", str(content))
