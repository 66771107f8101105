"""How llama.cpp turns text into tokens with a file's vocabulary, and at which tokens it ends a reply.

This lets us hold a file to transformers without llama.cpp at hand. The tests hold it to the real one.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from gguf import Keys, TokenType

from workbench.targets.gguf.header import Field, items_in
from workbench.targets.gguf.pre_tokenizers import SPACE, WHOLE_WORDS, WITH_FIRST_TOKEN, splitter

PHI_3 = re.compile("phi-?3", re.IGNORECASE)  # In such a model, special tokens take in the white space after them.
PHI_3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
# llama.cpp ends a reply at the token of each of these roles, and at each of these texts whatever the file says.
STOP_ROLES = ("eos", "eot", "eom", "fim_sep", "fim_rep", "fim_pad")
NAMED_STOPS = (
    *("</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "<|endoftext|>", "<|end_of_text|>", "<|end|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<\uff5cend▁of▁sentence\uff5c>"),
)
# The first text is no stop in a vocabulary that has all the others, as those of gpt-oss and Gemma 4 do.
_NO_STOPS = (("<|end|>", "<|call|>", "<|return|>"), ("<|end|>", "<|calls|>", "<|flush|>"), ("</s>", "<|tool_response>"))
_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}
_MATCHED_WHOLE = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
_WHITE_SPACE = " \t\n\v\f\r"


@dataclass(frozen=True)
class Vocabulary:
    model: str  # "llama" merges by scores, as SentencePiece does. "gpt2" merges bytes by ranks, and "gemma4" letters.
    pre: str
    tokens: Sequence[str]
    kinds: Sequence[int]
    scores: Sequence[float] = ()
    merges: Sequence[str] = ()
    stated_ids: Mapping[str, int] = field(default_factory=dict)  # By role, such as "bos".
    adds_bos: bool = False
    adds_eos: bool = False
    adds_space: bool = False  # Before the text, and after each special token.
    strips: bool = False  # See PHI_3.
    chat_template: str = ""

    @classmethod
    def of(cls, fields: Mapping[str, Field]) -> Self:
        """Read a header. A value of the wrong type counts as absent."""

        def value(key: str, default: Any) -> Any:
            return fields[key].value if key in fields and type(fields[key].value) is type(default) else default

        def items(key: str, *kinds: type) -> list[Any]:
            return [item for item in items_in(fields[key]) if type(item) in kinds] if key in fields else []

        keys = Keys.Tokenizer
        model, pre, tokens = value(keys.MODEL, "none"), value(keys.PRE, "default"), items(keys.LIST, str)
        ids = {role: value(f"tokenizer.ggml.{role}_token_id", -1) for role in ("bos", *STOP_ROLES)}
        return cls(
            model,
            pre,
            tokens,
            (items(keys.TOKEN_TYPE, int) + [TokenType.NORMAL] * len(tokens))[: len(tokens)],
            (items(keys.SCORES, float, int) + [0.0] * len(tokens))[: len(tokens)] if keys.SCORES in fields else (),
            items(keys.MERGES, str),
            {role: number for role, number in ids.items() if 0 <= number < len(tokens)},
            model == "gemma4" or value(keys.ADD_BOS, adds_bos_by_default(model, pre)),
            value(keys.ADD_EOS, model == "t5"),
            model == "llama" and value(keys.ADD_PREFIX, True),
            bool(PHI_3.search(value("general.name", ""))),
            value(keys.CHAT_TEMPLATE, ""),
        )

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {text: number for number, text in enumerate(self.tokens)}

    @property
    def ids(self) -> dict[str, int]:
        defaults = _DEFAULT_IDS.get(self.model, {})
        return {role: number for role, number in defaults.items() if number < len(self.tokens)} | {**self.stated_ids}

    @property
    def stops(self) -> set[int]:
        named = {self.numbers[text] for text in NAMED_STOPS if text in self.numbers}
        exempt = {self.numbers[texts[0]] for texts in _NO_STOPS if all(text in self.numbers for text in texts)}
        return (named | {number for role, number in self.ids.items() if role in STOP_ROLES}) - exempt

    @cached_property
    def special(self) -> list[str]:
        """Return the tokens that llama.cpp looks for in a text before it splits the rest, in its order."""
        marked = (text for text, kind in zip(self.tokens, self.kinds, strict=True) if text and kind in _MATCHED_WHOLE)
        named = (self.tokens[number] for number in self.stops if self.tokens[number] in NAMED_STOPS)
        return sorted({*marked, *named}, key=lambda text: (-len(text.encode()), text))

    @property
    def is_known(self) -> bool:
        """Whether we know how llama.cpp splits the text between special tokens."""
        return self.model in ("llama", "gemma4") or (self.model == "gpt2" and splitter(self.pre) is not None)

    def around(self, tokens: list[int]) -> list[int]:
        """Add what llama.cpp puts around a prompt."""
        first, last = ([self.ids[role]] if role in self.ids else [] for role in ("bos", "eos"))
        return first * self.adds_bos + tokens + last * self.adds_eos

    def encode(self, text: str, plain: Callable[[str], list[int]] | None = None) -> list[int]:
        """Return the tokens of the text alone. Unless `is_known`, `plain` encodes what is between special tokens."""
        runs: list[str | int] = [text]
        for token in (token for token in self.special if token in text):
            runs = [x for run in runs for x in (self._cut(run, token) if isinstance(run, str) else [run])]
        encode = self._plain if plain is None or self.is_known else plain
        return [number for run in runs if run != "" for number in (encode(run) if isinstance(run, str) else [run])]

    def _cut(self, text: str, token: str) -> Iterator[str | int]:
        first, *rest = text.split(token)
        yield first
        for after in rest:
            yield self.numbers[token]
            yield after.lstrip(_WHITE_SPACE) if self.strips and token not in PHI_3_UNSTRIPPED else after

    def _plain(self, text: str) -> list[int]:
        if self.model == "gpt2":
            words, whole = [word for word, _ in splitter(self.pre).pre_tokenize_str(text)], self.pre in WHOLE_WORDS
            pieces = (x for word in words for x in ([word] if whole and word in self.numbers else self._merged(word)))
            return [self.numbers[piece] for piece in pieces if piece in self.numbers]
        text = (" " * self.adds_space + text).replace(" ", SPACE)
        words = re.findall("[^\n]+|\n+", text) if self.model == "gemma4" else [text]
        pieces = (x for word in words for x in ([word] if self._is_one_gap(word) else self._merged(word)))
        spelt = (
            x for own in pieces for x in ([own] if own in self.numbers else map("<0x{:02X}>".format, own.encode()))
        )
        return [self.numbers[piece] for piece in spelt if piece in self.numbers]

    def _is_one_gap(self, word: str) -> bool:
        return self.model == "gemma4" and not word.strip("\n") and word in self.numbers

    def _merged(self, word: str) -> list[str]:
        pieces = list(word)
        while True:
            ranks = ((self._rank(pieces[at], pieces[at + 1]), at) for at in range(len(pieces) - 1))
            if (best := min(((rank, at) for rank, at in ranks if rank is not None), default=None)) is None:
                return pieces
            pieces[best[1] : best[1] + 2] = ["".join(pieces[best[1] : best[1] + 2])]

    def _rank(self, left: str, right: str) -> float | None:
        if self.model != "llama":
            return self._ranks.get(f"{left} {right}")
        number = self.numbers.get(left + right)
        return None if number is None else -self.scores[number] if self.scores else 0.0

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {merge: rank for rank, merge in reversed(list(enumerate(self.merges)))}


def adds_bos_by_default(model: str, pre: str) -> bool:
    return model in ("llama", "gemma4") or (model == "gpt2" and pre in WITH_FIRST_TOKEN)
