"""Whether a given GGUF file has the model's own settings, such as those of its rotary embedding."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError, warn
from workbench.targets.gguf import metadata
from workbench.targets.gguf.built import architecture_of, fields_of
from workbench.targets.gguf.files import GgufFiles

# They bound the context, or repeat what shapes say.
_WITHOUT_EFFECT = ("context_length", "vocab_size", "rope.scaling.finetuned")
# What llama.cpp takes for a key that a file lacks. Without any of the others, it does not load the file.
_DEFAULTS = {
    **{"rope.freq_base": 1e4, "rope.freq_base_swa": 1e4, "rope.scaling.factor": 1.0, "rope.scaling.attn_factor": 1.0},
    **{"rope.scaling.type": "linear", "attention.sliding_window": 0, "attention.sliding_window_pattern": 6},
    **{"attention.scale": 0.0, "embedding_scale": 1.0, "residual_scale": 1.0, "final_logit_softcapping": 0.0},
}
# For the other families: the keys that converters copy from a config, with the config's names for them.
_COPIED = {
    "rope.freq_base": ("rope_theta",),
    "rope.scaling.factor": ("factor",),
    "attention.head_count": ("num_attention_heads",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon"),
    "expert_used_count": ("num_experts_per_tok",),
}


def require_same_settings(files: GgufFiles, layout: Layout, remedy: str) -> None:
    """We measure a file under the source's config. Where we cannot be sure of a difference, it is a note."""
    stated = {key.removeprefix(f"{files.architecture}."): field.value for key, field in files.fields.items()}
    differ = f"The settings of {files.path} differ from those of {layout.name} in"
    if not metadata.is_known(layout) or files.architecture != architecture_of(layout):
        if changed := _changed(_copied_settings(layout), {key: value for key, value in stated.items() if value}):
            warn(f"{differ} {', '.join(changed)}. Unless the converter means that, our KL is not the file's. {remedy}")
    elif reason := metadata.why_not_built(layout):
        warn(f"llama.cpp may not run {layout.name} as transformers does, since {reason}. Our KL leaves that out.")
    elif changed := _changed_in_family(files, layout, stated):
        raise WorkbenchError(f"{differ} {', '.join(changed[:4])}, so llama.cpp would run it as another model. {remedy}")


def _changed_in_family(files: GgufFiles, layout: Layout, stated: Mapping[str, Any]) -> list[str]:
    prefix, fields = f"{files.architecture}.", fields_of(layout, lambda x: metadata.add_hyperparameters(x, layout))
    ours, theirs = _DEFAULTS | {key.removeprefix(prefix): field.value for key, field in fields.items()}, dict(stated)
    if theirs.get("rope.scaling.type") == "none":
        theirs |= {"rope.scaling.type": "linear", "rope.scaling.factor": 1.0}
    idle = {*_WITHOUT_EFFECT, *([] if files.architecture == "gemma3" else ["attention.sliding_window"])}
    changed = [prefix + key for key in _changed(ours, _DEFAULTS | theirs) if key not in idle]
    expected = metadata.rope_tensors(layout)
    for name in {*expected, *(name for name in files.listed if name.startswith("rope_"))}:
        values = files.values(name).numpy().ravel() if name in files.listed else np.zeros(0)
        if (
            name not in expected
            or values.shape != expected[name].shape
            or not np.allclose(values, expected[name], 1e-3)
        ):
            changed.append(name)
    return changed


def _copied_settings(layout: Layout) -> dict[str, Any]:
    ropes = (layout.setting(key) for key in ("rope_scaling", "rope_parameters"))
    rope = {key: value for own in ropes if isinstance(own, dict) for key, value in own.items()}
    found = {key: (rope.get(name) or layout.setting(name) for name in names) for key, names in _COPIED.items()}
    return {key: next(filter(None, values), None) for key, values in found.items()}


def _changed(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """Among the keys that both have. Values by block are not compared."""

    def differ(one: Any, other: Any) -> bool:
        if isinstance(one, int | float) and isinstance(other, int | float):
            return not math.isclose(one, other, rel_tol=1e-5)
        return isinstance(one, str) and isinstance(other, str) and one != other

    return [key for key in ours if differ(ours[key], theirs.get(key))]
