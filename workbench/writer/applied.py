"""The recipe that a checkpoint holds."""

from dataclasses import replace

from workbench.checkpoint.source import WeightSource
from workbench.recipe.fitting import Fitted
from workbench.recipe.provenance import FIGURES, IDENTITY, Provenance, without
from workbench.recipe.recipe import Recipe
from workbench.sensitivity.table import Sensitivity
from workbench.targets.layer_map import LayerMap


def as_applied(recipe: Recipe, fitted: Fitted, source: WeightSource, analysis: Sensitivity | None) -> Recipe:
    """With every layer named, this model's origin, and no figures that belong to other weights or settings."""
    recorded, provenance = recipe.facts, without(recipe.provenance, "lineage")
    facts = Provenance(bytes=fitted.size.bytes, bpw=round(fitted.size.bpw, 4))
    if recorded.is_of_other_weights(source):
        provenance = without(provenance, *IDENTITY)
        facts = facts.updated(Provenance(searched_on=recorded.searched_on or recorded.model or "another model"))
    if analysis:
        provenance = without(provenance, *IDENTITY)
        facts = facts.updated(Provenance.model_validate(without(analysis.provenance, "lineage")))
    facts = facts.updated(Provenance.of_source(source))
    # An analysis's key stands for its weights, its text and its settings.
    changed = (facts.architecture, facts.bytes, facts.analysis or recorded.analysis) != (
        recorded.architecture,
        recorded.bytes,
        recorded.analysis,
    )
    if changed or facts.searched_on or recorded.searched_on:
        provenance = without(provenance, *FIGURES)
    layer_map = LayerMap.explicit(source.layout, fitted.assignment)
    return replace(
        recipe, layer_map=layer_map, provenance=provenance | facts.to_json(), analysis=analysis and analysis.detached()
    )
