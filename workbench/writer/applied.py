"""What a checkpoint records of its making: the recipe as applied, and hashes of the text that it saw."""

from dataclasses import replace

from workbench.checkpoint.source import WeightSource
from workbench.recipe.fitting import Fitted
from workbench.recipe.provenance import FIGURES, IDENTITY, Provenance, without
from workbench.recipe.recipe import Recipe
from workbench.runtime.cache import Cache
from workbench.sensitivity.cache import analysis_for_recipe
from workbench.sensitivity.table import Sensitivity
from workbench.targets.layer_map import LayerMap
from workbench.text.seen import SeenText


def as_applied(recipe: Recipe, fitted: Fitted, source: WeightSource, analysis: Sensitivity | None) -> Recipe:
    """With every layer named, this model's origin, and no figures that belong to other weights or settings."""
    recorded, provenance = recipe.facts, without(recipe.provenance, "lineage", "gguf_base")
    from_base = bool(fitted.layout.template and fitted.layout.template.base)
    facts = Provenance(bytes=fitted.size.bytes, bpw=round(fitted.size.bpw, 4), gguf_base=from_base or None)
    if recorded.is_of_other_weights(source):
        provenance = without(provenance, *IDENTITY)
        facts = facts.updated(Provenance(searched_on=recorded.searched_on or recorded.model or "another model"))
    if analysis:
        provenance = without(provenance, *IDENTITY)
        facts = facts.updated(Provenance.model_validate(without(analysis.provenance, "lineage")))
    facts = facts.updated(Provenance.of_source(source))
    if (key := _search_key(recorded)) and key != (facts.analysis or provenance.get("analysis")):
        facts = facts.updated(Provenance(search_analysis=key))
    # An analysis's key stands for its weights, its text and its settings.
    changed = (facts.architecture, facts.bytes, facts.analysis or recorded.analysis) != (
        recorded.architecture,
        recorded.bytes,
        recorded.analysis,
    )
    if changed or facts.searched_on or recorded.searched_on:
        provenance = without(provenance, *FIGURES)
    layer_map = LayerMap.explicit(recipe.as_written(source.layout), fitted.assignment)
    return replace(
        recipe, layer_map=layer_map, provenance=provenance | facts.to_json(), analysis=analysis and analysis.detached()
    )


def seen_text(recipe: Recipe, given: Sensitivity | None, rounded_with: Sensitivity | None, cache: Cache) -> SeenText:
    """Of the analysis that the recipe was searched on, which may be the `given` one, and of the rounding's."""
    facts, analyses = recipe.facts, [rounded_with] if rounded_with else []
    # Older checkpoints' recipes forgot the analysis of a search that was made on another model.
    complete = not (facts.searched_on and facts.text_calibration and not facts.search_analysis)
    if key := _search_key(facts):
        known = (analysis for analysis in (*analyses, recipe.analysis, given) if analysis and analysis.key == key)
        searched = next(known, None) or analysis_for_recipe(key, cache)
        analyses += [searched] if searched and searched not in analyses else []
        complete = complete and searched is not None
    return SeenText.of([part for analysis in analyses for part in analysis.fitted_text], complete)


def _search_key(facts: Provenance) -> str | None:
    """Of the analysis whose text chose the widths, if any did."""
    chosen_here = facts.bits is not None and facts.text_calibration and not facts.searched_on
    return facts.search_analysis or (facts.analysis if chosen_here else None)
