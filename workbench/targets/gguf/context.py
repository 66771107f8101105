"""The longest context in which llama.cpp computes what transformers does. A file of ours declares no more."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from workbench.checkpoint.config import is_count, text_settings
from workbench.checkpoint.layout import Layout
from workbench.targets.gguf.families import SLIDING, family_of

# By model_type and by architecture: llama.cpp attends to every earlier token, whatever the file says.
_WITHOUT_WINDOW = (
    *("mistral", "mixtral", "qwen2_moe", "qwen3_moe", "llama", "mistral3", "phi3", "phimoe", "qwen2", "qwen2moe"),
    *("qwen3", "qwen3moe", "smollm3", "starcoder2", "ministral3"),
)
_FIXED_PATTERN = ("olmo2", "exaone4", "gemma3n")  # llama.cpp does not read their list of sliding blocks.
IGNORED_WINDOW = "llama.cpp does not apply the model's sliding window"
LONG_FACTORS = "in a longer context llama.cpp uses the long rope factors for short texts too"


class Limit(NamedTuple):
    tokens: int
    reason: str


def usual_settings(layout: Layout) -> Mapping[str, Any]:
    """Return the defaults of the model's type, which llama.cpp has built in wherever it reads no key."""
    return text_settings({"model_type": layout.decoder_type, "num_hidden_layers": layout.blocks})


def sliding_window(layout: Layout) -> int:
    """Return 0 if no block slides. A stray key does nothing in a type of model that has no windows."""
    window, kinds = layout.count("sliding_window"), layout.setting("layer_types") or [SLIDING]
    if not window or SLIDING not in kinds or layout.setting("use_sliding_window") is False:
        return 0
    usual = usual_settings(layout)
    return window if "sliding_window" in usual or "layer_types" not in usual else 0


def applied_window(architecture: str, stated: Mapping[str, Any]) -> int:
    window = stated.get("attention.sliding_window")
    return window if isinstance(window, int) and architecture not in _WITHOUT_WINDOW else 0


def context_limit(layout: Layout, architecture: str = "", stated: Mapping[str, Any] | None = None) -> Limit | None:
    """`stated` has a file's keys, without their architecture. Without it, only what holds for any file is found."""
    limits, ours = [], sliding_window(layout)
    if stated is None or family_of(layout):  # For the families that we know, we state the window and its pattern.
        differs, theirs = layout.decoder_type in _WITHOUT_WINDOW, 0
    else:
        theirs = applied_window(architecture, stated)
        differs = ours != theirs or not _has_same_pattern(layout, architecture, stated)
    if differs and (ours or theirs):
        limits.append(Limit(min(filter(None, (ours, theirs))), IGNORED_WINDOW))
    rope = layout.setting("rope_parameters") or layout.setting("rope_scaling")
    if isinstance(rope, Mapping) and rope.get("short_factor") != rope.get("long_factor"):
        original = rope.get("original_max_position_embeddings") or layout.count("original_max_position_embeddings")
        limits.append(Limit(original, LONG_FACTORS))
    longest = layout.count("max_position_embeddings", "n_positions", default=2**32)
    return min((limit for limit in limits if is_count(limit.tokens) and limit.tokens < longest), default=None)


def _has_same_pattern(layout: Layout, architecture: str, stated: Mapping[str, Any]) -> bool:
    pattern, kinds = stated.get("attention.sliding_window_pattern"), layout.setting("layer_types") or ()
    slides = [kind == SLIDING for kind in kinds]
    if isinstance(pattern, list) and architecture not in _FIXED_PATTERN:
        return slides == list(map(bool, pattern))[: len(slides)]
    if type(pattern) is int and pattern > 0:
        return slides == [(block + 1) % pattern > 0 for block in range(len(slides))]
    return slides == [kind == SLIDING for kind in usual_settings(layout).get("layer_types") or ()]
