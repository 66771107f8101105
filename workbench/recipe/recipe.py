"""The recipe: which scheme each layer gets, and how that was decided."""

import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import pydantic

from workbench.checkpoint.attention import attention_modules
from workbench.checkpoint.families import HEADS
from workbench.checkpoint.hub import names_repository, open_repository
from workbench.checkpoint.layout import HEAD, Layout, as_written, layer_frame, untied_layout
from workbench.checkpoint.opening import ModelLike, open_source, side_files_of
from workbench.checkpoint.recognise import layout_from, shapes_in
from workbench.checkpoint.repository import CONFIG, RECIPE_FILE, Repository
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.errors import Wording, WorkbenchError, warn
from workbench.recipe.fitting import Fitted, conversion_cost, fit, require_read_rightly
from workbench.recipe.provenance import FIGURES, Provenance, without
from workbench.schemes.custom import CustomType, stored_schemes
from workbench.schemes.roundings import RTN, rounding_named
from workbench.schemes.scheme import FP8_STATIC, FULL, TYPES, Scheme
from workbench.targets import TARGETS, target_named, target_of, vllm
from workbench.targets.codec import Origin
from workbench.targets.config_format import Config
from workbench.targets.gguf.names import scheme_of
from workbench.targets.layer_map import (
    OWN_MATCHING,
    Context,
    LayerMap,
    Lowered,
    Resolution,
    SchemeFields,
    prefix_list,
    resolve_own,
    validated,
)
from workbench.targets.loading import OLDEST, RUNTIMES, TRANSFORMERS, Capability
from workbench.targets.rules import require_tensor_parallel
from workbench.targets.settings import unread_settings
from workbench.targets.target import Size, Sizer, Target
from workbench.util.console import HtmlRepr
from workbench.util.files import (
    MAX_JSON_BYTES,
    PathLike,
    as_path,
    digest,
    parse_json,
    read_text,
    require_format,
    strict_json,
    write_text,
)
from workbench.util.names import brief, ranges
from workbench.util.options import with_shared_options

if TYPE_CHECKING:
    import pandas as pd

# Fixed rules that need no measurement.

PRESETS = {
    "w4a16": LayerMap(Scheme(4, 128)),
    "w8a16": LayerMap(Scheme(8, 128)),
    # AutoRound's rule: routed experts at 4 bits, other Linears at 8. A dense model comes out all 8-bit.
    "w4a16_mixed": LayerMap(Scheme(8, 128), {"experts.*": Scheme(4, 128)}),
}


# Finding the quantization config in a file or a checkpoint.


def has_weights(checkpoint: Repository) -> bool:
    return any(target.codec.container.is_in(checkpoint) for target in TARGETS.values())


def config_in_weights(place: Path) -> Mapping[str, Any] | None:
    """Return the config if `place` is or holds a file of weights that states its own map."""
    return next(filter(None, (target.config.from_weights(place) for target in TARGETS.values())), None)


def read_config(path: Path) -> Mapping[str, Any]:
    text = read_text(path, MAX_JSON_BYTES)
    data = next(filter(None, (target.config.parse(text) for target in TARGETS.values())), None) or parse_json(
        text, path
    )
    if not isinstance(data, dict):
        raise WorkbenchError(f"{path} must hold a JSON object ({{...}}). Check that it is the right file.")
    return data


def checkpoint_config(checkpoint: Repository) -> Mapping[str, Any]:
    """config.json, joined if it states no map with the file in which a format keeps its own."""
    config = checkpoint.config
    if not any(target.config.recognises(config) for target in TARGETS.values()):
        for file in sorted(
            {target.config.config_file for target in TARGETS.values()} & set(checkpoint.files) - {CONFIG}
        ):
            return config | {"quantization_config": read_config(checkpoint.fetch(file))}
    return config


def is_own_format(checkpoint: Repository) -> bool:
    """Return whether its config is of a format that we write."""
    config = checkpoint_config(checkpoint)
    return any(target.config.recognises(config) for target in TARGETS.values())


FORMAT, FORMAT_VERSION = "workbench-recipe", 4
_OWN_KEYS = ("format_version", "target", "runtime", "rounding", "fuse", "tensor_parallel", "provenance")
_NUMERIC = {"bits", "group_sizes", "pins", "head", "act_bits", "budget_bytes", "predicted_kl", "measured_kl"}
_DATA_TYPES = ("int", "fp", "fp_static", "nv_fp", *TYPES)
# AutoRound and compressed-tensors join these words into the names of theirs, such as `int_sym_dq` and `mx_fp4`.
_NUMBER = r"(u?int|b?float|[bn]f|fp|nvfp|mxfp)\d*"
_VARIANT = r"mx|nv|block|static|a?sym|dq|opt|rtn|rceil|e\dm\d|v2|gptq|neuqi|gaudi3|with|global|unit|scale|gs|zp|to"
_JOINED = re.compile(rf"(({_VARIANT})_)*{_NUMBER}(_({_VARIANT}|{_NUMBER}))*")


class _Entry(SchemeFields, extra="forbid"):
    @pydantic.field_validator("bits", "group_size", "act_bits", mode="before")
    @classmethod
    def _no_flag(cls, value: object) -> object:
        if isinstance(value, bool):  # It would count as 0 or 1.
            raise ValueError("give a whole number")
        return value


class _File(_Entry):
    format: str
    format_version: int
    bits: Annotated[int, pydantic.Field(ge=1, le=16)]
    target: Lowered = "autoround"
    rounding: Lowered = "rtn"
    fuse: bool = True
    tensor_parallel: pydantic.PositiveInt = 1
    runtime: Lowered | None = None
    matching: Lowered = OWN_MATCHING
    block_name_to_quantize: str | list[str] = ""
    context: Context = Context()
    extra_config: dict[str, _Entry] = {}  # noqa: RUF012 (pydantic copies defaults)
    provenance: dict[str, Any] = {}  # noqa: RUF012


@dataclass(frozen=True, repr=False)
class Recipe(HtmlRepr):
    """Which scheme each layer gets. Made by `search`, or by `Recipe.load` from a file or a preset's name.

    `.provenance` is a dict of how it was made: the model and its Hub commit, the calibration, the menu, `bytes`,
    `bpw` (bits per weight), and `predicted_kl` and `measured_kl` in nats per token.
    """

    layer_map: LayerMap
    target: str = "autoround"
    rounding: str = RTN.name
    fuse: bool = True
    tensor_parallel: int = 1
    provenance: Mapping[str, Any] = field(default_factory=dict)  # As it is saved. `facts` is its typed form.
    # The Sensitivity that it was searched on, for rounding and evaluation in the same process. It is not saved.
    analysis: Any = field(default=None, compare=False)
    runtime: str | None = None  # The one runtime that it was asked for, if not for all of its target's.

    @cached_property
    def facts(self) -> Provenance:
        return validated(Provenance, self.provenance, "The recipe's provenance")

    @property
    def head_option(self) -> bool | None:
        """The `head=` with which it was searched, or None if the default gives the same."""
        if not self.configured_target.rules.packs_head:
            return self.facts.head or None
        is_kept = any(name.rpartition(".")[2] in HEADS for name in self.layer_map.context.kept)
        return False if is_kept and self.facts.head is False else None

    @property
    def capability(self) -> float:
        """The compute capability of the oldest GPU to serve."""
        return (self.facts.capability or OLDEST) if target_named(self.target).serves_vllm else OLDEST

    @property
    def configured_target(self) -> Target:
        """The recipe's target, with rules for the runtime and the GPUs that it is to serve."""
        return target_named(self.target).with_capability(self.capability).for_runtime(self.runtime)

    @property
    def identity(self) -> str:
        return digest(self.to_json())

    def __getstate__(self) -> dict[str, Any]:
        """Copies are as small as the file, and like it they find their analysis in the cache."""
        return vars(self) | {"analysis": None}

    @classmethod
    def load(cls, source: "Recipe | PathLike | Mapping[str, Any]") -> "Recipe":
        """Read a recipe.

        Args:
            source: Our recipe's file, another tool's config as a file or a dict, the folder or Hub id of a
                checkpoint, a GGUF file, or a preset's name.

        Raises:
            WorkbenchError: If it is none of those, is damaged, or has a newer format version.

        Example:
            >>> wb.Recipe.load("w4a16").rounding
            'rtn'
        """
        if isinstance(source, Recipe):
            return source
        if isinstance(source, Mapping):
            return cls._given(source, "The config")
        path, preset = (
            as_path(source, "a recipe, its file, a config or a preset's name"),
            str(source).strip().lower().replace("-", "_"),
        )
        if preset in PRESETS and not path.is_file():
            return cls(PRESETS[preset], provenance=Provenance(preset=preset).to_json())
        if not (path / RECIPE_FILE).is_file() and (config := config_in_weights(path)):
            return cls.from_json(config, path)
        if names_repository(source):
            checkpoint = open_repository(source)
            if RECIPE_FILE not in checkpoint.files:
                return cls.from_checkpoint(checkpoint)
            path = checkpoint.fetch(RECIPE_FILE)
        if not path.exists():
            raise WorkbenchError(f"{path} is neither a file nor a preset. The presets are {', '.join(PRESETS)}.")
        return cls._given(read_config(path), path)

    @classmethod
    def _given(cls, data: Mapping[str, Any], origin: object) -> "Recipe":
        """Read a recipe or a config, and name the settings of another tool's that no recipe can hold."""
        recipe = cls.from_json(data, origin)
        if "format_version" not in data and (keys := unread_settings(recipe.target, data)):
            warn(f"{origin} has settings that are left out, since we take only each layer's scheme: {brief(keys)}.")
        return recipe

    @classmethod
    def from_checkpoint(cls, checkpoint: Repository) -> "Recipe":
        """The map that a checkpoint's loader would go by."""
        recipe = cls.from_json(checkpoint_config(checkpoint), checkpoint.name)
        target = target_named(recipe.target)
        if not target.codec.container.is_in(checkpoint):
            return recipe
        return recipe.completed(target.codec.container.open(checkpoint))

    def completed(self, files: TensorFiles) -> "Recipe":
        """Return the recipe with what a loader infers from the checkpoint's tensors."""
        return replace(self, layer_map=target_named(self.target).config.completed(self.layer_map, files.tensors))

    @classmethod
    def from_json(cls, data: Mapping[str, Any], origin: object) -> "Recipe":
        if not str(data.get("format")).startswith("workbench-"):
            if own := [key for key in _OWN_KEYS if key in data]:
                raise WorkbenchError(
                    f"{origin} has the key {own[0]!r}, which only our recipes have. "
                    f'Add "format": "{FORMAT}" and "format_version": 1, or remove that key.'
                )
            target = target_of(data, origin)
            layer_map = target.config.read(data, origin)
            _require_data_types(layer_map, origin)
            layer_map = layer_map.with_context(shapes=shapes_in(data) or layer_map.context.shapes)
            return cls(layer_map, target.name, provenance=Provenance(imported_from=target.name).to_json())
        require_format(data, FORMAT, FORMAT_VERSION, origin)
        file = validated(_File, data, origin)
        default = file.scheme(Scheme(4, 128))
        entries = {key: entry.scheme(default) for key, entry in file.extra_config.items()}
        custom = {own.data_type.lower(): own for own in stored_schemes(file.context.custom)}
        default, *schemes = (custom.get(own.data_type, own) for own in (default, *entries.values()))
        entries = dict(zip(entries, schemes, strict=True))
        matching = file.matching if file.matching == OWN_MATCHING else target_named(file.matching).name
        layer_map = LayerMap(default, entries, prefix_list(file.block_name_to_quantize), matching, file.context)
        _require_data_types(layer_map, origin)
        target_name, rounding = target_named(file.target).name, rounding_named(file.rounding).name
        facts = validated(Provenance, file.provenance, f"{origin}: provenance")
        # Numbers may have been typed as strings. Everything else stays as it was written.
        typed = facts.model_dump(include=_NUMERIC, exclude_none=True)
        provenance = {key: typed.get(key, value) for key, value in file.provenance.items() if value is not None}
        runtime = target_named(target_name).for_runtime(file.runtime).rules.runtime
        return cls(layer_map, target_name, rounding, file.fuse, file.tensor_parallel, provenance, runtime=runtime)

    def to_json(self) -> dict[str, Any]:
        default, context = self.layer_map.default, self.layer_map.context
        # The oldest version that holds it, so that an earlier release opens what it can read rightly.
        version = 3 if context.untied or context.fp8_cache else 2 if context.aliases else 1
        version = 4 if self.runtime or not target_named(self.target).rules.written else version
        return {
            "format": FORMAT,
            "format_version": version,
            "target": self.target,
            **({"runtime": self.runtime} if self.runtime else {}),
            "rounding": self.rounding,
            "fuse": self.fuse,
            "tensor_parallel": self.tensor_parallel,
            "provenance": dict(self.provenance),
            **default._asdict(),
            "matching": self.layer_map.matching,
            "block_name_to_quantize": list(self.layer_map.prefixes),
            "context": self.layer_map.context.model_dump(exclude_defaults=True),
            "extra_config": {key: scheme.to_json(default) for key, scheme in self.layer_map.entries.items()},
        }

    def save(self, path: PathLike) -> Path:
        """Write JSON with one line per layer, so that two recipes diff well.

        Args:
            path: The file to write. It appears whole or not at all.

        Raises:
            WorkbenchError: If `path` cannot be written.

        Example:
            >>> wb.Recipe.load(found.recipe.save("out/recipe.json")) == found.recipe
            True
        """
        data = self.to_json()
        lines = [f"\n    {json.dumps(key)}: {json.dumps(value)}" for key, value in data.pop("extra_config").items()]
        opening = strict_json(data, indent=2).removesuffix("\n}")
        write_text(as_path(path), f'{opening},\n  "extra_config": {{{",".join(lines)}\n  }}\n}}\n')
        return as_path(path)

    @with_shared_options
    def export(
        self,
        target: str | None = None,
        *,
        model: ModelLike | None = None,
        tokenizer: Any = None,
        capability: Capability | None = None,
        runtime: str | None = None,
        repair: bool = False,
    ) -> Config:
        """The target's own config: a dict, or for gguf the text of the type file.

        Args:
            target: By default the recipe's own. For another, each change is given as a warning, with its cost.
            model: The model, in any form that `analyze` takes. Needed only if the recipe does not hold its shapes.

        Raises:
            WorkbenchError: If the model is needed and not given, or fused modules disagree without `repair`.

        Example:
            >>> found.recipe.export()["quant_method"]
            'auto-round'
        """
        recipe = self.changed(target=target, capability=capability, runtime=runtime)
        chosen, context = target_named(recipe.target), recipe.layer_map.context
        chosen.require_written()
        if context.untied and not context.made_for:
            warn("This recipe unties the head. Set tie_word_embeddings to false in the model that the config is for.")
        if model is None and not repair and recipe._exports_verbatim():
            for finding in recipe.configured_target.rules.name_findings(recipe.layer_map):
                raise WorkbenchError(f"{finding.modules}: {finding.problem} {finding.remedy}")
            return chosen.config.export(recipe.layer_map)
        fitted = recipe.fitted(recipe._required_layout(model), repair=repair)
        require_read_rightly(fitted.target, fitted.layout, fitted.assignment)
        return chosen.config.export_for(fitted.layout, fitted.assignment)

    @with_shared_options
    def size(self, model: ModelLike | None = None, *, tokenizer: Any = None, repair: bool = False) -> Size:
        """The `.bytes` and bits per weight (`.bpw`) under the recipe's target.

        Args:
            model: The model, in any form that `analyze` takes. Without it, the size is of the text decoder alone.

        Raises:
            WorkbenchError: If the model is needed and not given, or fused modules disagree without `repair`.

        Example:
            >>> found.recipe.size(model) == found.size
            True
        """
        codec = self.configured_target.codec
        if model is None or not self.configured_target.takes_template:
            return self.fitted(self._required_layout(model), repair=repair).size
        source = open_source(model)
        files = side_files_of(source, tokenizer)
        layout = source.layout
        try:
            layout = codec.completed(layout, Origin(source, files))
        except WorkbenchError as error:
            warn(f"The size is an estimate. {error}")
        return self.fitted(layout, repair=repair).size

    @with_shared_options
    def to_frame(self, model: ModelLike | None = None) -> "pd.DataFrame":
        """One row for each layer, with its `scheme`, `bits`, `group_size` and `bytes`, and the recipe's settings.

        Args:
            model: The model, in any form that `analyze` takes. A recipe that was searched here needs none.

        Raises:
            WorkbenchError: If the model is needed and not given, or fused modules disagree.

        Example:
            >>> set(found.recipe.to_frame()["bits"]) <= {4, 8, 16}
            True
        """
        known = model is None and self.analysis is not None
        fitted = self.fitted(self.analysis.layout if known else self._required_layout(model))
        layers, sizer = fitted.layout.layers, Sizer(fitted.layout, fitted.target)
        schemes = [fitted.assignment.get(layer.name, FULL) for layer in layers]
        return layer_frame(layers).assign(
            scheme=[scheme.label for scheme in schemes],
            bits=[scheme.bits for scheme in schemes],
            group_size=[scheme.group_size for scheme in schemes],
            bytes=[sizer.bytes([layer], scheme) for layer, scheme in zip(layers, schemes, strict=True)],
            **self.settings,
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The columns by which tables tell this recipe's rows from those of others."""
        budget = None if self.facts.budget is None else str(self.facts.budget)
        own = {"target": self.target, "rounding": self.rounding, "budget": budget, "trials": self.facts.trials}
        return self.facts.settings | own

    def _required_layout(self, model: ModelLike | None) -> Layout:
        if (layout := self.layout_for(model)) is None:
            raise WorkbenchError(Wording("This depends on the model's names and shapes. Pass {model}."))
        return layout

    def _exports_verbatim(self) -> bool:
        """Whether the keys can go into the target's config as they are, unfitted."""
        layer_map, target = self.layer_map, self.configured_target
        if layer_map.matching == target.name:
            return self.tensor_parallel == 1
        if not layer_map.is_explicit or layer_map.context.made_for or layer_map.context.shapes:
            return False
        split = target.rules.fuses and self.fuse and vllm.split_modules(layer_map.entries)
        return not split and all(target.rules.holds(scheme) for scheme in set(layer_map.entries.values()) - {FULL})

    def changed(
        self,
        *,
        target: str | None = None,
        rounding: str | None = None,
        fuse: bool | None = None,
        tensor_parallel: int | None = None,
        capability: Capability | None = None,
        runtime: str | None = None,
    ) -> "Recipe":
        """A copy with the given settings in place of the recorded ones."""
        if tensor_parallel is not None:
            require_tensor_parallel(tensor_parallel)
        target, rounding = target_named(target or self.target).name, rounding_named(rounding or self.rounding).name
        target_named(target).with_custom([scheme for scheme in self.layer_map.entries.values() if scheme.custom])
        if runtime is None and self.runtime in target_named(target).rules.runtimes:
            runtime = self.runtime
        runtime = target_named(target).for_runtime(runtime).rules.runtime
        same = (target, rounding) == (self.target, self.rounding)
        made_for = self.layer_map.context.made_for or self.target
        context = {"made_for": "" if made_for == target else made_for}
        provenance = self.provenance if same else without(self.provenance, *FIGURES)
        floor = (
            self.capability if capability is None else target_named(target).with_capability(capability).rules.capability
        )
        if floor != self.capability:
            provenance = without(provenance, "capability") | ({} if floor == OLDEST else {"capability": floor})
        if tensor_parallel not in (None, self.tensor_parallel) or floor < self.capability:
            context["keys"] = ""  # The schemes have to be fitted again.
        return replace(
            self,
            layer_map=self.layer_map.with_context(**context),
            target=target,
            rounding=rounding,
            provenance=provenance,
            fuse=self.fuse if fuse is None else fuse,
            tensor_parallel=tensor_parallel or self.tensor_parallel,
            runtime=runtime,
        )

    def as_written(self, layout: Layout) -> Layout:
        """A source's layout with the recipe's untied head and FP8 cache, as far as its target has them."""
        context, rules = self.layer_map.context, self.configured_target.rules
        cache = sorted(set(context.fp8_cache) & attention_modules(layout).keys()) if context.fp8_cache else []
        untie = context.untied and (not context.made_for or rules.unties(layout))
        return as_written(layout, untie, tuple(cache) if rules.fp8_cache else ())

    def resolved(self, layout: Layout) -> Resolution:
        if self.layer_map.context.untied and layout.tied:  # One table has to serve as both, so it takes the wider.
            schemes, unmatched = self.resolved(untied_layout(layout))
            table = next(layer.name for layer in layout.layers if layer.is_input_embedding)
            schemes[table] = max(schemes[table], schemes.pop(HEAD))
            return Resolution(schemes, unmatched)
        if self.layer_map.matching == OWN_MATCHING:
            return resolve_own(self.layer_map, layout)
        return target_named(self.layer_map.matching).config.resolve(self.layer_map, layout)

    def requested(self, layout: Layout) -> dict[str, Scheme]:
        """Every layer's scheme as the keys give it, before any rule of the target is applied."""
        schemes, (notes, mistake) = self.resolved(layout)
        if mistake:
            raise mistake
        for note in notes:
            warn(note)
        return schemes

    def layout_for(self, model: ModelLike | None) -> Layout | None:
        """The model's layers; without a model, those that the recipe's own copy of config.json gives, if any."""
        return layout_from(self.layer_map.context.shapes) if model is None else open_source(model).layout

    def fitted(self, layout: Layout, *, repair: bool = False) -> Fitted:
        """What will be written for this model. Each change is given as a warning."""
        layout = self.as_written(layout)
        requested, prefixes = self.requested(layout), self.layer_map.prefixes
        if prefixes and not any(name.startswith(tuple(map(layout.full_name, prefixes))) for name in requested):
            raise WorkbenchError(
                f"The recipe is for layers under {', '.join(prefixes)}, and {layout.name} has its blocks under "
                f"{layout.prefix}. Use a recipe made for this architecture."
            )
        if self.facts.architecture not in (None, layout.architecture):
            warn(f"The recipe was made for other layer shapes than those of {layout.name}. Search again.")
        context = self.layer_map.context
        origin = target_named(context.made_for or self.target)
        rules: dict[str, Any] = {"fuse": self.fuse, "tensor_parallel": self.tensor_parallel, "repair": repair}
        fitted = fit(requested, layout, self.configured_target, origin=origin, **rules)
        for change in fitted.changes:
            warn(str(change))
        if any(change.given == FP8_STATIC and not change.requested.calibrated for change in fitted.changes):
            warn(
                "FP8 static has input scales, so writing it runs the model on text. With --capability 8.9, dense "
                "layers take FP8 per row, which needs none."
            )
        if context.made_for and not self.facts.preset:
            warn(conversion_cost(requested, origin, fitted))
        if lost := sorted(set(context.fp8_cache) - set(layout.fp8_cache)):
            warn(f"The KV cache of {len(lost)} blocks stays at 16 bits: the runtime or this model has none in FP8.")
        if context.kv_cache:
            warn("The config also quantizes the KV cache, which we do not calibrate. That setting is left out.")
        return fitted

    def __repr__(self) -> str:
        by_scheme: dict[Scheme, list[str]] = {}
        for key, scheme in self.layer_map.entries.items():
            exact = re.fullmatch(r"\^((?:\w|\\\.)+)\$", key)  # Without the escapes, names fold into ranges.
            by_scheme.setdefault(scheme, []).append(exact[1].replace("\\", "") if exact else key)
        only = f" in {RUNTIMES[self.runtime]}" if self.runtime else ""
        lines = [f"Recipe for {self.target}{only}, {self.rounding} rounding, default {self.layer_map.default.label}"]
        for scheme in sorted(by_scheme.keys() - {self.layer_map.default}):
            lines += [f"  {scheme.label:<12} {names}" for names in ranges(by_scheme[scheme])]
        if blocks := self.layer_map.context.fp8_cache:
            lines.append(f"  {'FP8 cache':<12} {', '.join(ranges(f'blocks.{block}' for block in blocks))}")
        return "\n".join(lines)


def _require_data_types(layer_map: LayerMap, origin: object) -> None:
    """A target converts a data type that it cannot hold, so a misspelt one must not pass."""
    for name in sorted({scheme.data_type for scheme in (layer_map.default, *layer_map.entries.values())}):
        if not (isinstance(name, CustomType) or _JOINED.fullmatch(name) or scheme_of(name)):
            nearest = difflib.get_close_matches(name, _DATA_TYPES, 1)
            raise WorkbenchError(
                f"{origin} has the unknown data_type {name!r}. Use {', '.join(_DATA_TYPES[:4])} or a GGUF type such as "
                f"q4_k.{f' Did you mean {nearest[0]}?' if nearest else ''}"
            )


# The `vllm serve` line of a recipe. No config holds which blocks have an FP8 cache, so the command has to.


def serve_options(recipe: Recipe, layout: Layout) -> str:
    """Each with a space before it."""
    words: list[object] = ["--tensor-parallel-size", recipe.tensor_parallel] if recipe.tensor_parallel > 1 else []
    if context := recipe.facts.context:  # A cache that is longer than the model reads holds several sequences.
        words += ["--max-model-len", min(context, layout.count("max_position_embeddings", default=context))]
    if fp8 := recipe.as_written(layout).fp8_cache:
        skipped = [block for block in range(layout.blocks) if block not in fp8]
        words += ["--kv-cache-dtype", "fp8", *(["--kv-cache-dtype-skip-layers", *skipped] if skipped else [])]
    return "".join(f" {word}" for word in words)


def why_not_served(recipe: Recipe, layout: Layout) -> str | None:
    """Return why nobody should be shown a command for vLLM. `layout` is the source's."""
    rules, layout = recipe.configured_target.rules, recipe.as_written(layout)
    if reason := rules.why_not_in_vllm(layout):
        return reason
    if recipe.runtime == TRANSFORMERS:
        return "It was written for transformers alone."
    schemes = recipe.resolved(layout).schemes
    if not recipe.fuse and vllm.split_modules(schemes):
        return "The members of its fused modules have different schemes."
    packed = ((layout.by_name[name], scheme) for name, scheme in schemes.items() if scheme.quantized)
    reasons = (rules.why_not_runnable(*pair, layout, recipe.tensor_parallel) for pair in packed)
    return next((f"It fails on some or all GPUs, since {reason}." for reason in reasons if reason), None)


def serve_line(recipe: Recipe, layout: Layout, place: str = "CHECKPOINT") -> str | None:
    """Return the command for a recipe that was made for a machine. `place` is already quoted for a shell."""
    needed = recipe.configured_target.rules.fp8_cache and (recipe.facts.context or recipe.layer_map.context.fp8_cache)
    if not needed or why_not_served(recipe, layout):
        return None
    return f"vllm serve {place}{serve_options(recipe, layout)}"
