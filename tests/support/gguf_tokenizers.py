"""Tiny tokenizers, each built and stored like the real ones of its kind."""

import io
import json
from functools import cache

from tests.support import tiny
from tests.support.gguf_converter import PRE_FILE

TOKENS = 704  # No tokenizer here has more.
SAMPLES = (
    "Hello world, it's 2024 and WE'VE paid $1234567.89 for camelCaseWords!",
    "Ça coûte très cher à Zürich; señor Dvořák está aquí.",
    "Съешь же ещё этих мягких булок. Καλημέρα κόσμε.",
    "مرحبا بالعالم ١٢٣ नमस्ते दुनिया",
    "你好，世界。こんにちは、カタカナ。안녕하세요 สวัสดีชาวโลก",  # noqa: RUF001
    "🚀 ok 😶‍🌫️✅ 3 33 333 3333 33333 3.3 3...3",
    "def f(x):\n    if x >= 10:\n\t\treturn {'a': [1, 2]}  # a/b\r\n//\n/",
    "a  b   c    d \n \n\n\n\t e      12  ",
)
_CORPUS = [tiny.TEXT[:1500], *SAMPLES * 4]
_WORD, _REST = r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DEEPSEEK = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
_DEEPSEEK += r"| ?[\p{P}\p{S}]+[\r\n]*"


def _plain(digits):
    return rf"{_ENDINGS}|{_WORD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*{_REST}"


def _cased(ending, digits):
    words = f"{_WORD}{_UPPER}*{_LOWER}+{ending}|{_WORD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{_REST}"


_WITH_MARKS = _plain(r"\p{N}").replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
# By llama.cpp's name.
BYTE_LEVEL = {
    "gpt-2": {},
    "smollm": {"digits": True, "specials": ["<|im_start|>", "<|im_end|>"]},
    "refact": {"digits": True, "specials": ["<fim_prefix>", "<fim_middle>"]},
    "llama-bpe": {"patterns": [_plain(r"\p{N}{1,3}")], "ignore_merges": True, "first": True},
    "dbrx": {"patterns": [_plain(r"\p{N}{1,3}")], "inverted": True},
    "qwen2": {"patterns": [_plain(r"\p{N}")], "composed": True},
    "qwen35": {"patterns": [_WITH_MARKS], "composed": True},
    "tekken": {"patterns": [_cased("", r"\p{N}")], "ignore_merges": True, "first": True, "specials": ["[IMG_BREAK]"]},
    "gpt-4o": {"patterns": [_cased(f"{_ENDINGS}?", r"\p{N}{1,3}")], "inverted": True},
    "deepseek-r1-qwen": {"patterns": [_plain(r"\p{N}")], "first": True, "specials": ["<\uff5cUser\uff5c>"]},
    "seed-coder": {"patterns": [_plain(r"\p{N}{1}").replace(r"]+[\r\n]*", "\r\n]+")]},
    "deepseek-coder": {"patterns": ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+"], "digits": True},
    "deepseek-v3": {"patterns": [r"\p{N}{1,3}", "[一-龥\u3040-ゟ\u30a0-ヿ]+", _DEEPSEEK + _REST]},
}
# "pieces" is Llama 2's kind. With "-json", it has no tokenizer.model.
KINDS = [*BYTE_LEVEL, "pieces", "pieces-json", "gemma", "gemma-json", "gemma4"]


def with_tokenizer(folder, kind):
    """Put a tokenizer of one of KINDS into a folder, in place of any other."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.model", "chat_template.jinja", PRE_FILE):
        (folder / name).unlink(missing_ok=True)
    files = _byte_level(kind) if kind in BYTE_LEVEL else _pieces(kind.startswith("gemma"), kind == "gemma4")
    for name, content in files.items():
        if not (name == "tokenizer.model" and kind.endswith(("-json", "gemma4"))):
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@cache
def _byte_level(kind):
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

    traits = BYTE_LEVEL[kind]
    tokenizer = Tokenizer(models.BPE(ignore_merges=traits.get("ignore_merges", False)))
    how = ("removed", True) if traits.get("inverted") else ("isolated", False)
    steps = [pre_tokenizers.Split(Regex(pattern), *how) for pattern in traits.get("patterns", ())]
    steps += [pre_tokenizers.Digits(individual_digits=True)] if traits.get("digits") else []
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="patterns" not in traits)
    # Trained without splits, so that merges cross them and a wrong pre-tokenizer gives other tokens.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS - 16,
        special_tokens=["<unk>", "<s>", "</s>", *traits.get("specials", ())],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=6,
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, last]) if steps else last
    tokenizer.decoder = decoders.ByteLevel()
    if traits.get("composed"):
        tokenizer.normalizer = normalizers.NFC()
    return _files(tokenizer, "PreTrainedTokenizerFast", traits.get("first", False)) | {PRE_FILE: kind}


@cache
def _pieces(gemma, by_lines):
    import sentencepiece
    from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

    stored = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(_CORPUS).splitlines() if by_lines else _CORPUS),
        model_writer=stored,
        model_type="bpe",
        vocab_size=TOKENS - 16,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        add_dummy_prefix=not gemma,
        num_threads=1,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=stored.getvalue())
    ids = {pieces.id_to_piece(number): number for number in range(len(pieces))}
    merges = [(x[:cut], x[cut:]) for x in ids for cut in range(1, len(x)) if x[:cut] in ids and x[cut:] in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens([AddedToken(x, normalized=False) for x in ("<unk>", "<s>", "</s>")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if gemma:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps.append(decoders.Strip(" ", 1, 0))
    tokenizer.decoder = decoders.Sequence(steps)
    extra = {"pad_token": "<unk>", "mask_token": None} if gemma else {"legacy": True}
    files = _files(tokenizer, "GemmaTokenizer" if gemma else "LlamaTokenizer", True, **extra)
    return files | {"tokenizer.model": stored.getvalue()}


def _files(tokenizer, class_name, first, **extra):
    from tokenizers import AddedToken, processors

    # llama.cpp cannot load a model with "phi3" in its name unless it has <|endoftext|>.
    tokenizer.add_special_tokens([AddedToken(x, normalized=False) for x in ("<|end|>", "<|endoftext|>")])
    tokenizer.add_tokens([AddedToken(x, normalized=False) for x in ("<think>", "<|tool|>")])
    if first:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", 1)])
    added = {x.pop("id"): x for x in json.loads(tokenizer.to_str())["added_tokens"]}
    config = {"tokenizer_class": class_name, "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    config |= {"add_bos_token": first, "added_tokens_decoder": added, "chat_template": tiny.CHAT_TEMPLATE}
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(config | extra)}
