"""From a model as people have it to a source of weights. Only adapters and models in memory import torch."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

from workbench.checkpoint.places import open_repository
from workbench.checkpoint.repository import ADAPTER_CONFIG, CONFIG, Repository
from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.source import SafetensorsSource, WeightSource
from workbench.checkpoint.tokenizer import repaired, tokenizer_files
from workbench.errors import WorkbenchError
from workbench.runtime.settings import Runtime
from workbench.util.files import PathLike, as_path, read_json_object

if TYPE_CHECKING:
    from torch import nn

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
