"""A PEFT adapter in a folder or on the Hub, merged into its base model as tensors are read.

PEFT loads the adapter onto a model whose own parameters take no memory. When an adapted tensor is read, its module
alone is filled from the base model's files and merged.
"""

import dataclasses
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from workbench.checkpoint.architecture import empty_model, require_runnable
from workbench.checkpoint.config import effective_config, text_setting
from workbench.checkpoint.decoding import copied_run, info_of, torch_dtype
from workbench.checkpoint.families import EMBEDDINGS
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.hub import open_repository
from workbench.checkpoint.layout import untied
from workbench.checkpoint.loader import Loader
from workbench.checkpoint.merged_state import MergedState, Recent, SavedState, require_mergeable
from workbench.checkpoint.reader import Reader
from workbench.checkpoint.recognise import is_tower
from workbench.checkpoint.repository import ADAPTER_CONFIG, CONFIG, Repository
from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.source import Lineage, SafetensorsSource, WeightSource
from workbench.errors import WorkbenchError, first_line
from workbench.runtime.cache import Cache
from workbench.runtime.settings import Runtime
from workbench.util.files import as_path, digest, read_json_object
from workbench.util.names import brief
from workbench.util.privacy import without_private

_WEIGHTS = "adapter_model.safetensors"
# Other initialisations, such as PiSSA and LoftQ, move part of the base weights into the adapter.
_PLAIN_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal")
# These describe the base's files or the training run, which may have loaded it in four bits and without a cache.
_OF_STORAGE = ("dtype", "torch_dtype", "quantization_config", "use_cache", "vocab_size", "tie_word_embeddings")
_SHAPES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_MERGE_FIRST = "Load it with PEFT, and pass the model in memory."


class AdapterSource(WeightSource):
    def __init__(self, repository: Repository, runtime: Runtime) -> None:
        super().__init__(runtime.cache)
        self.name, self.location, self._repository = repository.name, repository.location, repository
        self._settings = read_json_object(repository.fetch(ADAPTER_CONFIG))
        peft_config, saved = _peft_config(self._settings, self.name), _header(repository)
        self._base = base = _open_base(self._settings, self.name, runtime.cache)
        self._reader = Reader(base)
        self.folders, self.shards = [repository.folder, *base.folders], base.shards
        self.lineage = Lineage(
            revision=repository.revision, base_model=base.name, base_revision=base.lineage.revision, form="adapter"
        )

        require_runnable(base.layout, runtime.trust_remote_code)
        self._own_config = _own_config(repository, base)
        self._config = _with_vocabulary(self._own_config or base.config, saved)
        model = empty_model(base, torch_dtype(base.layout.dtype), runtime.trust_remote_code, self._config)
        self._conversions = Loader(model)
        self._stored: dict[str, list[str]] = {}  # For each parameter, the base model's tensors that make it.
        for name in base.decoded.tensors:
            self._stored.setdefault(self._conversions.landing(name).parameter, []).append(name)
        placeholders = _fill_with_placeholders(model)
        adapted = model
        if _is_of_text_form(saved, model):
            adapted = empty_model(base, model.dtype, runtime.trust_remote_code, self._config["text_config"])
            adapted.model, adapted.lm_head = model.get_decoder(), model.get_output_embeddings()
        _load_adapter(adapted, peft_config, repository, base.name)
        if adapted is not model:  # PEFT wraps the head in its parent, which the two forms do not share.
            model.set_output_embeddings(adapted.lm_head)
        # Each is held, so that no other tensor takes its id.
        self._placeholders = {id(parameter): (parameter, name) for name, parameter in placeholders.items()}

        state = MergedState(model, self._base_value)
        self._narrow(state.parameters, model.all_tied_weights_keys)
        changed = {n for n, t in state.parameters.items() if n in state.owners or self._is_from_adapter(t)}
        for name, agrees in state.ties().items():
            if agrees:
                changed.discard(name)
            else:
                changed.add(name)
                self._config = untied(self._config)
        self._saved = SavedState(state, sorted(changed))
        self._merged = self._names_in_base(changed)
        self._decoded = Recent[str, Tensor](3)

    @property
    def config(self) -> dict[str, Any]:
        return self._config

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """The base model's, decoded, since a merged tensor is no longer FP8."""
        base = self._base.decoded.tensors
        tensors = {name: info for name, info in base.items() if name not in self._base.layout.dropped}
        for name, saved in self._merged.items():
            merged = info_of(name, self._saved.tensors[saved])
            tensors[name] = base[name]._replace(shape=merged.shape) if name in base else merged
        return tensors

    def read(self, name: str, start: int, shape: tuple[int, ...], pinned: bool = False) -> Tensor:
        if name in self._merged:
            value = self._saved.value(self._merged[name]).to(torch_dtype(self.tensors[name].dtype))
            return copied_run(value, start, shape, pinned)
        if name in self._base.decoded.encodings:
            return copied_run(self._decoded.get(name, self._reader.plain), start, shape, pinned)
        return self._base.read(name, start, shape, pinned)

    def shards_of(self, tensor: str) -> list[str]:
        return self._base.shards_of(tensor) if tensor in self._base.decoded.tensors else []

    @cached_property
    def side_files(self) -> SideFiles:
        """The base model's with the adapter's licences, and any tokenizer or settings that were saved with it."""
        return self._base.side_files.with_adapter(SideFiles.of(self._repository))

    @cached_property
    def fingerprint(self) -> str:
        # Without the base model's place, since the same weights may lie anywhere.
        settings = {key: value for key, value in self._settings.items() if key != "base_model_name_or_path"}
        parts = self._base.fingerprint, settings, self._repository.sha256(_WEIGHTS, self.cache)
        return digest(*parts, *([self._own_config] if self._own_config else []))

    @property
    def stamp(self) -> str:
        return digest(self._base.stamp, self._settings, self._own_config, self._repository.stamp([_WEIGHTS]))

    def _narrow(self, parameters: Mapping[str, Tensor], tied: Mapping[str, str]) -> None:
        """Narrow the parameters to the base model's dtypes.

        Before loading, that would make PEFT narrow the adapter's own matrices too.
        """
        for name, parameter in parameters.items():
            if stored := self._stored.get(tied.get(name, name)):
                dtype = torch_dtype(self._base.decoded.tensors[stored[0]].dtype)
                held = id(parameter) in self._placeholders
                parameter.data = _one_element(parameter.shape, dtype) if held else parameter.data.to(dtype)

    def _is_from_adapter(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) and id(tensor) not in self._placeholders

    def _base_value(self, parameter: Tensor) -> Tensor | None:
        if id(parameter) not in self._placeholders:
            return None
        _, name = self._placeholders[id(parameter)]
        stored = {own: self._reader.plain(own) for own in self._stored.get(name, ())}
        if not stored or (value := self._conversions.converted(stored)[name]).shape != parameter.shape:
            raise WorkbenchError(
                f"{self.name} adapts {name}, which {self._base.name} stores in another form. {_MERGE_FIRST}"
            )
        return value

    def _names_in_base(self, changed: Collection[str]) -> dict[str, str]:
        """Map from the base model's name for each merged tensor to the name that transformers would save it under."""

        def renamed(name: str) -> str:
            return self._conversions.landing_among(name, self._conversions.shapes).parameter

        replaced = {renamed(own): own for name in changed for own in self._stored.get(name, ())}
        names = {replaced.pop(renamed(saved), saved): saved for saved in self._saved.tensors}
        if replaced:  # They would keep their unmerged values.
            stale = brief(replaced.values())
            raise WorkbenchError(
                f"{self.name} adapts {stale}, which transformers saves in another form. {_MERGE_FIRST}"
            )
        return names


def _peft_config(settings: Mapping[str, Any], name: str) -> Any:
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    if (kind := PEFT_TYPE_TO_CONFIG_MAPPING.get(str(settings.get("peft_type")))) is None:
        raise WorkbenchError(
            f"PEFT does not know the peft_type {settings.get('peft_type')!r} of {name}. "
            f"Check {ADAPTER_CONFIG}, or upgrade peft."
        )
    known = {field.name for field in dataclasses.fields(kind)}
    if unknown := [key for key, value in settings.items() if value and key not in known]:
        raise WorkbenchError(f"{name} uses {brief(unknown)}, which this version of PEFT does not know. Upgrade peft.")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise WorkbenchError(f"{name} is an adapter for {settings['task_type']}. Give one for a causal language model.")
    if (start := settings.get("init_lora_weights")) not in _PLAIN_INITIALISATIONS or settings.get("layer_replication"):
        cause = "layer_replication" if settings.get("layer_replication") else f"the initialisation {start!r}"
        raise WorkbenchError(f"{name} uses {cause}, which changes the base model itself. {_MERGE_FIRST}")
    try:
        config = kind(**{key: value for key, value in settings.items() if key in known} | {"inference_mode": True})
    except (TypeError, ValueError) as error:
        raise WorkbenchError(
            f"PEFT rejects the {ADAPTER_CONFIG} of {name} ({first_line(error)}). Correct it."
        ) from None
    require_mergeable(config, name)
    return config


def _header(repository: Repository) -> list[TensorInfo]:
    if _WEIGHTS not in repository.files:
        pickled = "adapter_model.bin" in repository.files
        cause = "has only pickled weights, which can run code when opened" if pickled else f"has no {_WEIGHTS}"
        raise WorkbenchError(f"The adapter {repository.name} {cause}. Save it again as safetensors.")
    return repository.header(_WEIGHTS)


def _open_base(settings: Mapping[str, Any], name: str, cache: Cache) -> SafetensorsSource:
    place, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    remedy = (
        f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the folder or Hub id of the unquantized base model."
    )
    if not place or not isinstance(place, str):
        raise WorkbenchError(f"The adapter {name} names no base model. {remedy}")
    try:
        base = SafetensorsSource(
            open_repository(f"{place}@{revision}" if revision and not as_path(place).is_dir() else place), cache
        )
        _ = base.layout
    except WorkbenchError as error:
        raise type(error)(f"The base model of the adapter {name} cannot be opened: {error} {remedy}") from error
    return base


def _own_config(repository: Repository, base: SafetensorsSource) -> dict[str, Any] | None:
    """Return the config that was saved with the adapter, as for a longer context, if it says anything new."""
    if CONFIG not in repository.files:
        return None
    own = read_json_object(repository.fetch(CONFIG))
    if own.get("model_type") != base.config.get("model_type"):
        raise WorkbenchError(
            f"The {CONFIG} beside the adapter {repository.name} is of a {own.get('model_type')} model, and its base "
            f"{base.name} is a {base.config.get('model_type')} model. Remove that file, or name the right base."
        )
    configs = effective_config(own), effective_config(base.config)
    for key in _SHAPES:
        sizes = [text_setting(config, key) for config in configs]
        if sizes[0] != sizes[1]:
            raise WorkbenchError(
                f"The {CONFIG} beside the adapter {repository.name} has {key} {sizes[0]}, and its base {base.name} has "
                f"{sizes[1]}. Remove that file, or name the right base."
            )

    def as_stored(own: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in own.items() if key not in _OF_STORAGE}
        nested = {key: as_stored(own[key], base[key]) for key in ("text_config",) if key in own and key in base}
        return kept | nested | {key: base[key] for key in _OF_STORAGE if key in base}

    config = without_private(as_stored(own, base.config))
    return None if config == without_private(base.config) else config


def _with_vocabulary(config: dict[str, Any], saved: Iterable[TensorInfo]) -> dict[str, Any]:
    """An adapter that was trained with added tokens holds the whole of its larger embedding."""
    tables = (
        t
        for t in saved
        if re.search(rf"\.({'|'.join(EMBEDDINGS)})(\.(?!lora_)\w+)*\.weight$", t.name) and not is_tower(t.name)
    )
    if (table := next(tables, None)) is None or not table.shape or table.shape[0] == text_setting(config, "vocab_size"):
        return config
    size = {"vocab_size": table.shape[0]}
    return config | ({"text_config": config["text_config"] | size} if "text_config" in config else size)


def _is_of_text_form(saved: Iterable[TensorInfo], model: Any) -> bool:
    """Return whether an adapter was trained on what AutoModelForCausalLM loads of a vision-language model."""
    if not hasattr(model.config, "text_config") or hasattr(getattr(model, "model", None), "layers"):
        return False
    return any(tensor.name.startswith("base_model.model.model.layers.") for tensor in saved)


def _fill_with_placeholders(model: Any) -> dict[str, nn.Parameter]:
    """Put placeholders on the host, since on the meta device PEFT would move the adapter there too.

    Tied parameters share one.
    """
    placeholders: dict[str, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        placeholder = nn.Parameter(_one_element(parameter.shape, torch.float32), requires_grad=False)
        path, _, attribute = name.rpartition(".")
        owner = model.all_tied_weights_keys.get(name, name)
        setattr(model.get_submodule(path), attribute, placeholders.setdefault(owner, placeholder))
    return placeholders


def _one_element(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)


def _load_adapter(model: Any, config: Any, repository: Repository, base: str) -> None:
    """Wraps the modules of `model` in place."""
    from peft import PeftModel, set_peft_model_state_dict

    saved = load_file(repository.fetch(_WEIGHTS))
    saved = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in saved.items()}
    misfit = f"The adapter {repository.name} does not fit {base}"
    remedy = f"Check base_model_name_or_path in its {ADAPTER_CONFIG}."
    try:
        # PEFT's warnings are about training, and about the folder that our model was built from.
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            wrapped = PeftModel(model, config, low_cpu_mem_usage=True)
            outcome = set_peft_model_state_dict(wrapped, saved, low_cpu_mem_usage=True)
    except Exception as error:  # Each PEFT method checks its targets and shapes in its own way.
        raise WorkbenchError(f"{misfit} ({' '.join(str(error).split())[:300]}). {remedy}") from error
    # With its embeddings, PEFT saves a second copy of each trained module, under a name that it never reads.
    unused = [name for name in outcome.unexpected_keys if ".modules_to_save." not in name]
    if odd := [*unused, *(name for name, tensor in model.named_parameters() if tensor.is_meta)]:
        raise WorkbenchError(f"{misfit}: only one of them has {odd[0]}. {remedy}")
