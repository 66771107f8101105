"""The `vllm serve` line of a recipe. No config holds which blocks have an FP8 cache, so the command has to."""

from workbench.checkpoint.layout import Layout
from workbench.recipe.recipe import Recipe
from workbench.targets import vllm
from workbench.targets.loading import TRANSFORMERS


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
    """For a recipe that was made for a machine. `place` is already quoted for a shell."""
    needed = recipe.configured_target.rules.fp8_cache and (recipe.facts.context or recipe.layer_map.context.fp8_cache)
    if not needed or why_not_served(recipe, layout):
        return None
    return f"vllm serve {place}{serve_options(recipe, layout)}"
