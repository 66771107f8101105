"""From a model as people have it to a source of weights. Only adapters and models in memory import torch."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Union

from workbench.checkpoint.places import open_repository
from workbench.checkpoint.repository import ADAPTER_CONFIG, CONFIG, Repository
from workbench.checkpoint.source import SafetensorsSource, WeightSource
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
