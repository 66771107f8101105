"""A per-layer map of schemes, before it meets a model."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple, TypeVar

import pydantic

from workbench.checkpoint.families import FUSED, TOWER_WORDS
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.placement import aliases_of, placement_of
from workbench.checkpoint.recognise import is_tower, shapes_of
from workbench.errors import WorkbenchError
from workbench.schemes.custom import definitions
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.targets.vllm import vllm_aliases
from workbench.util.files import digest
from workbench.util.names import Matcher, brief, is_plain, no_match_error, path_matcher

OWN_MATCHING = "workbench"
MAX_PATTERNS = 10_000

Model = TypeVar("Model", bound=pydantic.BaseModel)


class Context(pydantic.BaseModel, frozen=True, extra="forbid"):
    """What a map must know besides its keys to be exported without its model."""

    model_type: str = ""
    shapes: dict[str, Any] = {}  # The part of config.json that gives every layer's shape.
    kept: list[str] = []  # Modules outside the blocks that stay at 16 bits. Towers are globs.
    keys: str = ""  # A digest of the keys, while they name every layer in full.
    made_for: str = ""  # The target whose schemes these are, if the recipe now names another.
    kv_cache: str | dict[str, Any] = ""  # As an imported config states them, as are the next two.
    packing: str = ""
    written_as_16_bits: list[str] = []
    aliases: dict[str, str] = {}  # Other names under which runtimes look up a key. See `all_aliases`.
    untied: bool = False  # As in a Layout, as is the next.
    fp8_cache: list[pydantic.NonNegativeInt] = []
    custom: dict[str, dict[str, Any]] = {}  # The definition of each custom scheme, by its data_type.


@dataclass(frozen=True)
class LayerMap:
    default: Scheme
    entries: Mapping[str, Scheme] = field(default_factory=dict)
    prefixes: tuple[str, ...] = ()  # Where the default applies. Empty: the decoder blocks.
    matching: str = OWN_MATCHING  # Whose rules read the keys: ours, or a target's name.
    context: Context = field(default_factory=Context)

    @classmethod
    def explicit(cls, layout: Layout, assignment: Assignment) -> "LayerMap":
        """Name every Linear of the decoder and every quantized layer; equal experts share one key."""
        entries: dict[str, Scheme] = {}
        weights: Counter[Scheme] = Counter()
        kept: dict[str, None] = {}
        shared = _shared_keys(layout, assignment)
        for layer in layout.layers:
            scheme, key = assignment.get(layer.name, FULL), shared.get(layer.name, layer.name)
            if scheme.quantized:
                weights[scheme] += layer.weights
            if scheme.quantized or layer.name.startswith(layout.prefix):
                entries[key] = scheme
            else:
                kept[_tower_glob(key) if layer.kind == "tower" else key] = None
        if "vision_config" in layout.config and not any(map(is_tower, kept)):  # A layout from a config has no towers.
            kept |= dict.fromkeys(f"*{word}*" for word in TOWER_WORDS)
        default = weights.most_common(1)[0][0] if weights else Scheme(8, 64)
        shapes = shapes_of(layout) or {}
        context = Context(
            model_type=layout.model_type,
            shapes=shapes | {"tie_word_embeddings": True} if shapes and layout.untied else shapes,  # The source's.
            kept=list(kept),
            untied=layout.untied,
            fp8_cache=list(layout.fp8_cache),
            custom=definitions(weights),
            keys=digest(sorted(entries)),
            aliases={
                a: name for a, name in all_aliases(layout).items() if name in entries or name in ("", layout.prefix)
            },
        )
        return cls(default, entries, (layout.prefix,), context=context)

    @property
    def is_explicit(self) -> bool:
        """Whether the keys are still those that `explicit` made, which mean the same under any tool's rules."""
        return self.matching == OWN_MATCHING and self.context.keys == digest(sorted(self.entries))

    def with_context(self, **facts: Any) -> "LayerMap":
        return replace(self, context=self.context.model_copy(update=facts))

    def with_aliases(self) -> "LayerMap":
        """An explicit map with each key also under every other name that a runtime looks it up by."""
        aliases = self.context.aliases
        more = {alias: self.entries.get(name, FULL) for alias, name in aliases.items() if name not in self.prefixes}
        prefixes = (*self.prefixes, *(alias for alias, name in aliases.items() if name in self.prefixes))
        return replace(self, entries={**self.entries, **more}, prefixes=prefixes)

    def under_our_names(self, layout: Layout) -> "LayerMap":
        """An imported map with the names that transformers has in memory turned into the layout's."""
        placement, aliases = placement_of(layout), all_aliases(layout)
        ours = placement.all_spellings if placement else {}
        repeated = fused_entries(self.entries)
        known = {
            layout.full_name(key): scheme
            for key, scheme in self.entries.items()
            if key not in ours and key not in aliases and repeated.get(key) != scheme
        }
        entries = known | {ours[key]: scheme for key, scheme in self.entries.items() if key in ours}
        prefixes = dict.fromkeys(ours.get(prefix) or layout.full_name(prefix) for prefix in self.prefixes)
        return replace(self, entries=entries, prefixes=tuple(prefixes))

    def inexact(self, layout: Layout) -> dict[str, Scheme]:
        """The entries that name neither a layer nor an expert container."""
        exact = layout.by_name.keys() | {layer.container for layer in layout.layers}
        return {key: scheme for key, scheme in self.entries.items() if key not in exact}

    def by_module(self) -> dict[str, Scheme]:
        """An explicit map under plain module names, without towers. Expert 0 stands for all of its block."""
        modules = dict.fromkeys((name for name in self.context.kept if not is_tower(name)), FULL)
        for key, scheme in self.entries.items():
            names = [f"{key}.*.{p}_proj" for p in ("gate", "up", "down")] if key.endswith(".experts") else [key]
            modules |= {name.replace(".*.", ".0."): scheme for name in names}
        return modules

    def covers(self, layer: Layer) -> bool:
        """Whether a layer that no key matches takes the default."""
        return layer.in_decoder and (not self.prefixes or layer.name.startswith(self.prefixes))


def all_aliases(layout: Layout) -> dict[str, str]:
    return aliases_of(layout) | vllm_aliases(layout)


def fused_entries(entries: Mapping[str, Scheme]) -> dict[str, Scheme]:
    """Return the scheme of each `qkv_proj` and `gate_up_proj` whose members all have a key, with that one scheme."""
    found = {}
    for key, scheme in entries.items():
        parent, _, leaf = key.rpartition(".")
        for module, members in FUSED[:2]:
            is_first = leaf == members[0] and ".experts." not in key
            if is_first and all(entries.get(f"{parent}.{member}") == scheme for member in members):
                found[f"{parent}.{module}"] = scheme
    return found


def _shared_keys(layout: Layout, assignment: Assignment) -> dict[str, str]:
    """Return, for experts that agree, their container; else for those that agree in a projection, its pattern."""
    keys: dict[str, str] = {}
    for container, members in layout.fused.items():
        if members[0].expert is None:
            continue
        groups: dict[str, list[Layer]] = {container: members}
        if len({assignment.get(layer.name) for layer in members}) > 1:
            groups = {}
            for layer in members:
                groups.setdefault(layer.projection or "", []).append(layer)
        for key, layers in groups.items():
            if len({assignment.get(layer.name) for layer in layers}) == 1:
                keys |= dict.fromkeys((layer.name for layer in layers), key)
    return keys


def _tower_glob(name: str) -> str:
    parts = name.split(".")
    return ".".join(parts[: 1 + next(i for i, part in enumerate(parts) if is_tower(part))]) + "*"


class Unmatched(NamedTuple):
    """What is to be said of keys that decide no layer."""

    notes: Sequence[str] = ()
    mistake: WorkbenchError | None = None


class Resolution(NamedTuple):
    schemes: dict[str, Scheme]  # Of every layer.
    unmatched: Unmatched


def selected(pattern: str, layout: Layout) -> list[Layer]:
    """The layers that one of our patterns means.

    If it matches any of the decoder's Linears it means those alone: `layers.3` is not that block's router, and
    `q_proj` does not reach into a vision tower.
    """
    matches = path_matcher(pattern)
    found = [layer for layer in layout.layers if matches(layer.name)]
    return [layer for layer in found if layer.in_decoder] or found


def resolve_own(layer_map: LayerMap, layout: Layout) -> Resolution:
    """Our rules: a layer's full name, its projection in all experts, its container, the first matching pattern."""
    entries, projections = layer_map.entries, {layer.projection for layer in layout.layers}
    inexact = {key: scheme for key, scheme in layer_map.inexact(layout).items() if key not in projections}
    patterns = Patterns(inexact, path_matcher)
    by_pattern: dict[str, Scheme] = {}
    for key, scheme in reversed(inexact.items()):
        by_pattern |= dict.fromkeys((layer.name for layer in selected(key, layout)), scheme)
    found = {}
    for layer in layout.layers:
        named = entries.get(layer.name) or entries.get(layer.projection or "") or entries.get(layer.container or "")
        found[layer.name] = (
            named or by_pattern.get(layer.name) or (layer_map.default if layer_map.covers(layer) else FULL)
        )
    return Resolution(found, patterns.unmatched(layout, is_plain))


class Patterns:
    """Ordered keys that are not exact names. The first match wins."""

    def __init__(self, entries: Mapping[str, Scheme], compile_key: Callable[[str], Matcher]) -> None:
        if len(entries) > MAX_PATTERNS:
            raise WorkbenchError(
                f"{len(entries):,} keys name no layer of this model, such as {next(iter(entries))!r}, and "
                f"at most {MAX_PATTERNS:,} can be patterns. Check that the recipe is for this model."
            )
        self._entries = entries
        self._matchers = {key: compile_key(key) for key in entries}
        self._unused = dict(self._matchers)

    def first_key(self, name: str) -> str | None:
        for key, matches in self._matchers.items():
            if matches(name):
                self._unused.pop(key, None)
                return key
        return None

    def first(self, name: str) -> Scheme | None:
        key = self.first_key(name)
        return None if key is None else self._entries[key]

    def unmatched(self, layout: Layout, plain: Callable[[str], bool]) -> Unmatched:
        """A plain name that matches nothing is a mistake; a pattern may be meant for another model."""
        tensors = [layout.full_name(name) for name in (*layout.dropped, *(tensor.name for tensor in layout.others))]
        # A parameter that is no module's weight, such as a learned scale, is named in full.
        modules = [*(name.rpartition(".")[0] for name in tensors), *(x for x in tensors if not x.endswith(".weight"))]
        if layout.tied:
            modules.append("lm_head")
        left_alone, idle = [], []
        for key, matches in self._unused.items():
            if any(map(matches, layout.by_name)):
                continue  # Shadowed by an earlier key.
            if any(map(matches, modules)) or key.endswith("rotary_emb"):
                left_alone.append(key)
            elif plain(key):
                return Unmatched(mistake=no_match_error(key, layout.by_name))
            else:
                idle.append(key)
        ignored = {"Keys that name no Linear of their own": left_alone, "Patterns that match no layer": idle}
        return Unmatched([f"{kind} are ignored: {brief(keys)}." for kind, keys in ignored.items() if keys])


Lowered = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, to_lower=True)]


class SchemeFields(pydantic.BaseModel):
    """A scheme as files write it: what is absent or null is inherited."""

    bits: Annotated[int, pydantic.Field(ge=1, le=32)] | None = None
    group_size: Annotated[int, pydantic.Field(ge=-1, le=2**20)] | None = None
    data_type: Lowered | None = None
    sym: bool | None = None
    act_bits: Annotated[int, pydantic.Field(ge=1, le=32)] | None = None

    def scheme(self, inherited: Scheme) -> Scheme:
        given = {k: v for k in Scheme._fields if (v := getattr(self, k)) is not None}
        if given.get("bits", inherited.bits) >= 16:
            return FULL
        scheme = (inherited if inherited.quantized else Scheme(4, 128))._replace(**given)
        return scheme._replace(group_size=scheme.group_size or -1, act_bits=min(scheme.act_bits, 16))


def validated(model: type[Model], data: Mapping[str, Any], origin: object) -> Model:
    try:
        return model.model_validate({key: value for key, value in data.items() if value is not None})
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = " > ".join(map(str, first["loc"]))
        raise WorkbenchError(f"{origin}: {place}: {first['msg']}. Correct that field.") from None


def prefix_list(value: str | Iterable[str | list[str]] | None) -> tuple[str, ...]:
    """`block_name_to_quantize` in any of its forms."""
    items = value.split(",") if isinstance(value, str) else value or ()
    flat = (name for item in items for name in ([item] if isinstance(item, str) else item))
    return tuple(name.strip() for name in flat if name.strip())
