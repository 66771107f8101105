"""How llama.cpp turns text into tokens with a file's vocabulary, and at which tokens it ends a reply.

This lets us hold a file to transformers without llama.cpp at hand. The tests hold it to the real one.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Self

from gguf import Keys, TokenType

from workbench.targets.gguf.files import Field, items_in

# Which of llama.cpp's built-in ways of splitting text a tokenizer has, judged by its structure.
#
# A GGUF file holds only a name for this. llama.cpp's converter finds it by a hash of some token ids, which fails for
# any new vocabulary. Here `structure` is the tokenizer that transformers runs, as a tokenizer.json.

Structure = Mapping[str, Any]

SPACE = "▁"  # How SentencePiece writes a space.
_LLAMA_3 = ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2", "midm-2.0")
WITH_FIRST_TOKEN = (*_LLAMA_3, "tekken")  # llama.cpp starts these with BOS unless the file says otherwise.
WHOLE_WORDS = (*_LLAMA_3, "tekken")  # It looks their words up before it merges, as with `ignore_merges`.

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_MARKS}|\s+(?!\S)|\s+"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"

# Patterns that match every character, so that keeping the matches is the same as splitting at them.
_COMPLETE = {
    _GPT2: "gpt-2",
    rf"{_WORDS}|{_DIGITS}|{_MARKS}[\r\n]*|{_SPACES}": "dbrx",
    rf"{_WORDS}|{_DIGIT}|{_MARKS}[\r\n]*|{_SPACES}": "qwen2",
    rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}": "qwen35",
    rf"{_WORDS}|{_DIGIT}{{1}}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_SPACES}": "seed-coder",
    rf"{_CASED[0]}|{_CASED[1]}|{_DIGIT}|{_MARKS}[\r\n/]*|{_SPACES}": "tekken",
    rf"{_CASED[0]}{_ENDINGS}?|{_CASED[1]}{_ENDINGS}?|{_DIGITS}|{_MARKS}[\r\n/]*|{_SPACES}": "gpt-4o",
}
_NAMES: dict[tuple[str, ...], str] = {
    **{(pattern,): name for pattern, name in _COMPLETE.items()},
    (_DIGIT, _GPT2): "smollm",
    (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT): "deepseek-coder",
    (
        _DIGITS,
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
    ): "deepseek-v3",
}
# Names that split alike, told apart by a token as the converter tells them apart by their vocabularies.
_RELATIVES = {"smollm": ("<fim_prefix>", "refact"), "qwen2": ("<\uff5cUser\uff5c>", "deepseek-r1-qwen")}
# The other names under which llama.cpp splits in one of these ways.
_ALIKE = {
    "gpt-2": (
        "phi-2",
        "gigachat",
        "a.x-4.0",
        "mellum",
        "exaone4",
        "mpt",
        "olmo",
        "jais",
        "trillion",
        "granite-docling",
    ),
    "smollm": ("refact", "starcoder", "command-r", "codeshell", "exaone", "minerva-7b"),
    "dbrx": (*_LLAMA_3, "smaug-bpe", "chatglm-bpe", "glm4"),
    "qwen2": ("deepseek-r1-qwen", "kormo", "megrez", "stablelm2", "hunyuan", "solar-open"),
    "gpt-4o": ("llama4", "kanana2", "minimax-m2"),
    "deepseek-v3": ("hunyuan-dense", "joyai-llm"),
}


class Unsupported(Exception):
    """llama.cpp cannot run this tokenizer. Holds a clause about it, such as "it sets dropout"."""


class Unknown(Unsupported):
    """We cannot describe this tokenizer to llama.cpp, but its converter may."""


@cache
def splitter(name: str) -> Any:
    """Return a pre-tokenizer that splits as llama.cpp does under this name, or None if we do not know how."""
    from tokenizers import Regex, pre_tokenizers

    own = next((own for own, others in _ALIKE.items() if name in others), name)
    if (patterns := next((patterns for patterns, known in _NAMES.items() if known == own), None)) is None:
        return None
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def name_of(structure: Structure, tokens: Collection[str]) -> str:
    """The value of `tokenizer.ggml.pre`, which is "default" for SentencePiece's kind."""
    model = structure["model"]
    if model["type"] != "BPE":
        raise Unknown(f"it is of type {model['type']}, not BPE")
    if option := next((x for x in ("dropout", "continuing_subword_prefix", "end_of_word_suffix") if model[x]), None):
        raise Unsupported(f"it sets {option}, which llama.cpp lacks")
    normalizers = _steps(structure["normalizer"], "normalizers")
    steps = _steps(structure["pre_tokenizer"], "pretokenizers")
    if not any(step["type"] == "ByteLevel" for step in steps):
        _require_pieces(model, normalizers, steps)
        return "default"
    # llama.cpp normalizes nothing. NFC, which Qwen has, leaves nearly all text as it is.
    if other := next((step for step in normalizers if step["type"] != "NFC"), None):
        raise Unsupported(f"llama.cpp lacks its {other['type']} normalizer")
    if (name := _NAMES.get(_patterns(steps))) is None:
        raise Unknown("it splits text by a pattern that is not known here")
    if name == "dbrx" and model["ignore_merges"]:
        name = "llama-bpe"
    if model["ignore_merges"] != (name in WHOLE_WORDS) and not _merges_reach_all(model, structure["added_tokens"]):
        raise Unsupported(f"its ignore_merges differs from that of llama.cpp's {name} tokenizer")
    mark, relative = _RELATIVES.get(name, (None, name))
    return relative if mark in tokens else name


def _steps(step: Structure | None, members: str) -> list[Structure]:
    if step is None:
        return []
    return [x for member in step[members] for x in _steps(member, members)] if step["type"] == "Sequence" else [step]


def _patterns(steps: list[Structure]) -> tuple[str, ...]:
    """What the text is split at, in order, before it becomes bytes."""
    *splits, last = steps
    if any(step["type"] == "ByteLevel" and step["add_prefix_space"] for step in steps):
        raise Unsupported("it puts a space before the text, which llama.cpp does not do for byte-level tokenizers")
    if last["type"] != "ByteLevel":
        raise Unknown("it splits text after turning it into bytes")
    return (*map(_pattern, splits), *([_GPT2] if last["use_regex"] else []))


def _pattern(step: Structure) -> str:
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGIT
    if step["type"] == "Split":
        pattern = step["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n")
        if step["behavior"] == "Isolated" or (
            step["behavior"] == "Removed" and step["invert"] and pattern in _COMPLETE
        ):
            return pattern
    raise Unknown(f"its {step['type']} pre-tokenizer is not known here")


def _merges_reach_all(model: Structure, added: list[Structure]) -> bool:
    """Return whether the merges reach every token. If so, `ignore_merges` makes no difference."""
    from tokenizers.models import BPE

    merging = BPE(model["vocab"], [tuple(pair) for pair in model["merges"]])
    return all(len(merging.tokenize(token)) == 1 for token in model["vocab"].keys() - {x["content"] for x in added})


def whole_pieces(structure: Structure) -> set[str]:
    """Return the pieces that are split off before merging, as SentencePiece's user-defined symbols are."""
    steps = _steps(structure["pre_tokenizer"], "pretokenizers")
    return {piece for step in steps for piece in _isolated(step, structure["model"])}


def _isolated(step: Structure, model: Structure) -> list[str]:
    if step["type"] != "Split" or step["behavior"] != "Isolated" or step["invert"]:
        return []
    choices = re.findall(r"(?:\\.|[^\\|])+", step["pattern"].get("Regex", ""), re.DOTALL)
    pieces = [re.sub(r"\\(\W)", r"\1", choice) for choice in choices]
    return pieces if all(piece in model["vocab"] for piece in pieces) else []


def _require_pieces(model: Structure, normalizers: list[Structure], steps: list[Structure]) -> None:
    """llama.cpp marks the spaces, may add one in front, and merges over the whole text."""
    if not model["byte_fallback"] or any(f"<0x{byte:02X}>" not in model["vocab"] for byte in range(128, 256)):
        raise Unsupported("it has no tokens for bytes, which llama.cpp needs")
    marking = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    # transformers has the second beside a Metaspace, which puts no space before a text that begins with one.
    leading = (
        {"type": "Prepend", "prepend": SPACE},
        {**marking, "pattern": {"Regex": rf"\A{SPACE}"}, "content": SPACE * 2},
    )
    if other := next((x for x in normalizers if x not in (marking, *leading)), None):
        raise Unsupported(f"llama.cpp lacks its {other['type']} normalizer")
    marked = marking in normalizers
    for step in steps:
        if step["type"] == "Metaspace" and step["replacement"] == SPACE:
            if step["split"] and any(SPACE in token[1:] for token in model["vocab"]):
                raise Unsupported("it splits at spaces that llama.cpp would merge")
            marked = True
        elif _isolated(step, model):
            continue
        elif not (marked and step["type"] == "Split" and step["pattern"] == {"String": " "}):  # No space is left.
            raise Unsupported(f"its {step['type']} pre-tokenizer is not known here")
    if not marked:
        raise Unsupported("it is neither byte-level nor of SentencePiece's kind")


PHI_3 = re.compile("phi-?3", re.IGNORECASE)  # In such a model, special tokens take in the white space after them.
PHI_3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
# llama.cpp ends a reply at the token of each of these roles, and at each of these texts whatever the file says.
STOP_ROLES = ("eos", "eot", "eom", "fim_sep", "fim_rep", "fim_pad")
NAMED_STOPS = (
    *("</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "<|endoftext|>", "<|end_of_text|>", "<|end|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<\uff5cend▁of▁sentence\uff5c>"),
    *("[e~[", "<|ifm|im_end|>"),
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
