"""A per-layer map of schemes, before it meets a model."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import pydantic

from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import WorkbenchError, warn
from workbench.names import Matcher, brief, is_plain, no_match_error, path_matcher
from workbench.schemes.scheme import FULL, Assignment, Scheme

OWN_MATCHING = "workbench"
MAX_PATTERNS = 10_000

Model = TypeVar("Model", bound=pydantic.BaseModel)


@dataclass(frozen=True)
class LayerMap:
    default: Scheme
    entries: Mapping[str, Scheme] = field(default_factory=dict)
    prefixes: tuple[str, ...] = ()  # Where the default applies. Empty: the decoder blocks.
    matching: str = OWN_MATCHING  # Whose rules read the keys: ours, or a target's name.

    @classmethod
    def explicit(cls, layout: Layout, assignment: Assignment) -> "LayerMap":
        """Name every Linear of the decoder and every quantized layer; equal experts share one key."""
        entries: dict[str, Scheme] = {}
        weights: Counter[Scheme] = Counter()
        uniform = {
            module
            for module, members in layout.fused.items()
            if members[0].expert is not None and len({assignment.get(m.name) for m in members}) == 1
        }
        for layer in layout.layers:
            scheme = assignment.get(layer.name, FULL)
            if scheme.quantized:
                weights[scheme] += layer.weights
            if scheme.quantized or layer.name.startswith(layout.prefix):
                entries[layer.fused if layer.fused and layer.fused in uniform else layer.name] = scheme
        default = weights.most_common(1)[0][0] if weights else Scheme(8, 64)
        return cls(default, entries, (layout.prefix,))

    def inexact(self, layout: Layout) -> dict[str, Scheme]:
        """The entries that name neither a layer nor an expert container."""
        exact = layout.by_name.keys() | {layer.container for layer in layout.layers}
        return {key: scheme for key, scheme in self.entries.items() if key not in exact}

    def covers(self, layer: Layer) -> bool:
        """Whether a layer that no key matches takes the default."""
        return layer.in_stack and (not self.prefixes or layer.name.startswith(self.prefixes))


def selected(pattern: str, layout: Layout) -> list[Layer]:
    """The layers that one of our patterns means.

    If it matches any of the decoder's Linears it means those alone: `layers.3` is not that block's router, and
    `q_proj` does not reach into a vision tower.
    """
    matches = path_matcher(pattern)
    found = [layer for layer in layout.layers if matches(layer.name)]
    return [layer for layer in found if layer.in_stack] or found


def resolve_own(layer_map: LayerMap, layout: Layout) -> dict[str, Scheme]:
    """Our rules: a layer's full name, then its expert container, then the first matching pattern."""
    entries = layer_map.entries
    patterns = Patterns(layer_map.inexact(layout), path_matcher)
    by_pattern: dict[str, Scheme] = {}
    for key, scheme in reversed(layer_map.inexact(layout).items()):
        by_pattern |= dict.fromkeys((layer.name for layer in selected(key, layout)), scheme)
    found = {}
    for layer in layout.layers:
        named = entries.get(layer.name) or entries.get(layer.container or "") or by_pattern.get(layer.name)
        found[layer.name] = named or (layer_map.default if layer_map.covers(layer) else FULL)
    patterns.report_unused(layout, is_plain)
    return found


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

    def report_unused(self, layout: Layout, plain: Callable[[str], bool]) -> None:
        """A plain name that matches nothing is a mistake; a pattern may be meant for another model."""
        modules = [layout.full_name(name).rpartition(".")[0] for name in layout.dropped]
        modules += [layout.full_name(tensor.name).rpartition(".")[0] for tensor in layout.others]
        modules += ["lm_head"] * layout.tied
        left_alone, idle = [], []
        for key, matches in self._unused.items():
            if any(map(matches, layout.by_name)):
                continue  # Shadowed by an earlier key.
            if any(map(matches, modules)) or key.endswith("rotary_emb"):
                left_alone.append(key)
            elif plain(key):
                raise no_match_error(key, layout.by_name)
            else:
                idle.append(key)
        if left_alone:
            warn(f"Keys that name no Linear of their own are ignored: {brief(left_alone)}.")
        if idle:
            warn(f"Patterns that match no layer are ignored: {brief(idle)}.")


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
