"""From a model as people have it to a source of weights. Only adapters and models in memory import torch."""

import copy
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

from workbench.checkpoint.hub import open_repository
from workbench.checkpoint.repository import ADAPTER_CONFIG, CONFIG, Repository, matches
from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.source import SafetensorsSource, WeightSource
from workbench.errors import WorkbenchError, first_line
from workbench.runtime.settings import Runtime
from workbench.util.files import PathLike, as_path, read_json_object

if TYPE_CHECKING:
    from torch import nn


# A model's tokenizer, to and from its files.

# Large files that no tokenizer reads.
_UNRELATED = ("*.pt", "*.pth", "*.bin", "*.pkl", "*.md", "*.png", "*.jpg", "*.gif", "*.mp4", "*.pdf")
_CONFIG, _TEKKEN = "tokenizer_config.json", "tekken.json"


def tokenizer_files(tokenizer: Any) -> SideFiles:
    """Return the files of a tokenizer or processor in memory, or of the one in a folder or on the Hub."""
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

    if isinstance(tokenizer, str | os.PathLike):
        files = SideFiles.of(open_repository(tokenizer)).of_tokenizer()
        if not files.has_tokenizer:
            raise WorkbenchError(f"{tokenizer} holds no tokenizer. Give tokenizer= the folder or Hub id of one.")
        return files
    if not isinstance(tokenizer, PreTrainedTokenizerBase | ProcessorMixin):
        raise WorkbenchError(
            f"The tokenizer is an object of type {type(tokenizer).__name__}. "
            "Pass a transformers tokenizer or processor, or its folder or Hub id."
        )
    with tempfile.TemporaryDirectory() as folder:
        copy.deepcopy(tokenizer).save_pretrained(folder)
        return SideFiles.read_from(Path(folder))


def repaired(files: SideFiles) -> SideFiles:
    """Name the right class in a tokenizer that transformers repairs by its Hub id, which a copy does not have."""
    place = files.places.get(_CONFIG)
    if place is None or isinstance(place, bytes):
        return files
    repository = place.repository
    # transformers goes by the name as it is typed, so a clone under a path like the id is repaired too.
    name = repository.name if repository.revision else Path(os.path.relpath(repository.folder)).as_posix()
    if name.count("/") != 1 or name.startswith("."):
        return files
    from transformers.models.auto.tokenization_auto import MODEL_IDS_TO_TOKENIZERS_BACKEND

    if not matches(name.lower(), MODEL_IDS_TO_TOKENIZERS_BACKEND) or "auto_map" in (
        own := read_json_object(place.path)
    ):
        return files
    content = json.dumps(own | {"tokenizer_class": "PreTrainedTokenizerFast"}, indent=2) + "\n"
    return SideFiles({**files.places, _CONFIG: content.encode()})


@contextmanager
def tokenizer_folder(source: WeightSource, files: SideFiles) -> Iterator[Path]:
    """What transformers needs to load a tokenizer or a processor."""
    from workbench.checkpoint.architecture import loadable_folder
    from workbench.checkpoint.config import quiet_transformers

    needed = files.without("*/*", *_UNRELATED).updated(files.only("additional_chat_templates/*"))
    with loadable_folder(source.config, needed) as folder, quiet_transformers():
        yield folder


def load_tokenizer(source: WeightSource, files: SideFiles, trust_remote_code: bool, as_text: bool = False) -> Any:
    """Load the tokenizer.

    With `as_text`, chats are rendered as text and then split, as in llama.cpp. mistral-common does neither.
    """
    from transformers import AutoTokenizer

    remedy = "Pass tokenizer=" if source.lineage.form == "memory" else "Put its tokenizer files in the folder"
    remedy += "; if it has its own code, pass --trust-remote-code."
    absent = f"{source.name} has no tokenizer"
    with tokenizer_folder(source, repaired(files)) as folder:
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
            if (folder / _TEKKEN).is_file():
                tokenizer = _with_tekken(tokenizer, folder, as_text)
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            cause = f"Cannot load the tokenizer of {source.name} ({first_line(error)})"
            raise WorkbenchError(f"{cause if files.has_tokenizer else absent}. {remedy}") from error
        if len(tokenizer) < 16:  # Without files, transformers makes an empty tokenizer.
            raise WorkbenchError(f"{absent}. {remedy}")
        if not getattr(tokenizer, "chat_template", None) and (folder / "chat_template.json").exists():
            tokenizer.chat_template = read_json_object(folder / "chat_template.json").get("chat_template")
    return tokenizer


def _with_tekken(tokenizer: Any, folder: Path, as_text: bool) -> Any:
    """Return one with the tokens of Mistral's own tokenizer, whether or not mistral-common is installed."""
    from tokenizers import Regex, pre_tokenizers
    from transformers import AutoTokenizer
    from transformers.integrations.mistral import convert_tekken_tokenizer

    is_mistrals = type(tokenizer).__name__ == "MistralCommonBackend"
    if is_mistrals and not as_text:
        return tokenizer
    if is_mistrals:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
        # Some published tokenizer.json files have a wrong pattern, which mistral-common never reads.
        split = pre_tokenizers.Split(Regex(read_json_object(folder / _TEKKEN)["config"]["pattern"]), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
        tokenizer.chat_template = (
            tokenizer.chat_template or convert_tekken_tokenizer(str(folder / _TEKKEN)).chat_template
        )
    if is_mistrals or not (folder / "tokenizer.json").is_file():  # transformers' conversion names no special token.
        tokenizer.bos_token, tokenizer.eos_token = tokenizer.bos_token or "<s>", tokenizer.eos_token or "</s>"
        tokenizer.add_bos_token = True
    return tokenizer


ModelLike = Union[str, os.PathLike[str], "nn.Module"]


def open_source(model: ModelLike, runtime: Runtime | None = None) -> WeightSource:
    runtime = runtime or Runtime.of()
    if not isinstance(model, str | os.PathLike):
        from workbench.checkpoint.module_source import ModuleSource

        return ModuleSource(model, runtime.cache)
    repository = open_repository(model)
    if not _is_adapter(repository):
        return SafetensorsSource(repository, runtime.cache)
    from workbench.checkpoint.adapter_source import AdapterSource

    return AdapterSource(repository, runtime)


def side_files_of(source: WeightSource, tokenizer: Any) -> SideFiles:
    """Return the source's files, with the given tokenizer in place of its own.

    An adapter in memory has lost the files that were saved with it, so the tokenizer also says where those are.
    """
    files = source.side_files
    if tokenizer is None and source.adapter_in_memory == "loaded":
        raise WorkbenchError(
            "PEFT does not record where this adapter was loaded from, so the chat template, stop tokens and licence "
            "that were saved with it cannot be found. Pass the adapter's folder or Hub id as tokenizer=, or in place "
            "of the model."
        )
    is_place = isinstance(tokenizer, str | os.PathLike)
    place = tokenizer if is_place else getattr(tokenizer, "name_or_path", None)
    if place and source.lineage.form == "memory" and (is_place or Path(place).is_dir()):
        repository = open_repository(place)
        if ADAPTER_CONFIG in repository.files:
            files = files.with_adapter(SideFiles.of(repository))
            tokenizer = None if is_place else tokenizer
    return repaired(files if tokenizer is None else files.updated(tokenizer_files(tokenizer)))


def _is_adapter(repository: Repository) -> bool:
    """Trainers leave an adapter's config beside merged weights, and a model's config beside an adapter."""
    if not (repository.folder / CONFIG).is_file():
        return (repository.folder / ADAPTER_CONFIG).is_file()
    weights = [file for file in repository.files if file.endswith(".safetensors") and "/" not in file]
    return ADAPTER_CONFIG in repository.files and all(file.startswith("adapter_model") for file in weights)


def local_folders(model: PathLike) -> list[Path]:
    """The model's folder, and for an adapter also its base model's. Nothing is opened or fetched."""
    folders = [as_path(model)]
    if (folders[0] / ADAPTER_CONFIG).is_file():
        folders.append(as_path(str(read_json_object(folders[0] / ADAPTER_CONFIG).get("base_model_name_or_path"))))
    return folders
