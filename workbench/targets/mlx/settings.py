"""A model's settings as MLX reads them: the keys that it needs, and those that it passes over in silence."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from workbench.checkpoint.config import omitted_defaults, parsed_defaults
from workbench.checkpoint.layout import Layout
from workbench.targets.config_format import plain_config
from workbench.targets.mlx.families import Family, Settings, Values, family_of

# Dynamic scaling changes nothing within the declared context, and text has the same position on each axis of mrope.
_PLAIN_ROPES = ("default", "dynamic", "mrope")


def readable_config(layout: Layout) -> dict[str, Any]:
    """Add transformers' defaults, and the older spellings that MLX reads. It would silently take its own."""
    config, family = plain_config(layout), family_of(layout.model_type)
    nested = config.get("text_config")
    text = _with_older_keys((nested if isinstance(nested, dict) else config) | omitted_defaults(config), layout)
    if window := ignored_window(layout):  # Declare only the context in which MLX computes what the source does.
        text, config = (section | {"max_position_embeddings": window} for section in (text, config))
    if isinstance(nested, dict):
        outer = text if family.flat else {key: text[key] for key in ("vocab_size",) if key in text}
        config = outer | config | {"text_config": text}
    else:
        config = text
    return _with_tower_settings(config, layout) if takes_images(layout) else config


def takes_images(layout: Layout) -> bool:
    family, has_tower = family_of(layout.model_type), isinstance(layout.config.get("vision_config"), dict)
    return has_tower and "mlx-vlm" in family.runtimes and family.sees_if(layout.settings)


def _with_tower_settings(config: dict[str, Any], layout: Layout) -> dict[str, Any]:
    family, tower = family_of(layout.model_type), _tower(layout) | config["vision_config"]
    tower = _evaluated(family.tower_added, tower) | tower
    if family.names_tower:
        tower["model_type"] = layout.model_type
    outer = parsed_defaults(layout.config, lambda parsed: parsed)
    # No whole section: a new `text_config` would stand before the settings that a flat file has at its top.
    single = {key: value for key, value in outer.items() if not (value is None or isinstance(value, dict))}
    return single | config | {"vision_config": tower}


def _tower(layout: Layout) -> dict[str, Any]:
    return parsed_defaults(layout.config, lambda parsed: parsed.vision_config)


def _with_older_keys(config: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    rope = layout.setting("rope_parameters") or {}
    rope = rope.get("full_attention") or {} if "sliding_attention" in rope else rope
    older = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if rope.get(key) is not None}
    if (kind := rope.get("rope_type", "default")) != "default" or "mrope_section" in rope:
        older["rope_scaling"] = {"type": kind, **rope}
    added = {**family_of(layout.model_type).added, **_decoder(layout).added}
    older = {key: value for key, value in added.items() if not callable(value)} | older
    missing = {key: value for key, value in older.items() if config.get(key) is None}
    derived = _evaluated({key: value for key, value in added.items() if callable(value)}, layout.settings)
    return dict(config) | missing | derived | {"tie_word_embeddings": layout.tied}


def _decoder(layout: Layout) -> Family:
    return family_of(layout.decoder_type, layout.model_type)


def _evaluated(values: Values, settings: Settings) -> dict[str, Any]:
    found = {}
    for key, value in values.items():
        with suppress(KeyError):  # It comes from a setting that this model lacks.
            found[key] = value(settings) if callable(value) else value
    return found


def why_misread(layout: Layout) -> str | None:
    if (setting := next(_unread(layout), None)) is None:
        return None
    return (
        f"{family_of(layout.model_type).runtimes[0]} would not run {layout.name} as transformers does, since for "
        f"{layout.model_type} it ignores {setting}. Use another target, such as gguf."
    )


def ignored_window(layout: Layout) -> int | None:
    """Return the sliding window, if MLX attends past it within the context that the config declares."""
    window, kinds = layout.count("sliding_window"), layout.setting("layer_types") or ()
    text, slides = layout.config.get("text_config") or layout.config, _decoder(layout).window
    is_kept = slides == "kept" or (slides == "if listed" and "full_attention" in (text.get("layer_types") or ()))
    if is_kept or not window or "sliding_attention" not in kinds:
        return None
    return window if window < layout.count("max_position_embeddings", default=window + 1) else None


def _unread(layout: Layout) -> Iterator[str]:
    outer, decoder, ropes = family_of(layout.model_type), _decoder(layout), _ropes(layout)
    if outer.decoders and layout.decoder_type not in outer.decoders:
        yield f"that the text decoder is {layout.decoder_type}"
    activation = next(filter(None, map(layout.setting, ("hidden_activation", "hidden_act", "activation_function"))), "")
    if activation and activation not in decoder.activations:
        yield f"the activation {activation}"
    scalings = [rope.get("rope_type") or rope.get("type") or "default" for rope in ropes]
    for family in (outer, decoder):
        if family.tied not in (None, layout.tied):
            yield f"tie_word_embeddings = {layout.tied}"
        for key, fixed in _evaluated(family.fixed, layout.settings).items():
            values = (section.get(key) for section in (*ropes, layout.settings))
            yield from (f"{key} = {value}" for value in values if value not in (None, fixed))
        yield from (words for words, holds in _evaluated(family.ignores, layout.settings).items() if holds)
        if family.scalings is not None:
            yield from (f"{kind} in rope_scaling" for kind in scalings if kind not in (*_PLAIN_ROPES, *family.scalings))
    for rope, scaling in zip(ropes, scalings, strict=True):
        if scaling == "yarn" and not _is_usual_yarn(rope):
            yield "attention_factor in rope_scaling"
        if scaling == "yarn" and not rope.get("truncate", True) and layout.model_type != "gpt_oss":
            yield "truncate in rope_scaling"
        if scaling == "longrope" and ignored_window(layout):  # It scales by the declared context, which has to stay.
            yield "the sliding window"


def departures(layout: Layout) -> Iterator[str]:
    """Yield what MLX computes otherwise in published models too, whoever writes the checkpoint. We only warn."""
    for rope in _ropes(layout):
        if not rope.get("truncate", True):
            yield "rounds the ends of YaRN's ramp to whole dimensions, where transformers does not"
        if rope.get("short_factor") != rope.get("long_factor"):
            yield "takes longrope's long_factor at every length, where transformers has short_factor for short texts"
    activations = family_of(layout.model_type).tower_activations
    if takes_images(layout) and (own := _tower(layout).get("hidden_act", activations[0])) not in activations:
        yield f"runs the vision tower with {activations[0]}, where the config has {own}"


def _ropes(layout: Layout) -> list[Mapping[str, Any]]:
    """Return the rotary settings: one set, or one for each kind of attention."""
    rope = layout.setting("rope_parameters") or layout.setting("rope_scaling")
    if not isinstance(rope, Mapping):
        return []
    return [own for own in rope.values() if isinstance(own, Mapping)] or [rope]


def _is_usual_yarn(rope: Mapping[str, Any]) -> bool:
    """Whether the settings are those that mlx-lm derives from the factor."""
    growth = 0.1 * math.log(max(rope.get("factor") or 1, 1))
    derived = (1 + growth * (rope.get("mscale") or 1)) / (1 + growth * (rope.get("mscale_all_dim") or 0))
    return math.isclose(rope.get("attention_factor") or derived, derived, rel_tol=1e-3)
