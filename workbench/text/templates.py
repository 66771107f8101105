"""Conversations through the model's chat template.

Templates differ in how they want content, arguments and reasoning, and drop what they do not expect without a word.
So each conversation is first rendered with a mark in each of its parts, to find the form that loses least.
"""

import itertools
import re
import uuid
from collections.abc import Iterator, Mapping
from datetime import date
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError, first_line
from workbench.text.turns import Chat, ChatImage, Turn, json_text, parts_of, text_of

REASONING, TOOLS = "reasoning", "tools"
_THINK, _THOUGHT = "<think>", "</think>"
_MARK = "m" + uuid.uuid4().hex[:8]
# Some templates write today's date, and the same rows must give the same sequences on any day.
_TODAY, _DATE = date(2025, 1, 1), re.compile(r"""strftime_now\((["'])([^"']*)\1\)""")
_PRINTED_PARTS = "[{'type': '"  # What a template that expects a string makes of a list.


class _Form(NamedTuple):
    reasoning: str = "field"  # Or "part" of the content, "inline" between tags, or "none".
    calls: str = "object"  # Or with the arguments as "text", or "none".
    in_parts: bool = False


class Rendering(NamedTuple):
    text: str
    tokens: list[int] | None  # From a tokenizer that does not read its own markers back from text.
    lost: list[tuple[str, int]]  # What the template left out, and of which turn.


class Template:
    def __init__(self, tokenizer: Any) -> None:
        """It may be a processor too."""
        self._tokenizer, self._source = tokenizer, getattr(tokenizer, "chat_template", None)
        self.exists = bool(self._source) or _renders_by_code(tokenizer)

    def render(self, chat: Chat, reply_next: bool = False, think: bool | None = None) -> Rendering:
        """`think` sets the template's switch for reasoning. By default it is on if the chat has any."""
        if not self.exists:
            return Rendering("\n\n".join(chat.texts()), None, [])
        think = (any(map(_has_reasoning, chat)) or None) if think is None else think
        form, lost = self._best_form(chat, reply_next, think)
        return Rendering(*self._apply(chat, form, reply_next, think), lost)

    def renderings(self, chat: Chat) -> Iterator[tuple[Chat, Rendering]]:
        """The whole chat, and then each exchange whose reasoning the template drops once the chat has gone on."""
        whole = self.render(chat)
        hidden = {index for kind, index in whole.lost if kind == REASONING}
        system = list(itertools.takewhile(lambda turn: turn["role"] == "system", chat))
        more = []
        for end in sorted(hidden, reverse=True):
            if end not in hidden:
                continue
            start = next((i for i in reversed(range(end)) if chat[i]["role"] == "user"), len(system))
            exchange, shift = chat.with_turns([*system, *chat[start : end + 1]]), len(system) - start
            found = self.render(exchange)
            if (REASONING, end + shift) not in found.lost or (found := self._as_written(exchange)).text:
                hidden -= {i for i in range(start, end + 1) if (REASONING, i + shift) not in found.lost}
                more.append((exchange, found._replace(lost=[])))
        yield chat, whole._replace(lost=[(kind, i) for kind, i in whole.lost if kind != REASONING or i in hidden])
        yield from reversed(more)

    def takes_tools(self) -> bool:
        tool = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
        try:
            chat = Chat([{"role": "user", "content": "q"}], [{"type": "function", "function": tool}])
            return self.exists and not self.render(chat, reply_next=True).lost
        except WorkbenchError:
            return False

    def reasons(self) -> bool:
        """Whether it has a switch for reasoning, opens a reply with it, or has a place for it."""
        if not self.exists:
            return False
        asked = Chat([{"role": "user", "content": "q"}])
        on, off = (self.render(asked, reply_next=True, think=think).text for think in (True, False))
        answered = Chat([*asked, {"role": "assistant", "content": "a", "reasoning_content": "r"}])
        return on != off or _THINK in on or not self.render(answered).lost

    def _best_form(self, chat: Chat, reply_next: bool, think: bool | None) -> tuple[_Form, list[tuple[str, int]]]:
        marked, marks = _marked(chat)
        reasoning = ["field"]
        if any("reasoning_content" in turn for turn in chat):
            reasoning += ["part", "inline", "none"] if _THOUGHT in str(self._source) else ["part", "none"]
        calls = ["object"]
        if chat.tools or any("tool_calls" in turn for turn in chat):
            calls += ["text", "none"]
        losses, reason = {}, "it drops the messages' text"
        for form in itertools.starmap(_Form, itertools.product(reasoning, calls, (False, True))):
            try:
                text, _ = self._apply(marked, form, reply_next, think)
            except Exception as error:  # A template can raise anything.
                reason = first_line(error) if form == _Form() else reason
                continue
            found = set(map(int, re.findall(f"{_MARK}(\\d+)x", text)))
            if (marks and not found) or text.count(_PRINTED_PARTS) > "".join(chat.texts()).count(_PRINTED_PARTS):
                continue
            losses[form] = [mark for number, mark in enumerate(marks) if number not in found]
            if not losses[form]:
                break
        if not losses:
            raise WorkbenchError(f"The model's chat template rejects {chat.place} ({reason}). Fix or remove that row.")
        return min(losses.items(), key=lambda entry: len(entry[1]))

    def _apply(self, chat: Chat, form: _Form, reply_next: bool, think: bool | None) -> tuple[str, list[int] | None]:
        options: dict[str, Any] = {"add_generation_prompt": reply_next}
        options |= {"tools": chat.tools} if chat.tools and form.calls != "none" else {}
        turns = [_in_form(turn, form) for turn in chat]
        if self._source:
            options |= {} if think is None else {"enable_thinking": think, "thinking": think}
            if isinstance(self._source, str) and _DATE.search(self._source):
                options["chat_template"] = _DATE.sub(lambda found: repr(_TODAY.strftime(found[2])), self._source)
            return self._tokenizer.apply_chat_template(turns, tokenize=False, **options), None
        tokens = self._by_code(turns, options)
        return self._tokenizer.decode(tokens), tokens

    def _by_code(self, turns: list[Turn], options: Mapping[str, Any]) -> list[int]:
        def apply(turns: list[Turn], **more: Any) -> list[int]:
            turns = _with_call_ids(turns)
            return list(self._tokenizer.apply_chat_template(turns, tokenize=True, return_dict=False, **options, **more))

        try:
            return apply(turns)
        except Exception:  # Mistral's check a chat as a request to a server, which never ends with a whole reply.
            if turns[-1]["role"] != "assistant":
                raise
        end = self._tokenizer.eos_token_id
        if "tool_calls" not in turns[-1]:
            return [*apply(turns, continue_final_message=True), end]
        tokens = apply([*turns, *({"role": "tool", "content": "0"} for _ in turns[-1]["tool_calls"])])
        return tokens[: len(tokens) - tokens[::-1].index(end)]

    def _as_written(self, chat: Chat) -> Rendering:
        """Render a chat for templates that strip reasoning even from the last turn: the prompt, and the reply that
        followed it.
        """
        *asked, reply = chat
        if not asked or _THOUGHT not in str(self._source):
            return Rendering("", None, [])
        prompt = self.render(chat.with_turns(asked), reply_next=True, think=True)
        said = _with_inline_reasoning(reply).lstrip().removeprefix(_THINK).lstrip()
        opening = "" if prompt.text.rstrip().endswith(_THINK) else f"{_THINK}\n"
        end = getattr(self._tokenizer, "tokenizer", self._tokenizer).eos_token or ""
        return prompt._replace(text=prompt.text + opening + said + end)


def _renders_by_code(tokenizer: Any) -> bool:
    """Whether it has an `apply_chat_template` that needs no template."""
    try:
        return bool(tokenizer.apply_chat_template([{"role": "user", "content": "q"}], tokenize=True))
    except Exception:  # Without a template or that method.
        return False


def _has_reasoning(turn: Turn) -> bool:
    return "reasoning_content" in turn or (turn["role"] == "assistant" and _THOUGHT in text_of(turn))


def _with_inline_reasoning(turn: Turn) -> str:
    thought = turn.get("reasoning_content")
    return (f"{_THINK}\n{thought.strip()}\n{_THOUGHT}\n\n" if thought else "") + text_of(turn)


def _in_form(turn: Turn, form: _Form) -> Turn:
    shaped = {key: value for key, value in turn.items() if key != "reasoning_content"}
    thought, first = turn.get("reasoning_content"), []
    if thought and form.reasoning == "field":
        shaped |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
    elif thought and form.reasoning == "inline":
        shaped["content"] = _with_inline_reasoning(turn)
    elif thought and form.reasoning == "part":
        first = [{"type": "thinking", "thinking": thought}]
    if first or form.in_parts or not isinstance(shaped["content"], str):
        parts = (
            {"type": "image"} if isinstance(x, ChatImage) else {"type": "text", "text": x} for x in parts_of(shaped)
        )
        shaped["content"] = [*first, *parts]
    if "tool_calls" in turn and form.calls == "none":
        del shaped["tool_calls"]
    elif "tool_calls" in turn and form.calls == "text":
        shaped["tool_calls"] = [_changed(call, "arguments", _arguments_text(call)) for call in turn["tool_calls"]]
    return shaped


def _arguments_text(call: Mapping[str, Any]) -> str:
    arguments = call["function"]["arguments"]
    return arguments if isinstance(arguments, str) else json_text(arguments)


def _changed(call: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    return {**call, "function": call["function"] | {key: value}}


def _with_call_ids(turns: list[Turn]) -> list[Turn]:
    """Mistral wants ids of nine letters and digits, and each result to name its call."""
    numbers, waiting, result = itertools.count(), dict[str, Any](), []
    for turn in turns:
        if "tool_calls" in turn:
            waiting = {f"call{next(numbers):05}": call for call in turn["tool_calls"]}
            turn = turn | {"tool_calls": [call | {"id": new} for new, call in waiting.items()]}
        elif turn["role"] == "tool" and waiting:
            new = min(waiting, key=lambda key: waiting[key].get("id") != turn.get("tool_call_id"))
            turn = {"name": waiting.pop(new)["function"]["name"]} | turn | {"tool_call_id": new}
        result.append(turn)
    return result


def _marked(chat: Chat) -> tuple[Chat, list[tuple[str, int]]]:
    """A copy with a numbered mark in each part, and the kind and turn of each mark."""
    marks: list[tuple[str, int]] = []

    def mark(text: str, kind: str, index: int) -> str:
        marks.append((kind, index))
        return f"{text}{_MARK}{len(marks) - 1}x"

    def mark_text(text: str, role: str, index: int) -> str:
        thought, tag, said = text.rpartition(_THOUGHT) if role == "assistant" else ("", "", text)
        thought = mark(thought, REASONING, index) if thought.strip().removeprefix(_THINK) else thought
        kind = "tool results" if role == "tool" else f"{role} turns"
        return thought + tag + (mark(said, kind, index) if said.strip() else said)

    turns = []
    for index, turn in enumerate(chat):
        parts = [mark_text(x, turn["role"], index) if isinstance(x, str) else x for x in parts_of(turn)]
        turns.append(copy := turn | {"content": parts[0] if isinstance(turn["content"], str) else parts})
        if "reasoning_content" in turn:
            copy["reasoning_content"] = mark(turn["reasoning_content"], REASONING, index)
        if calls := turn.get("tool_calls"):
            copy["tool_calls"] = [_changed(call, "name", mark("f", "tool calls", index)) for call in calls]
    return Chat(turns, [_changed(tool, "name", mark("f", TOOLS, -1)) for tool in chat.tools], chat.place), marks
