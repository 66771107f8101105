"""A model's files besides its weights and config.json: tokenizer, processor, licence, code."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from workbench.checkpoint.repository import CONFIG, Repository, matches
from workbench.runtime.cache import Cache
from workbench.util.files import list_folder

# The same weights in other formats: copying them would undo the saving.
_OTHER_WEIGHTS = (
    *("*.safetensors", "*.index.json", "pytorch_model*.bin", "consolidated*", "model*.pt", "*.ckpt"),
    *("*.h5", "*.msgpack", "*.ot", "*.tflite", "*.gguf", "*.onnx", "*.onnx_data"),
    *("onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*"),
)
TOKENIZER_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("chat_template.jinja", "additional_chat_templates/*", "*.model", "*.tiktoken"),
)
PROCESSOR_FILES = ("*processor_config.json", "chat_template.json")


@dataclass(frozen=True)
class SideFiles:
    places: Mapping[str, Repository | bytes] = field(default_factory=dict)  # By name: who has it, or its content.

    @classmethod
    def of(cls, repository: Repository) -> "SideFiles":
        files = (file for file in repository.files if file != CONFIG and not matches(file, _OTHER_WEIGHTS))
        return cls(dict.fromkeys(files, repository))

    @classmethod
    def read_from(cls, folder: Path) -> "SideFiles":
        """Held in memory, so that the folder can go."""
        return cls({file: (folder / file).read_bytes() for file in list_folder(folder)})

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    @property
    def has_tokenizer(self) -> bool:
        return any(matches(file, TOKENIZER_FILES) for file in self if "chat_template" not in file)

    def only(self, *patterns: str) -> "SideFiles":
        return SideFiles({file: place for file, place in self.places.items() if matches(file, patterns)})

    def without(self, *patterns: str) -> "SideFiles":
        return SideFiles({file: place for file, place in self.places.items() if not matches(file, patterns)})

    def updated(self, other: "SideFiles") -> "SideFiles":
        """A tokenizer among `other` replaces ours whole: a file left over from ours could override it."""
        kept = self.without(*TOKENIZER_FILES) if other.has_tokenizer else self
        return SideFiles(dict(sorted({**kept.places, **other.places}.items())))

    def copy_to(self, folder: Path) -> None:
        for file, place in self.places.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(place, bytes):
                (folder / file).write_bytes(place)
            else:
                shutil.copyfile(place.fetch(file), folder / file)

    def hashes(self, cache: Cache) -> list[str]:
        return [
            hashlib.sha256(place).hexdigest() if isinstance(place, bytes) else cache.file_hash(place.fetch(file))
            for file, place in self.places.items()
        ]
