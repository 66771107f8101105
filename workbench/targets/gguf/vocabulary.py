"""A model's tokenizer as GGUF keys."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import gguf
from gguf import TokenType

from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError, first_line
from workbench.targets.gguf.metadata import ARCHITECTURES, LLAMA_LIKE
from workbench.targets.gguf.pre_tokenizers import SPACE, WITH_FIRST_TOKEN, Structure, Unsupported, name_of
from workbench.util.files import read_json_object

# Some models do not mark these as special, yet they must not be read from a user's text or shown in a reply.
_CONTROL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL)
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_ADDED_SCORE, _PADDING_SCORE = -1000.0, -10000.0  # The converter's. Such tokens are not reached by merging.
_STARCODER_TOKENS = 49152


class _Token(NamedTuple):
    text: str
    kind: TokenType = TokenType.NORMAL
    score: float = 0.0


def add_vocabulary(writer: gguf.GGUFWriter, layout: Layout, folder: Path, tokenizer: Any) -> None:
    """One token for each row of the embedding, with padding where there is none."""
    try:
        with _quiet_gguf():
            _add(writer, layout, folder, tokenizer)
    except Exception as error:  # The tokenizers library raises plain Exceptions, and gguf checks nothing it reads.
        cause = str(error) if isinstance(error, Unsupported) else f"its files are damaged ({first_line(error)})"
        raise WorkbenchError(
            f"Cannot write the tokenizer of {layout.name} for llama.cpp: {cause}. "
            "Pass --gguf-base with a 16-bit GGUF file from llama.cpp's converter."
        ) from error


def _add(writer: gguf.GGUFWriter, layout: Layout, folder: Path, tokenizer: Any) -> None:
    architecture = ARCHITECTURES.get(layout.decoder_type)
    rows = next(layer.rows for layer in layout.layers if layer.is_input_embedding)
    structure = _structure(folder, tokenizer)
    pre = name_of(structure, tokenizer.get_vocab())
    pieces = pre == "default"
    known = {number: _Token(text) for text, number in structure["model"]["vocab"].items()}
    if pieces:
        known = _stored_pieces(folder, known, tokenizer) or _ranked_pieces(structure)
    added = _added_tokens(tokenizer, pieces, by_looks=not (pieces and architecture == "phi3"))
    # Added tokens may lack a row: Gemma 3's text models keep the token for images.
    if (last := max(known.keys() - added.keys())) >= rows:
        raise Unsupported(f"it has a token number {last}, but the embedding has only {rows} rows")
    known |= added
    tokens = [known.get(row) or _Token(f"[PAD{row}]", TokenType.UNUSED, _PADDING_SCORE) for row in range(rows)]
    [(text, count)] = Counter(token.text for token in tokens).most_common(1)
    if count > 1:
        raise Unsupported(f"it has the token {text!r} twice, which llama.cpp does not allow")

    writer.add_tokenizer_model("llama" if pieces else "gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([token.text for token in tokens])
    writer.add_token_types([int(token.kind) for token in tokens])
    if pieces:
        writer.add_token_scores([token.score for token in tokens])
    elif merges := structure["model"]["merges"]:
        writer.add_token_merges([" ".join(part.replace(" ", "Ġ") for part in pair) for pair in merges])
    else:
        raise Unsupported("it has no merges, which llama.cpp needs")
    config = folder / "tokenizer_config.json"
    stated = config.is_file() and read_json_object(config).get("add_prefix_space") is not None
    spaced = pieces and tokenizer.tokenize("a")[0].startswith(SPACE)
    if spaced != pieces or (stated and architecture in LLAMA_LIKE):
        writer.add_add_space_prefix(spaced)
    special = _special_tokens(folder, tokenizer, rows, first_by_default=pieces or pre in WITH_FIRST_TOKEN)
    if architecture in LLAMA_LIKE and rows == _STARCODER_TOKENS:  # The converter states this default for Granite.
        special.add_special_token.setdefault("bos", pieces or pre in WITH_FIRST_TOKEN)
    _add_chat_templates(writer, getattr(tokenizer, "chat_template", None) or special.chat_template)
    special.chat_template = None
    special.add_to_gguf(writer)


def _structure(folder: Path, tokenizer: Any) -> Structure:
    """tokenizer.json is what the model was trained with. transformers 5 replaces its steps by those of a class."""
    from tokenizers import Tokenizer

    if (path := folder / "tokenizer.json").is_file():
        return json.loads(Tokenizer.from_file(str(path)).to_str())
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise Unsupported(f"it is a {type(tokenizer).__name__} without a tokenizer.json")
    return json.loads(backend.to_str())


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


def _special_tokens(folder: Path, tokenizer: Any, rows: int, first_by_default: bool) -> gguf.SpecialVocab:
    """Whether BOS and EOS are added follows the loaded tokenizer, on whose tokens the model is measured."""
    special = _SpecialVocab(folder, n_vocab=rows)
    special._set_special_token("bos", tokenizer.bos_token_id)
    special._set_special_token("eos", tokenizer.eos_token_id)
    special._set_special_token("eot", tokenizer.get_added_vocab().get(f"{SPACE}<EOT>"))  # Code Llama's.
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    first, last = ([special.special_token_ids.get(role)] for role in ("bos", "eos"))
    forms = {(x, y): first * x + bare + last * y for x in (False, True) for y in (False, True)}
    if (form := next((form for form, ids in forms.items() if ids == whole), None)) is None:
        raise Unsupported("it puts tokens around the text that are not its BOS and EOS")
    for role, wanted, default in zip(("bos", "eos"), form, (first_by_default, False), strict=True):
        if wanted != default or role in special.add_special_token:
            special.add_special_token[role] = wanted
    return special


def _add_chat_templates(writer: gguf.GGUFWriter, templates: Any) -> None:
    """gguf's own method lists the names in an order that changes from run to run."""
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    if not isinstance(templates, dict):
        templates = {"default": templates}
    named = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in templates.items() if name and text}
    if not all(isinstance(text, str) for text in named.values()):
        raise Unsupported("its chat template is not text")
    keys = gguf.Keys.Tokenizer
    writer.add_string(keys.CHAT_TEMPLATE, named.pop("default", ""))
    for name in sorted(named):
        writer.add_string(keys.CHAT_TEMPLATE_N.format(name=name), named[name])
    writer.add_array(keys.CHAT_TEMPLATES, sorted(named))


@contextmanager
def _quiet_gguf() -> Iterator[None]:
    logger = logging.getLogger("gguf")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
