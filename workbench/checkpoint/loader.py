"""Where transformers puts a file's tensors, asked of the model that it builds on the meta device."""

import copy
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.checkpoint.config import as_key, excess, model_class, parsed_config, quiet_transformers, require_decoder
from workbench.checkpoint.families import Stack, first_expert
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Kind
from workbench.errors import WorkbenchError
from workbench.util.names import natural_key

# The parameters of a module of stacked experts, and the projections in the rows of each.
PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


class ParameterMapping(NamedTuple):
    parameter: str  # For a conversion with several results, the first. It may be one that the model lacks.
    rule: Any = None  # The converter that stacks, joins, splits or reorders the tensor on its way.
    pattern: str | None = None  # Which of the converter's sources it is.


class Loader:
    def __init__(self, model: Any, settings: Any = None) -> None:
        """`settings` is the config as it was parsed. A class may change its own copy, as BART's decoder does."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        self.model, rules = model, get_model_conversion_mapping(model)
        self.settings = settings or model.config
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self.shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        self.experts = {path for path, module in self.modules.items() if _is_stacked_experts(module)}
        self._landings: dict[str, ParameterMapping] = {}

    def landing(self, tensor: str) -> ParameterMapping:
        """Return where a tensor goes in the model without quantization."""
        if tensor not in self._landings:
            first = first_expert(tensor)  # A model has tens of thousands of experts, which all go the same way.
            shared = self.landing(first) if first != tensor else None
            if shared and shared.rule:
                return shared
            self._landings[tensor] = self.landing_among(tensor, self.shapes, self.converters)
        return self._landings[tensor]

    def landing_among(
        self, tensor: str, parameters: dict[str, Any], converters: Sequence[Any] = ()
    ) -> ParameterMapping:
        """Return where a tensor goes in a model whose parameters and converters a quantization format has changed."""
        from transformers.core_model_loading import rename_source_key

        prefix = self.model.base_model_prefix
        name, pattern = rename_source_key(tensor, self._renamings, list(converters), prefix, parameters)
        if name not in parameters and tensor in parameters:
            return ParameterMapping(tensor)
        return ParameterMapping(
            name, next((rule for rule in converters if pattern in rule.source_patterns), None), pattern
        )

    def module_of(self, tensor: str) -> Any:
        """The module whose weight a tensor becomes as it is, if any."""
        parameter, rule, _ = self.landing(tensor)
        path, _, leaf = parameter.rpartition(".")
        return self.modules[path] if leaf == "weight" and parameter in self.shapes and not rule else None

    def experts_of(self, tensor: str) -> str | None:
        """The module of stacked experts that a tensor goes into, if it does so by steps that we can follow."""
        parameter, rule, _ = self.landing(tensor)
        path, _, leaf = parameter.rpartition(".")
        steps = {type(step).__name__ for step in rule.operations} if rule else set()
        followed = steps <= {"MergeModulelist", "Concatenate", "Transpose", "Interleave"}
        return path if path in self.experts and leaf in PROJECTIONS and followed else None

    def kind_of(self, tensor: str, by_name: Kind | None, by_place: Kind) -> Kind | None:
        """What a two-dimensional weight is, given what its name suggests and what a Linear in its place would be."""
        module = self.module_of(tensor)
        if module is None:
            return by_name if self.experts_of(tensor) else None
        if module is self._embedding:
            return "embedding"
        if module is self._head:
            return "head"
        if isinstance(module, nn.Embedding) and by_place == "extra" and "embed_tokens" in tensor:
            return "embedding"
        if is_linear(module):
            return by_name if by_name in ("expert", "router") else by_place
        routes = by_place == "linear" and type(module).__name__.endswith(("Router", "Gate"))
        return "router" if by_name == "router" or routes else "tower" if by_name == "tower" else None

    def is_of_decoder(self, tensor: str) -> bool:
        """Whether a tensor goes into the part of the model that has the input embedding."""
        parameter = self.landing(tensor).parameter
        return parameter.startswith(self._decoder_path) and not parameter.startswith(self._inner_models)

    @cached_property
    def _inner_models(self) -> tuple[str, ...]:
        """Models of their own that lie beside the input embedding, such as an image tokenizer."""
        paths = (f"{path}." for path, module in self.modules.items() if hasattr(module, "initialize_weights"))
        return tuple(path for path in paths if path.startswith(self._decoder_path) and path != self._decoder_path)

    @cached_property
    def _decoder_path(self) -> str:
        path = next((path for path, module in self.modules.items() if module is self._embedding), "")
        return path.removesuffix(path.rpartition(".")[2])

    def is_further_table(self, tensor: str) -> bool:
        return isinstance(module := self.module_of(tensor), nn.Embedding) and module is not self._embedding

    @cached_property
    def ties_head(self) -> bool:
        """Whether the config ties the head to the embedding."""
        return any(self.modules.get(name.removesuffix(".weight")) is self._head for name in self.tied)

    @cached_property
    def tied(self) -> dict[str, str]:
        """Map each parameter that is another's copy to that other."""
        return dict(self.model.all_tied_weights_keys)

    @cached_property
    def _embedding(self) -> Any:
        with suppress(NotImplementedError):
            return self.model.get_input_embeddings()
        return nn.Module()

    @cached_property
    def _head(self) -> Any:
        return self.model.get_output_embeddings() or nn.Module()

    def stack(self, tensor: TensorInfo) -> Stack | None:
        """How a three-dimensional tensor holds its experts."""
        if len(tensor.shape) != 3 or (path := self.experts_of(tensor.name)) is None:
            return None
        parameter, rule, pattern = self.landing(tensor.name)
        found = Stack(PROJECTIONS[parameter.rpartition(".")[2]], getattr(self.modules[path], "is_transposed", True))
        for step in rule.operations if rule else ():
            kind = type(step).__name__
            if kind == "Transpose" and not (step.check_dims and tensor.shape == self.shapes[parameter]):
                found = found._replace(transposed=not found.transposed)
            elif kind == "Interleave":
                found = found._replace(interleaved=True)
            elif kind == "Concatenate":
                found = found._replace(projections=(found.projections[rule.source_patterns.index(pattern)],))
        return found

    def converted(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The parameters that these tensors, which all have one landing, make."""
        names = sorted(tensors, key=natural_key)
        parameter, rule, _ = self.landing(names[0])
        if rule is None:
            return {parameter: tensors[names[0]]}
        rule = copy.deepcopy(rule)
        for name in names:
            rule.add_tensor(parameter, name, self.landing(name).pattern, tensors[name])
        results = rule.convert(parameter, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    @cached_property
    def unstacked(self) -> dict[str, tuple[int, ...]]:
        """The parameters once experts are separate Linears. Expert 0 stands for all."""
        found = {}
        for name, shape in self.shapes.items():
            path, _, leaf = name.rpartition(".")
            if path not in self.experts or (projections := PROJECTIONS.get(leaf.removesuffix("_bias"))) is None:
                found[name] = shape
                continue
            rows, *columns = shape[:0:-1] if getattr(self.modules[path], "is_transposed", True) else shape[1:]
            for projection in projections:
                found[f"{path}.0.{projection}.{'weight' if columns else 'bias'}"] = (rows // len(projections), *columns)
        return found

    def is_optional(self, parameter: str) -> bool:
        """Whether a file may lack it: a buffer, one of a tied pair, or one that the model's class excuses."""
        excused = any(re.search(pattern, parameter) for pattern in self.model._keys_to_ignore_on_load_missing or ())
        return excused or parameter in self.tied or parameter in self._buffers

    @cached_property
    def _buffers(self) -> set[str]:
        return {name for name, _ in self.model.named_buffers(remove_duplicate=False)}


def is_linear(module: Any) -> bool:
    """Whether a module is one product with its weight. Subclasses also serve as routers and as grouped products."""
    from transformers.pytorch_utils import Conv1D

    if type(module) in (nn.Linear, Conv1D):
        return True
    if isinstance(module, nn.Linear):
        with suppress(Exception):
            return bool(module(module.weight.new_empty(2, 3, module.in_features)).shape == (2, 3, module.out_features))
    return False


def _is_stacked_experts(module: nn.Module) -> bool:
    stacks = {name for name, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3}
    return stacks in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})


def loader_for(name: str, config: Mapping[str, Any], tensors: Iterable[str]) -> Loader | None:
    """Return None if transformers cannot build the model, or if the tensors are those of the model's own
    code instead.
    """
    if too_many := excess(config):
        raise WorkbenchError(f"The config of {name} has {too_many}. Check config.json.")
    loader = loader_of(config)
    require_decoder(name, config, loader and loader.settings)
    if loader is None:
        return None
    return None if "auto_map" in config and not _fits(loader, set(map(first_expert, tensors))) else loader


def loader_of(config: Mapping[str, Any]) -> Loader | None:
    return found if isinstance(found := _built(as_key(config)), Loader) else None


def why_rejected(config: Mapping[str, Any]) -> str | None:
    """What transformers says of a config that is of a type that it knows, and that it cannot build."""
    return found if "auto_map" not in config and isinstance(found := _built(as_key(config)), str) else None


@lru_cache(maxsize=4)
def _built(config: str) -> Loader | str | None:
    from transformers import CONFIG_MAPPING

    settings = json.loads(config)
    if excess(settings) or str(settings.get("model_type")) not in CONFIG_MAPPING:
        return None
    with quiet_transformers():
        try:
            parsed = parsed_config(settings)
            if (kind := model_class(parsed)) is None:
                return None
            with torch.device("meta"):  # Eager, since some types would fetch attention kernels from the Hub.
                model = kind._from_config(copy.deepcopy(parsed), attn_implementation="eager")
            return Loader(model.eval(), parsed)
        except ImportError:  # Such as timm, for some towers.
            return None
        except Exception as error:  # Each architecture validates its config in its own way.
            return " ".join(str(error).split())[:300]


def _fits(loader: Loader, tensors: Collection[str]) -> bool:
    """Whether each block's Linears have tensors. Several published models share a model_type and not a layout."""
    landings = [loader.landing(tensor) for tensor in tensors]
    filled = {landing.parameter for landing in landings}
    made = [target for landing in landings if landing.rule for target in landing.rule.target_patterns]
    linears = (f"{path}.weight" for path, module in loader.modules.items() if type(module) is nn.Linear)
    lacking = (name for name in linears if name not in filled and not loader.is_optional(name))
    return all(name.endswith(tuple(made)) for name in lacking if re.search(r"\.\d+\.", name))
