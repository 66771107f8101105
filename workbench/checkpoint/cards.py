"""The metadata of a source's model card, as far as a quantized model takes it over."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard

from workbench.util.privacy import is_local_path

CARD = "README.md"
# In a checkpoint, the cards of its source and of an adapter that was merged into it.
SOURCE_CARD, ADAPTER_CARD = "README.source.md", "README.adapter.md"
GATING = ("extra_gated_", "gated")

_WORDS = ("license", "license_name", "license_link", "language", "pipeline_tag", "datasets", "tags")
# These describe the source's files, not its content.
_OF_FILES = re.compile(
    r"safetensors|pytorch|tf|jax|flax|rust|tflite|coreml|onnx|openvino|transformers(\.js)?|peft|q?lora|gguf|mlx|vllm|"
    r"llama[.-]cpp|awq|gptq|bitsandbytes|compressed-tensors|auto-?round|modelopt|(mx|nv)?(fp|bf|int)\d+|\d+-?bit|"
    r"adapter|unsloth-dynamic|tensorboard|imatrix|base_model:.*",
    re.IGNORECASE,
)
_DATA_FILE = re.compile(r".*\.(jsonl?|txt|csv|tsv|parquet|arrow|md|gz|zip)", re.IGNORECASE)
# The marks of a card that a library wrote, and local paths.
_TRAINING_RECORD = re.compile(
    r"generated_from_trainer|More Information Needed|Framework versions|axolotl|llama-factory|wandb\.ai|hf_\w{30}|"
    r"(?:^|[\s\"'`=(\[,])(?:(?:file://|~)?/(?!path/to/|v1/)[^\s/]+/|~/|[A-Z]:[\\/])",
    re.IGNORECASE | re.MULTILINE,
)
_MOST_VALUES = 5000  # YAML's aliases can make a small file hold endlessly many.


def metadata_of(card: str) -> dict[str, Any] | None:
    """Return a card's front matter, or None if that is not valid YAML."""
    if not card.lstrip().startswith("---"):
        return {}
    try:
        return ModelCard(card, ignore_metadata_errors=True).data.to_dict()
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        return None


def inherited_from(card: str, notes: list[str], whose: str = "source") -> dict[str, Any]:
    """Return the licence, languages, data sets, content tags and gating fields."""
    if (metadata := metadata_of(card)) is None:
        notes.append(f"The metadata of the {whose}'s card is not valid YAML, so none of it was carried over.")
    kept = {}
    for key, value in (metadata or {}).items():
        if _is_words(value) if key in _WORDS else str(key).startswith(GATING) and _is_plain(value):
            kept[key] = value
        elif key in _WORDS or str(key).startswith(GATING):
            notes.append(f"The {key} of the {whose}'s card is not plain text, so it was not carried over.")
    tags = [tag for tag in listed(kept.pop("tags", None)) if not _OF_FILES.fullmatch(tag)]
    return kept | ({"tags": tags} if tags else {})


def shareable(card: str, folder: Path, notes: list[str], whose: str) -> str:
    """Return a card in a local folder whole if it was written for the public, and else only its inherited metadata.

    One for the public states a licence. Trainers write their whole configuration into theirs, with the data's paths.
    """
    kept = inherited_from(card, notes, whose)

    def is_file_name(name: str) -> bool:
        is_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not _DATA_FILE.fullmatch(name)
        return not is_id or any((place / name.partition("/")[0]).is_dir() for place in (folder, Path.cwd()))

    base = (metadata_of(card) or {}).get("base_model")
    named = [*listed(kept.get("datasets")), *(listed(base) if _is_words(base) else ())]
    if "license" in kept and not _TRAINING_RECORD.search(card) and not any(map(is_file_name, named)):
        return card
    kept["datasets"] = [name for name in listed(kept.get("datasets")) if not is_file_name(name)]
    kept["tags"] = [tag for tag in listed(kept.get("tags")) if not re.search(r"[/\\]", tag)]
    if any(map(is_local_path, listed(kept.get("license_link")))):
        del kept["license_link"]
    return front_matter({key: value for key, value in kept.items() if value})


def front_matter(metadata: dict[str, Any]) -> str:
    return f"---\n{yaml.safe_dump(metadata, allow_unicode=True, sort_keys=False)}---\n" if metadata else ""


def listed(words: str | list[str] | None) -> list[str]:
    return [words] if isinstance(words, str) else list(words or ())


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
