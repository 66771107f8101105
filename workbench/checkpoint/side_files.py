"""A model's files besides its weights and config.json, and the one rule for which of them a checkpoint gets.

People upload checkpoints, and a trainer's folder may hold anything. So a file is copied only if a loader, the model's
own declared code or a licence needs it.
"""

import ast
import hashlib
import itertools
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml
from huggingface_hub import ModelCard

from workbench.checkpoint.repository import CONFIG, Repository, matches
from workbench.errors import TransientError, WorkbenchError, warn
from workbench.runtime.cache import Cache
from workbench.util.files import decode_text, list_folder, strict_json
from workbench.util.names import brief
from workbench.util.privacy import BOOKKEEPING, is_local_path, without_private, without_training_record

# The metadata of a source's model card, as far as a quantized model takes it over.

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


# The same weights in other formats: copying them would undo the saving.
_OTHER_WEIGHTS = (
    *("*.safetensors", "*.index.json", "pytorch_model*.bin", "consolidated*", "model*.pt", "*.ckpt"),
    *("*.h5", "*.msgpack", "*.ot", "*.tflite", "*.gguf", "*.onnx", "*.onnx_data"),
    *("onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*"),
)
_PIECES = (
    *("tokenizer.model", "tokenizer.model.v[0-9]", "tokenizer.model.v[0-9]m[0-9]", "tokenizer.model.v[0-9][0-9]"),
    *("spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "spm.model"),
)
_VOCABULARIES = (*_PIECES, "tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "tiktoken.model", "*.tiktoken")
TOKENIZER_FILES = (
    *(*_VOCABULARIES, "tokenizer_config.json", "tokenizer.[0-9]*.json", "merges.txt", "bpe.codes", "emoji.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_PROCESSORS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
PROCESSOR_FILES = (*_PROCESSORS, "chat_template.json")
GENERATION_CONFIG = "generation_config.json"
_SETTINGS = ("tokenizer_config.json", *_PROCESSORS, "audio_tokenizer_config.json", GENERATION_CONFIG)
_FOR_LOADERS = (
    *(*TOKENIZER_FILES, *PROCESSOR_FILES, *_SETTINGS, "spk_dict.pt"),
    # sentence-transformers and vLLM pool an embedding model as these say.
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "[0-9]_Pooling/config.json"),
)
# Code may name these in an example or a default, but no model needs them to load.
_NEVER_FOR_CODE = (
    *(".*", "*/.*", "*.jsonl", "*.csv", "*.tsv", "*.parquet", "*.arrow", "*.db", "*.log", "*.md"),
    *("train*", "*/train*", "data/*", "sensitivity.npz", "adapter_config.json"),
)

ADAPTER_PREFIX = "ADAPTER-"  # Of an adapter's licence files, whose names are usually those of its base's too.
_LEGAL = re.compile(
    r"licen[sc]es?|notices?|copying|copyright|patents|eula|use.policy|terms.of.(use|service)|许可协议", re.IGNORECASE
)
_LEGAL_WORDS = re.compile(
    r"model|code|weights?|data|adapter|third|3rd|party|thirdparty|community|agreement|acceptable|prohibited|research|"
    r"commercial|non|apache|mit|bsd|l?gpl|lesser|cc|by|nc|sa|openrail|llama|gemma|qwen|en|zh|v|"
)
_DOCUMENTS = ("", ".txt", ".md", ".rst", ".pdf", ".html", ".docx")
_MOST_NAMED = 50


class _File(NamedTuple):
    repository: Repository
    name: str

    @property
    def path(self) -> Path:
        return self.repository.fetch(self.name)


@dataclass(frozen=True)
class SideFiles:
    places: Mapping[str, _File | bytes] = field(default_factory=dict)  # By name: where it lies, or its content.

    @classmethod
    def of(cls, repository: Repository) -> "SideFiles":
        files = (file for file in repository.files if file != CONFIG and not matches(file, _OTHER_WEIGHTS))
        return cls({file: _File(repository, file) for file in files})

    @classmethod
    def read_from(cls, folder: Path) -> "SideFiles":
        """Held in memory, so that the folder can go."""
        return cls({file: (folder / file).read_bytes() for file in list_folder(folder)})

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def read(self, file: str) -> bytes:
        return place if isinstance(place := self.places[file], bytes) else place.path.read_bytes()

    def text(self, file: str) -> str:
        """Return nothing for a file that is absent or is no text."""
        with suppress(KeyError, WorkbenchError):
            return decode_text(self.read(file), file)
        return ""

    @property
    def has_tokenizer(self) -> bool:
        return any("chat_template" not in file for file in self.without("*/*").only(*TOKENIZER_FILES))

    def only(self, *patterns: str) -> "SideFiles":
        return self._with({file for file in self if matches(file, patterns)})

    def without(self, *patterns: str) -> "SideFiles":
        return self._with({file for file in self if not matches(file, patterns)})

    def _with(self, files: set[str]) -> "SideFiles":
        return SideFiles({file: place for file, place in self.places.items() if file in files})

    def updated(self, other: "SideFiles") -> "SideFiles":
        """A tokenizer among `other` replaces ours whole: a file left over from ours could override it."""
        kept = self.without(*TOKENIZER_FILES) if other.has_tokenizer else self
        return SideFiles(dict(sorted({**kept.places, **other.places}.items())))

    def legal(self) -> "SideFiles":
        """Return the licence files however they are spelt, with any file that a card links as its licence."""
        files = {file for file in self if _is_legal(file.removeprefix(ADAPTER_PREFIX))}
        for card, prefix in ((CARD, ""), (SOURCE_CARD, ""), (ADAPTER_CARD, ADAPTER_PREFIX)):
            for link in listed(inherited_from(self.text(card), []).get("license_link")):
                # A link may go through the Hub to a file of the same repository.
                name = re.sub(r"^https://huggingface\.co/.*?/(blob|resolve)/[^/]+/|^\./", "", link).replace("%20", " ")
                files |= set() if matches(name, (".*", "*/.*", CARD)) else {prefix + name}
        return self._with(files)

    def of_terms(self) -> "SideFiles":
        """Return the licence files, and the cards that name licences and gates."""
        return self._with({*self.legal(), SOURCE_CARD, ADAPTER_CARD})

    def needed(self, config: Mapping[str, Any]) -> "SideFiles":
        """Return those that a loader, the code that `config` or the tokenizer declares, or a licence needs."""
        nested = self.only(*(pattern for pattern in _FOR_LOADERS if "/" in pattern)).without("*/*/*")
        named = *self.without("*/*").only(*_FOR_LOADERS, CARD, ADAPTER_CARD), *nested
        return self._with({*named, *self._declared_code(config), *self.legal()})

    def of_tokenizer(self) -> "SideFiles":
        """Return those of the tokenizer and the processor, with any code that they declare."""
        return self._with({*self.needed({}).only(*TOKENIZER_FILES, *PROCESSOR_FILES), *self._declared_code({})})

    def _declared_code(self, config: Mapping[str, Any]) -> set[str]:
        """Return the modules of every `auto_map`, and the files that they import or name. No code is run."""
        waiting = {name for own in (config, *map(self._settings, self.only(*_SETTINGS))) for name in _modules(own)}
        found: set[str] = set()
        while waiting := (waiting & self.places.keys()) - found:
            found |= waiting
            waiting = {name for file in waiting if file.endswith(".py") for name in _named_in(self.read(file), file)}
        return found

    def _settings(self, file: str) -> dict[str, Any]:
        try:
            settings = json.loads(self.read(file))  # As leniently as transformers reads it.
        except (ValueError, RecursionError) as error:
            raise WorkbenchError(f"The model's {file} is not valid JSON: {error}. Fix or replace it.") from None
        return settings if isinstance(settings, dict) else {}

    def with_adapter(self, own: "SideFiles") -> "SideFiles":
        """Add an adapter's files to its base model's. Its card and licences go beside the base's, not over them."""
        needed, legal = own.needed({}), own.legal()
        names = {file: ADAPTER_PREFIX + file for file in legal} | {CARD: ADAPTER_CARD}
        # The rest is named with the base's. None of it may take the place of a file that the base needs.
        rest = {file: own.places[file] for file in own.without("adapter_config.json") if file not in needed.places}
        renamed = {names.get(file, file): place for file, place in needed.places.items()}
        return SideFiles(rest | dict(self.places)).updated(SideFiles(renamed))

    def for_checkpoint(self, config: Mapping[str, Any]) -> "SideFiles":
        """Return the needed files without anything private in them. One note names all that is left out."""
        kept, notes = dict(self.needed(config).places), list[str]()
        folders = {file.partition("/")[0] for file in kept if "/" in file}
        rest = (file for file in self if file not in kept and file != ".gitattributes")
        left = {file if (top := file.partition("/")[0]) in (file, *folders) else f"{top}/" for file in rest}

        def scrubbed(file: str, settings: Mapping[str, Any]) -> dict[str, Any]:
            keys: list[str] = []
            result = without_private(settings, keys)
            left.update(f"{key} in {file}" for key in keys if key not in BOOKKEEPING)
            return result

        scrubbed(CONFIG, config)  # Its target writes it.
        for file in self.only(*_SETTINGS, "config_sentence_transformers.json"):
            if (result := scrubbed(file, settings := self._settings(file))) != settings:
                kept[file] = (strict_json(result, indent=2) + "\n").encode()
        for file in self.only(*_PIECES):
            if self._local_folder(file) or isinstance(kept[file], bytes):
                kept[file] = without_training_record(self.read(file))
        for file, name, whose in ((CARD, SOURCE_CARD, "source"), (ADAPTER_CARD, ADAPTER_CARD, "adapter")):
            place = kept.pop(file, None)
            folder, card = self._local_folder(file), self.text(file)
            if folder and not (card and card == (shared := shareable(card, folder, notes, whose))):
                place = shared.encode() if card else None
                left.add(f"the text of the {whose}'s {CARD}")
            kept |= {name: place} if place else {}
        if left:
            names = brief(sorted(left), _MOST_NAMED)
            warn(" ".join([f"Not copied into the checkpoint, since no loader or licence needs them: {names}.", *notes]))
        return SideFiles(dict(sorted(kept.items())))

    def _local_folder(self, file: str) -> Path | None:
        place = self.places.get(file)
        return place.repository.folder if isinstance(place, _File) and not place.repository.revision else None

    def require_tokenizer_if_offline(self, repository: Repository) -> None:
        """Refuse an offline model without a tokenizer.

        Without the Hub's list of files, one that is not in the cache looks like one that never was.
        """
        if not repository.offline:
            return
        if not self.without("*/*").only(*_VOCABULARIES, "*.model").places:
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
                shutil.copyfile(place.path, folder / file)

    def hashes(self, cache: Cache) -> list[str]:
        return [
            hashlib.sha256(place).hexdigest() if isinstance(place, bytes) else cache.file_hash(place.path)
            for place in self.places.values()
        ]


def _is_legal(file: str) -> bool:
    """Tell `license.txt`, `MODEL_LICENSE` and `Community License.pdf` from `license_plates.txt` and `LICENSE.key`."""
    path = PurePosixPath(file)
    if path.parent.name:
        return str(path.parent).lower() in ("licenses", "licences") and path.suffix.lower() in _DOCUMENTS
    name = path.stem if path.suffix.lower() in _DOCUMENTS else path.name
    if name.startswith(".") or not (found := _LEGAL.search(name)):
        return name in ("TERMS", "ATTRIBUTION")
    others = re.split(r"[\W\d_]+", _LEGAL.sub(" ", name).lower())
    if all(map(_LEGAL_WORDS.fullmatch, others)):
        return True
    is_document = path.suffix.lower() in _DOCUMENTS or not path.suffix[1:].islower()
    return is_document and not found[0].islower() and not {"key", "keys", "token", "secret"} & set(others)


def _modules(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield the file of each class in an `auto_map`, which may be that of a part of the model."""
    for key, value in settings.items():
        if key == "auto_map":
            for classes in value.values() if isinstance(value, Mapping) else [value]:
                names = (name for name in (classes if isinstance(classes, list) else [classes]) if name)
                yield from (f"{str(name).rpartition('--')[2].rpartition('.')[0]}.py" for name in names)
        elif isinstance(value, Mapping):
            yield from _modules(value)


def _named_in(code: bytes, file: str) -> Iterator[str]:
    """Yield the modules that a module imports from beside it, and each string in it that could name a file."""
    try:
        statements = ast.parse(code).body
    except (SyntaxError, ValueError) as error:
        raise WorkbenchError(f"The model's own {file} is not valid Python ({error}). Restore it.") from None
    for statement in statements:
        if isinstance(statement, ast.If) and "__main__" in ast.dump(statement.test):
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.ImportFrom) and node.level:
                package = PurePosixPath(file).parents[min(node.level - 1, file.count("/"))]
                module = package / (node.module or "").replace(".", "/")
                for name in (module, *(module / alias.name for alias in node.names)):
                    yield from (f"{name}.py", str(name / "__init__.py"))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and "." in node.value:
                yield from [] if matches(node.value, _NEVER_FOR_CODE) else [node.value.removeprefix("./")]
