"""A model's files besides its weights and config.json: tokenizer, processor, licence, code."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from workbench.checkpoint.repository import ADAPTER_CONFIG, CONFIG, Repository, matches
from workbench.errors import TransientError, warn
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
_VOCABULARIES = ("tokenizer.json", "tokenizer.model*", "vocab*", "tekken.json", "*.model", "*.tiktoken")

MAX_SIDE_FILE_BYTES = 10_000_000
_AT_ANY_SIZE = (
    *(*TOKENIZER_FILES, *PROCESSOR_FILES, "generation_config.json"),
    *("*.py", "README.md", "LICENSE*", ".gitattributes"),
)
_TRAINING_FOLDERS = (
    *("checkpoint-*/*", "checkpoints/*", "global_step*/*", "optimizer_*/*", "pytorch_model_fsdp*/*"),
    *("runs/*", "logs/*", "wandb/*", "mlruns/*"),
)
_TRAINING_STATE = (
    *("optimizer*.pt*", "optimizer*.bin", "scheduler*.pt", "scheduler*.bin", "scaler.pt", "rng_state*"),
    *("random_states*", "latest", "zero_to_fp32.py", "trainer_state.json", "trainer_log.jsonl", "training_args.*"),
    *("*.log", "*events.out.tfevents*", "all_results.json", "train_results.json", "eval_results.json"),
    *_TRAINING_FOLDERS,
)
_MOST_NAMED = 20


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

    def for_checkpoint(self) -> "SideFiles":
        """Without what a trainer left beside the model. A note names that."""
        reasons = {file: _why_left_out(file, place) for file, place in self.places.items()}
        for reason in sorted(set(filter(None, reasons.values()))):
            own = (file for file in reasons if reasons[file] == reason)
            names = sorted({f"{file.partition('/')[0]}/" if matches(file, _TRAINING_FOLDERS) else file for file in own})
            more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
            warn(f"Not copied into the checkpoint, as {reason}: {', '.join(names[:_MOST_NAMED])}{more}.")
        return SideFiles({file: place for file, place in self.places.items() if not reasons[file]})

    def require_tokenizer_if_offline(self, repository: Repository) -> None:
        """Without the Hub's list of files, one that is not in the cache looks like one that never was."""
        if not repository.offline:
            return
        if not any(matches(file, _VOCABULARIES) for file in self if "/" not in file):
            raise TransientError(
                f"The Hub cannot be reached, and the tokenizer of {repository.name} is not in its cache. "
                "Run the command again when online, or pass a folder with the tokenizer as tokenizer=."
            )
        warn(f"The Hub cannot be reached, so the checkpoint gets only the cached files of {repository.name}.")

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


def _why_left_out(file: str, place: Repository | bytes) -> str | None:
    if isinstance(place, bytes):
        return None
    if matches(file, _TRAINING_STATE):
        return "training state"
    if matches(file.rpartition("/")[2], (ADAPTER_CONFIG, "adapter_model.*")):
        return "an adapter's files make loaders look for its base model"
    if not matches(file, _AT_ANY_SIZE) and place.size(file) > MAX_SIDE_FILE_BYTES:
        return f"larger than {MAX_SIDE_FILE_BYTES // 10**6} MB"
    return None
