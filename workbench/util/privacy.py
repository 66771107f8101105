"""Taking the paths and credentials that libraries record out of the files that a checkpoint needs."""

import re
from collections.abc import Mapping
from typing import Any

# transformers writes these by itself, and reads none of them back.
BOOKKEEPING = ("_name_or_path", "name_or_path", "cache_dir", "special_tokens_map_file", "tokenizer_file")
_CREDENTIAL = re.compile(r"((use_)?auth_|hf_|hub_|access_|api_)?token|(\w+_)?(api_key|password|secret)", re.IGNORECASE)
_PLACE = re.compile(r"\w*(file|path|dir|folder)s?", re.IGNORECASE)
# What a model reads or writes can look like anything.
_MODEL_TEXT = re.compile(r"\w*_(tokens?|tokens_decoder|template|strings|prompts?)|id2label|label2id|prompts")
_OF_TRAINING = ("input", "model_prefix", "seed_sentencepieces_file", "normalization_rule_tsv", "self_test_data")
_ABSOLUTE = re.compile(r"(file://|~\w*|\.\.?|[A-Za-z]:|[/\\]+[^/\\\n]+)[/\\][^\n]*")


def is_local_path(value: str) -> bool:
    return bool(_ABSOLUTE.fullmatch(value))


def without_private(settings: Mapping[str, Any], dropped: list[str] | None = None) -> dict[str, Any]:
    """Return JSON settings without their paths and credentials. The keys of those are added to `dropped`."""
    kept = {}
    for key, value in settings.items():
        if _is_private(key, value):
            if dropped is not None:
                dropped.append(key)
        elif _MODEL_TEXT.fullmatch(key):
            kept[key] = value
        else:
            kept[key] = _within(value, dropped)
    return kept


def _within(value: Any, dropped: list[str] | None) -> Any:
    if isinstance(value, list):
        return [_within(item, dropped) for item in value]
    return without_private(value, dropped) if isinstance(value, Mapping) else value


def _is_private(key: str, value: object) -> bool:
    strings = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str) and item]
    if key in BOOKKEEPING or _CREDENTIAL.fullmatch(key):
        return bool(strings)
    if _MODEL_TEXT.fullmatch(key):
        return False
    # A relative path is known by its key, and told from a Hub id by an ending or a second slash.
    relative = r".*(\\|/.*/|/[^/]*\.[a-z]+$).*" if _PLACE.fullmatch(key) else "(?!)"
    return any(is_local_path(item) or ("://" not in item and re.fullmatch(relative, item)) for item in strings)


def without_training_record(model: bytes) -> bytes:
    """Return a SentencePiece model without the names of the files that it was trained on, and samples of them."""
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    try:
        parsed = sentencepiece_model_pb2.ModelProto.FromString(model)  # type: ignore[attr-defined]
    except DecodeError:  # tiktoken's vocabularies go by the same file name.
        return model
    trainer, before = parsed.trainer_spec, parsed.ByteSize()
    for owner in (parsed, trainer, parsed.normalizer_spec, parsed.denormalizer_spec):
        for field, value in owner.ListFields():
            if field.name in _OF_TRAINING and value:
                owner.ClearField(field.name)
    if trainer.self_test_sample_size:  # Newer releases of SentencePiece no longer know the samples' field.
        parsed.DiscardUnknownFields()
    return model if parsed.ByteSize() == before else parsed.SerializeToString()
