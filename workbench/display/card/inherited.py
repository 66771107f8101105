"""What a quantized model's card takes over from its source's metadata."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import yaml
from huggingface_hub import ModelCard

_WORDS = ("license", "license_name", "license_link", "language", "pipeline_tag", "datasets", "tags")
GATING = ("extra_gated_", "gated")
# These describe the source's files, not its content.
_OF_FILES = re.compile(
    r"safetensors|pytorch|tf|jax|flax|rust|tflite|coreml|onnx|openvino|transformers(\.js)?|peft|lora|gguf|mlx|vllm|"
    r"llama\.cpp|awq|gptq|bitsandbytes|compressed-tensors|auto-?round|modelopt|(mx|nv)?(fp|bf|int)\d+|\d+-?bit|"
    r"base_model:adapter:.*",
    re.IGNORECASE,
)
_MOST_VALUES = 5000  # YAML's aliases can make a small file hold endlessly many.


def metadata_of(card: str, notes: list[str]) -> dict[str, Any]:
    if not card.lstrip().startswith("---"):
        return {}
    try:
        return ModelCard(card, ignore_metadata_errors=True).data.to_dict()
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        notes.append("The metadata of the source's card is not valid YAML, so none of it was carried over.")
        return {}


def inherited_from(card: str, notes: list[str]) -> dict[str, Any]:
    """The licence, languages, content tags and gating fields."""
    kept = {}
    for key, value in metadata_of(card, notes).items():
        if _is_words(value) if key in _WORDS else str(key).startswith(GATING) and _is_plain(value):
            kept[key] = value
        elif key in _WORDS or str(key).startswith(GATING):
            notes.append(f"The {key} of the source's card is not plain text, so it was not carried over.")
    tags = kept.get("tags", [])
    return kept | {"tags": [tag for tag in ([tags] if isinstance(tags, str) else tags) if not _OF_FILES.fullmatch(tag)]}


def _is_words(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, str) for item in value))


def _is_plain(value: object) -> bool:
    values = list(itertools.islice(_within(value, 6), _MOST_VALUES))
    return len(values) < _MOST_VALUES and all(isinstance(x, str | int | float | list | dict | None) for x in values)


def _within(value: object, depth: int) -> Iterator[object]:
    yield value if depth else NotImplemented
    if depth and isinstance(value, list | dict):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _within(item, depth - 1)
