"""A model's tokenizer as GGUF keys, in the form under which llama.cpp gives a chat the tokens of transformers."""

import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
from gguf import TokenType

from workbench.checkpoint.config import text_setting
from workbench.checkpoint.layout import Layout
from workbench.checkpoint.opening import load_tokenizer, tokenizer_folder
from workbench.checkpoint.side_files import GENERATION_CONFIG
from workbench.errors import WorkbenchError, first_line, warn
from workbench.targets.codec import Origin
from workbench.targets.gguf.families import family_of
from workbench.targets.gguf.metadata import generation_settings
from workbench.targets.gguf.template import NeedsConverter
from workbench.targets.gguf.tokenizing import (
    NAMED_STOPS,
    PHI_3_UNSTRIPPED,
    SPACE,
    STOP_ROLES,
    Structure,
    Unknown,
    Unsupported,
    Vocabulary,
    adds_bos_by_default,
    name_of,
    splitter,
    whole_pieces,
)
from workbench.util.files import read_json_object

# Where llama.cpp would tokenize or stop otherwise than transformers. Each difference is a clause about the file.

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


# Some models do not mark these as special, yet they must not be read from a user's text or shown in a reply.
_CONTROL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL)
# llama.cpp finds Gemma 4's thoughts and tool calls in the text of a reply, from which it drops control tokens.
_SHOWN_MARKS = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'),
)
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_ADDED_SCORE, _PADDING_SCORE = -1000.0, -10000.0  # The converter's. Such tokens are not reached by merging.
_STARCODER_TOKENS = 49152


class _Token(NamedTuple):
    text: str
    kind: TokenType = TokenType.NORMAL
    score: float = 0.0


def add_vocabulary(
    writer: gguf.GGUFWriter,
    layout: Layout,
    folder: Path,
    tokenizer: Any,
    base: Vocabulary | None = None,
    rows: int | None = None,
) -> Vocabulary:
    """Write one token for each row of the embedding. A template has its own `rows`, and the vocabulary `base`."""
    stops = stop_tokens(folder, tokenizer)
    rows = rows or next(layer.rows for layer in layout.layers if layer.is_input_embedding)
    try:
        with _quiet_gguf():
            return _add(writer, layout, folder, tokenizer, stops, base, rows)
    except Exception as error:  # The tokenizers library raises plain Exceptions, and gguf checks nothing it reads.
        cause = str(error) if isinstance(error, Unsupported) else f"its files are damaged ({first_line(error)})"
        if isinstance(error, Unknown) and base is None:
            raise NeedsConverter(layout, f"of its tokenizer: {cause}") from error
        raise WorkbenchError(
            f"Cannot write the tokenizer of {layout.name} for llama.cpp: {cause}. "
            "Use the autoround target, whose checkpoints keep the tokenizer as it is."
        ) from error


def _add(
    writer: gguf.GGUFWriter,
    layout: Layout,
    folder: Path,
    tokenizer: Any,
    stops: list[Stop],
    base: Vocabulary | None,
    rows: int,
) -> Vocabulary:
    try:
        vocabulary = _own(layout, folder, tokenizer, rows, base)
    except Unknown as unknown:
        if base is None:
            raise
        vocabulary = _adopted(base, tokenizer, unknown)
    [(text, count)] = Counter(vocabulary.tokens).most_common(1)
    if count > 1:
        raise Unsupported(f"it has the token {text!r} twice, which llama.cpp does not allow")
    special, chats = _SpecialVocab(folder, n_vocab=rows), rendered_chats(tokenizer)
    vocabulary = _with_ends(vocabulary, special.special_token_ids, tokenizer, chats)
    numbers = [stop for stop in stops if isinstance(stop, int) and 0 <= stop < rows]  # No other is ever drawn.
    vocabulary = _with_stops(vocabulary, tokenizer, numbers)
    if cause := other_stop(vocabulary, tokenizer, stops):
        raise Unsupported(cause)
    vocabulary = _with_spacing(vocabulary, tokenizer, chats)

    writer.add_tokenizer_model(vocabulary.model)
    writer.add_tokenizer_pre(vocabulary.pre)
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(list(map(int, vocabulary.kinds)))
    writer.add_array(gguf.Keys.Tokenizer.SCORES, list(map(float, vocabulary.scores)))
    writer.add_array(gguf.Keys.Tokenizer.MERGES, vocabulary.merges)
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) and "NFC" in repr(backend.normalizer):
        writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
    # What llama.cpp assumes anyway is stated only where the converter states it.
    is_llama_like, config = (family := family_of(layout)) and family.interleaves, folder / "tokenizer_config.json"
    stated = is_llama_like and config.is_file() and read_json_object(config).get("add_prefix_space") is not None
    if vocabulary.model == "gemma4" or stated or (vocabulary.model == "llama" and not vocabulary.adds_space):
        writer.add_add_space_prefix(vocabulary.adds_space)
    usual = adds_bos_by_default(vocabulary.model, vocabulary.pre)
    stated = base is not None or (is_llama_like and rows == _STARCODER_TOKENS)
    if stated or vocabulary.adds_bos != usual or "bos" in special.add_special_token:
        writer.add_add_bos_token(vocabulary.adds_bos)
    if base or vocabulary.adds_eos or "eos" in special.add_special_token:
        writer.add_add_eos_token(vocabulary.adds_eos)
    if "sep" in special.add_special_token:
        writer.add_add_sep_token(special.add_special_token["sep"])
    for role in ("unk", "sep", "pad", "mask"):
        if role in special.special_token_ids:
            getattr(writer, f"add_{role}_token_id")(special.special_token_ids[role])
    for role, number in vocabulary.stated_ids.items():
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", number)
    if more := [number for number in numbers if number != vocabulary.ids.get("eos")]:
        writer.add_array("tokenizer.ggml.eos_token_ids", more)  # Ollama's own engine knows no other stops.
    return replace(vocabulary, chat_template=_add_chat_templates(writer, tokenizer, vocabulary))


def _own(layout: Layout, folder: Path, tokenizer: Any, rows: int, base: Vocabulary | None) -> Vocabulary:
    """Describe what transformers runs, which for some classes is not what tokenizer.json says."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise Unknown(f"it is a {type(tokenizer).__name__} without a tokenizer.json")
    structure = json.loads(backend.to_str())
    pre = name_of(structure, tokenizer.get_vocab())
    pieces = pre == "default"
    known = {number: _Token(text) for text, number in structure["model"]["vocab"].items()}
    if pieces:
        known = _stored_pieces(folder, known, tokenizer) or _ranked_pieces(structure)
        whole = {structure["model"]["vocab"][text]: text.replace(SPACE, " ") for text in whole_pieces(structure)}
        known |= {number: _Token(text, TokenType.USER_DEFINED) for number, text in whole.items()}
    added = _added_tokens(tokenizer, pieces, by_looks=not (pieces and layout.decoder_type == "phi3"))
    # Added tokens may lack a row: Gemma 3's text models keep the token for images.
    if (last := max(known.keys() - added.keys())) >= rows:
        raise Unsupported(f"it has a token number {last}, but the embedding has only {rows} rows")
    known |= added
    padded = (known.get(row) or _Token(f"[PAD{row}]", TokenType.UNUSED, _PADDING_SCORE) for row in range(rows))
    texts, kinds, scores = zip(*padded, strict=True)
    if not pieces:
        return Vocabulary("gpt2", pre, texts, kinds, merges=_merges(structure))
    # Gemma 4 has a kind of its own, which always begins with BOS and never joins a line break to other text.
    fits = tokenizer.encode("a")[0] == tokenizer.bos_token_id and not any("\n" in x and x.strip("\n") for x in texts)
    if fits and (base.model == "gemma4" if base else layout.decoder_type == "gemma4_text"):
        shown = dict.fromkeys(_SHOWN_MARKS, TokenType.USER_DEFINED)
        kinds = tuple(map(shown.get, texts, kinds))
        return Vocabulary("gemma4", pre, texts, kinds, scores, _merges(structure))
    return Vocabulary("llama", pre, texts, kinds, scores)


def _adopted(base: Vocabulary, tokenizer: Any, unknown: Unknown) -> Vocabulary:
    """Take the template's way of splitting text, if it is of this tokenizer. The added tokens are the model's."""
    if cause := other_token(base, tokenizer):
        raise Unknown(f"{unknown}, and the template is of another tokenizer: {cause}")
    backend, split = getattr(tokenizer, "backend_tokenizer", None), splitter(base.pre)
    if base.model == "gpt2" and base.pre == "default":
        raise Unknown(f"{unknown}, and the template names no pre-tokenizer")
    if base.model == "gpt2" and backend and (structure := json.loads(backend.to_str()))["model"]["type"] == "BPE":
        base = replace(base, merges=_merges(structure))
        words = ([word for word, _ in own.pre_tokenize_str(SAMPLE)] for own in (split, backend.pre_tokenizer))
        if split and next(words) != next(words):
            raise Unsupported(f"{unknown}, and the template's pre-tokenizer, {base.pre}, splits otherwise")
    tokens, kinds = list(base.tokens), list(base.kinds)
    for number, token in _added_tokens(tokenizer, base.model == "llama", by_looks=True).items():
        if number < len(tokens):
            tokens[number], kinds[number] = token.text, token.kind
    return Vocabulary(base.model, base.pre, tokens, kinds, base.scores, base.merges)


def _merges(structure: Structure) -> list[str]:
    if not (merges := structure["model"]["merges"]):
        raise Unsupported("it has no merges, which llama.cpp needs")
    return [" ".join(part.replace(" ", "Ġ") for part in pair) for pair in merges]


def _stored_pieces(folder: Path, known: dict[int, _Token], tokenizer: Any) -> dict[int, _Token] | None:
    """Those of tokenizer.model, unless it is absent or was left behind when the vocabulary changed."""
    from sentencepiece import SentencePieceProcessor

    if not (path := folder / "tokenizer.model").is_file():
        return None
    model = SentencePieceProcessor()
    try:
        model.load_from_serialized_proto(path.read_bytes())
    except RuntimeError as error:
        raise Unsupported("its tokenizer.model is damaged") from error
    tests = {TokenType.UNKNOWN: model.is_unknown, TokenType.CONTROL: model.is_control}
    tests |= {TokenType.UNUSED: model.is_unused, TokenType.BYTE: model.is_byte}
    pieces = {}
    for number in range(len(model)):
        kind = next((kind for kind, test in tests.items() if test(number)), TokenType.NORMAL)
        pieces[number] = _Token(model.id_to_piece(number), kind, model.get_score(number))
    ordinary = (known.keys() | pieces.keys()) - tokenizer.added_tokens_decoder.keys()
    return pieces if all(x in known and x in pieces and known[x].text == pieces[x].text for x in ordinary) else None


def _ranked_pieces(structure: Structure) -> dict[int, _Token]:
    """llama.cpp first joins the pair whose result has the highest score, so scores must fall as ranks rise."""
    model = structure["model"]
    ranks: dict[str, int] = {}
    for left, right in model["merges"]:
        ranks.setdefault(left + right, len(ranks))
    return {
        number: _Token(
            text, TokenType.BYTE if _BYTE.fullmatch(text) else TokenType.NORMAL, -float(ranks.get(text, len(ranks)))
        )
        for text, number in model["vocab"].items()
    }


def _added_tokens(tokenizer: Any, pieces: bool, by_looks: bool) -> dict[int, _Token]:
    tokens = {}
    for number, added in tokenizer.added_tokens_decoder.items():
        if added.special or (by_looks and _CONTROL.fullmatch(added.content)):
            tokens[number] = _Token(added.content, TokenType.CONTROL, _ADDED_SCORE)
        else:  # llama.cpp looks for these in the text before it marks the spaces.
            text = added.content.replace(SPACE, " ") if pieces else added.content
            tokens[number] = _Token(text, TokenType.USER_DEFINED, _ADDED_SCORE)
    return tokens


class _SpecialVocab(gguf.SpecialVocab):
    def _set_special_token(self, typ: str, tid: Any) -> None:
        if type(tid) is int and tid >= 0:  # Some configs write -1 for no token.
            super()._set_special_token(typ, tid)


def _with_ends(vocabulary: Vocabulary, stated: dict[str, int], tokenizer: Any, chats: Sequence[str]) -> Vocabulary:
    """Name BOS and EOS, and add them where the loaded tokenizer does. `stated` has what its files say."""
    ids = {role: getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos")}
    ids = {role: stated.get(role) if number is None else number for role, number in ids.items()}
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = next(at for at in range(len(whole)) if whole[at : at + len(bare)] == bare)
    before, after = whole[:start], whole[start + len(bare) :]
    if chats and after:
        warn(
            "The tokenizer ends a text with EOS, but not a chat. llama.cpp has one rule for both, so it will add none."
        )
        after = []
    opens_chats = chats and all(tokenizer.encode(x, add_special_tokens=False)[:start] == before for x in chats)
    if opens_chats and before not in ([], [ids["bos"]]):
        marks = "".join(tokenizer.convert_ids_to_tokens(before))
        warn(f"llama.cpp puts {marks} before a chat, by its template. Write that before a plain prompt yourself.")
        before = []
    if before not in ([], [ids["bos"]]) or after not in ([], [ids["eos"]]):
        raise Unsupported("it puts tokens around the text that are not its BOS and EOS")
    named = {role: number for role, number in ids.items() if number is not None and number < len(vocabulary.tokens)}
    return replace(vocabulary, stated_ids=named, adds_bos=bool(before), adds_eos=bool(after))


def _with_stops(vocabulary: Vocabulary, tokenizer: Any, stops: Sequence[int]) -> Vocabulary:
    """Give a role to each stop token that llama.cpp does not know by its text. GGUF has no list for them."""
    ids = dict(vocabulary.stated_ids)
    if tokenizer.eos_token_id is None and stops:
        ids["eos"] = stops[0]
    left = [number for number in stops if number not in replace(vocabulary, stated_ids={"eos": -1} | ids).stops]
    ids |= zip((role for role in STOP_ROLES if role not in ids), left, strict=False)
    if (end_of_infill := tokenizer.get_added_vocab().get(f"{SPACE}<EOT>")) is not None:  # Code Llama's.
        ids.setdefault("eot", end_of_infill)
    return replace(vocabulary, stated_ids=ids)


def _with_spacing(vocabulary: Vocabulary, tokenizer: Any, chats: Sequence[str]) -> Vocabulary:
    """Choose among llama.cpp's ways with white space at special tokens. A chat counts for more than plain text."""
    spaced = vocabulary.model == "llama" and tokenizer.tokenize("a")[0].startswith(SPACE)
    may_strip = {*PHI_3_UNSTRIPPED, "</s>"} <= vocabulary.numbers.keys()  # Else llama.cpp fails to load the file.
    strips = may_strip and any(token.rstrip for token in tokenizer.added_tokens_decoder.values())
    causes = []
    for adds_space, strip in itertools.product(dict.fromkeys((spaced, False)), dict.fromkeys((strips, False))):
        form = replace(vocabulary, adds_space=adds_space, strips=strip)
        causes.append(other_encoding(form, tokenizer, chats or [SAMPLE]))
        if causes[-1] is None:
            if adds_space != spaced:
                warn(
                    "The tokenizer puts a space before a text but none after a special token, and llama.cpp has one "
                    "rule for both. The file follows the chat template, so begin a plain prompt with a space."
                )
            return form
    if spaced and chats and not any(chats[0].startswith(text) for text in vocabulary.special):
        causes[0] = f"{causes[0]}. The two can agree if the chat template begins with {{{{ bos_token }}}}"
    raise Unsupported(causes[0])


def _add_chat_templates(writer: gguf.GGUFWriter, tokenizer: Any, vocabulary: Vocabulary) -> str:
    """Return the default one. gguf's own method lists the names in an order that changes from run to run."""
    templates = tokenizer.chat_template
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    if not isinstance(templates, dict):
        templates = {"default": templates}
    named = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in templates.items() if name and text}
    if not all(isinstance(text, str) for text in named.values()):
        raise Unsupported("its chat template is not text")
    named = {name: _self_contained(text, tokenizer, vocabulary) for name, text in named.items()}
    keys = gguf.Keys.Tokenizer
    writer.add_string(keys.CHAT_TEMPLATE, default := named.pop("default", ""))
    for name in sorted(named):
        writer.add_string(keys.CHAT_TEMPLATE_N.format(name=name), named[name])
    writer.add_array(keys.CHAT_TEMPLATES, sorted(named))
    return default


def _self_contained(template: str, tokenizer: Any, vocabulary: Vocabulary) -> str:
    """transformers gives a template every named token, and llama.cpp only the file's BOS and EOS."""
    theirs = {f"{role}_token": vocabulary.tokens[vocabulary.ids[role]] for role in {"bos", "eos"} & {*vocabulary.ids}}
    ours = {"bos_token": "", "eos_token": ""} | tokenizer.special_tokens_map
    lacking = (name for name, text in ours.items() if text != theirs.get(name, "") and isinstance(text, str))
    used = [name for name in lacking if re.search(rf"\b{re.escape(name)}\b", template)]
    settings = "".join(f"{{% set {name} = {json.dumps(ours[name], ensure_ascii=False)} %}}" for name in used)
    # Jinja would drop a line break that follows a statement.
    return f"{settings}{{{{ '' }}}}{template}" if used else template


@contextmanager
def _quiet_gguf() -> Iterator[None]:
    logger = logging.getLogger("gguf")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
