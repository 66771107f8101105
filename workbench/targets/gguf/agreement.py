"""Where llama.cpp would tokenize or stop otherwise than transformers. Each difference is a clause about the file."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from workbench.checkpoint.config import text_setting
from workbench.checkpoint.side_files import GENERATION_CONFIG
from workbench.checkpoint.tokenizer import load_tokenizer, tokenizer_folder
from workbench.errors import WorkbenchError
from workbench.targets.codec import Origin
from workbench.targets.gguf.metadata import generation_settings
from workbench.targets.gguf.pre_tokenizers import SPACE
from workbench.targets.gguf.tokenizing import NAMED_STOPS, Vocabulary
from workbench.util.files import read_json_object

# What pre-tokenizers disagree about: contractions, case, runs of digits, of marks and of white space, and scripts.
SAMPLE = (
    "It's the old mill, and WE'VE paid $1234567.89 for camelCaseWords (naïve)!\n\n1. def f(x):\n\t\treturn  22 // a/b"
    "\r\n/ Привет, 世界 カナ 안녕 🚀 done."
)
Stop = int | str  # A token, or a text of `stop_strings` that is not one token.
_SHOWN = 4  # Tokens, from the first that differs.


def rendered_chats(tokenizer: Any) -> list[str]:
    """Return a few prompts as the chat template writes them, or none without a template."""
    ask, reply = {"role": "user", "content": SAMPLE}, {"role": "assistant", "content": "The river turns."}
    system, again = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "and then?"}
    tool = {"name": "grind", "description": "Grind grain.", "parameters": {"type": "object", "properties": {}}}
    chats: list[tuple[list[dict[str, str]], Any]] = [([ask, reply, again], None), ([system, again], None)]
    chats += [([again], None), ([again], [{"type": "function", "function": tool}])]
    texts = []
    for (turns, tools), in_parts in itertools.product(chats, (False, True)) if tokenizer.chat_template else ():
        parted = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        with suppress(Exception):  # A template may reject any form of chat, with any error.
            text = tokenizer.apply_chat_template(
                parted if in_parts else turns, tools=tools, tokenize=False, add_generation_prompt=True
            )
            texts += [text] if again["content"] in text and "'type': 'text'" not in text else []
    return list(dict.fromkeys(texts))


def stop_tokens(folder: Path, tokenizer: Any) -> list[Stop]:
    """Return all at which `generate` stops."""
    stated = generation_settings(folder)
    config = read_json_object(folder / "config.json")
    found = (stated.get("eos_token_id"), config.get("eos_token_id"), text_setting(config, "eos_token_id"))
    stops = _listed(next((own for own in found if own is not None), None))
    if not all(type(number) is int for number in stops):
        raise WorkbenchError(f"The model's eos_token_id is {stops}. Give token numbers in its {GENERATION_CONFIG}.")
    texts, added = map(str, _listed(stated.get("stop_strings"))), tokenizer.get_added_vocab()
    return list(dict.fromkeys([*stops, *(added.get(text, text) for text in texts)]))


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]


def other_token(vocabulary: Vocabulary, tokenizer: Any) -> str | None:
    """Find an ordinary token with another number. The converter spells added tokens and spaces in its own way."""
    if vocabulary.model not in ("llama", "gpt2", "gemma4", "t5"):  # The other kinds escape their tokens.
        return None
    theirs, added = vocabulary.tokens, tokenizer.get_added_vocab()
    for token, number in sorted(tokenizer.get_vocab().items(), key=lambda pair: pair[1]):
        own = theirs[number] if number < len(theirs) else ""
        is_ordinary = isinstance(token, str) and token not in added and "\0" not in token
        if is_ordinary and own.replace(SPACE, " ") != token.replace(SPACE, " "):
            return f"its token {number} is {own!r}, not {token!r}"
    return None


def _lost_mark(vocabulary: Vocabulary, tokenizer: Any, chats: Sequence[str]) -> str | None:
    """Find an added token of the chats that llama.cpp would spell out in pieces."""
    added = {number: text for text, number in tokenizer.get_added_vocab().items() if text.strip(f"{SPACE} \t\n")}
    for chat in chats:
        ours, theirs = _both(vocabulary, tokenizer, chat)
        for number in (number for number in ours if number in added and number not in theirs):
            return f"llama.cpp does not read {added[number]!r} in a chat as the token {number}"
    return None


def _both(vocabulary: Vocabulary, tokenizer: Any, text: str) -> tuple[list[int], list[int]]:
    """Return the tokens of transformers, and those of llama.cpp."""
    encode = partial(tokenizer.encode, add_special_tokens=False)
    return list(encode(text)), vocabulary.encode(text, encode)


def other_encoding(vocabulary: Vocabulary, tokenizer: Any, texts: Sequence[str]) -> str | None:
    for text in texts:
        ours, theirs = _both(vocabulary, tokenizer, text)
        if theirs != ours:
            at = next(at for at, (x, y) in enumerate(itertools.zip_longest(theirs, ours)) if x != y)
            shown = slice(max(at - 1, 0), at + _SHOWN)
            return (
                f"llama.cpp makes {[vocabulary.tokens[number] for number in theirs[shown]]} of text that is "
                f"{tokenizer.convert_ids_to_tokens(ours[shown])} in transformers"
            )
    return None


def other_stop(vocabulary: Vocabulary, tokenizer: Any, stops: Sequence[Stop]) -> str | None:
    """llama.cpp may also stop at the tokenizer's EOS and at special tokens, but never within ordinary text."""
    tokens = vocabulary.tokens
    if texts := [stop for stop in stops if isinstance(stop, str)]:
        return f"no GGUF file can end a reply at the text {texts[0]!r}, which stop_strings in {GENERATION_CONFIG} has"
    if missed := [tokens[x] for x in range(len(tokens)) if x in stops and x not in vocabulary.stops]:
        return f"llama.cpp does not end a reply at {', '.join(map(repr, missed))}, as transformers does"
    harmless = {*stops, tokenizer.eos_token_id, *tokenizer.get_added_vocab().values()}
    if early := [tokens[x] for x in sorted(vocabulary.stops - harmless) if tokens[x] not in NAMED_STOPS]:
        return f"llama.cpp ends a reply at {early[0]!r}, which is no stop token of the model"
    return None


def compared(vocabulary: Vocabulary, origin: Origin) -> tuple[str | None, list[str]]:
    """Return the first token of the model that the file lacks, or else all its other differences."""
    if not vocabulary.tokens:
        return None, []
    tokenizer = load_tokenizer(origin.source, origin.side_files, origin.trust_remote_code, as_text=True)
    with tokenizer_folder(origin.source, origin.side_files) as folder:
        return differences(vocabulary, tokenizer, stop_tokens(folder, tokenizer))


def differences(vocabulary: Vocabulary, tokenizer: Any, stops: Sequence[Stop]) -> tuple[str | None, list[str]]:
    chats = rendered_chats(tokenizer)
    if lost := other_token(vocabulary, tokenizer) or _lost_mark(vocabulary, tokenizer, chats):
        return lost, []
    found = other_encoding(vocabulary, tokenizer, chats or [SAMPLE]), other_stop(vocabulary, tokenizer, stops)
    return None, [*filter(None, found), *_other_framing(vocabulary, tokenizer, chats)]


def _other_framing(vocabulary: Vocabulary, tokenizer: Any, chats: Sequence[str]) -> Iterator[str]:
    """llama.cpp does not add a second BOS where the chat template writes one."""
    first, whole = vocabulary.around([-1])[0], tokenizer.encode("a")
    ours = -1 if whole[0] == tokenizer.encode("a", add_special_tokens=False)[0] else whole[0]
    opened = [tokenizer.encode(chat, add_special_tokens=False)[0] for chat in chats]
    if first != ours and not (opened and set(opened) == {max(first, ours)} and min(first, ours) == -1):
        yield "llama.cpp begins a prompt with " + ("no BOS" if first == -1 else repr(vocabulary.tokens[first]))
    if chats and vocabulary.adds_eos:
        yield "llama.cpp puts EOS after the prompt of a chat"
    own = tokenizer.chat_template
    own = own.get("default") if isinstance(own, dict) else own
    if own and not vocabulary.chat_template.strip().endswith(own.strip()):
        yield "its chat template is not the model's"
