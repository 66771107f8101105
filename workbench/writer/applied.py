"""What a checkpoint records of its making: the recipe as applied, and hashes of the text that it saw."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.source import WeightSource
from workbench.recipe.fitting import Fitted
from workbench.recipe.provenance import FIGURES, IDENTITY, METRIC, Provenance, without
from workbench.recipe.recipe import Recipe
from workbench.runtime.cache import Cache
from workbench.sensitivity.lookup import find_analysis
from workbench.sensitivity.table import Sensitivity
from workbench.targets.layer_map import LayerMap
from workbench.text.seen import SEEN_TEXT_FILE, SeenText
from workbench.util.files import digest, write_text


def as_applied(recipe: Recipe, fitted: Fitted, source: WeightSource, analysis: Sensitivity | None) -> Recipe:
    """Return the recipe with every layer named, this model's origin, and no figures that belong to other weights or
    settings.
    """
    recorded, provenance = recipe.facts, without(recipe.provenance, "lineage", "gguf_base")
    from_base = bool(fitted.layout.template and fitted.layout.template.base)
    facts = Provenance(bytes=fitted.size.bytes, bpw=round(fitted.size.bpw, 4), gguf_base=from_base or None)
    if recorded.is_of_other_weights(source):
        provenance = without(provenance, *IDENTITY)
        facts = facts.updated(Provenance(searched_on=recorded.searched_on or recorded.model or "another model"))
    if analysis:
        provenance = without(provenance, *IDENTITY)
        facts = facts.updated(Provenance.model_validate(without(analysis.provenance, "lineage", *METRIC)))
    facts = facts.updated(Provenance.of_source(source))
    if (key := _search_key(recorded)) and key != (facts.analysis or provenance.get("analysis")):
        facts = facts.updated(Provenance(search_analysis=key))
    # An analysis's key stands for its weights, its text and its settings.
    changed = (facts.architecture, facts.bytes, facts.analysis or recorded.analysis) != (
        recorded.architecture,
        recorded.bytes,
        recorded.analysis,
    )
    layer_map = LayerMap.explicit(recipe.as_written(source.layout), fitted.assignment)
    edited = recorded.schemes_hash not in (None, digest(layer_map.entries))
    if changed or edited or facts.searched_on or recorded.searched_on:
        provenance = without(provenance, *FIGURES)
    provenance |= facts.to_json()
    return for_sharing(
        replace(recipe, layer_map=layer_map, provenance=provenance, analysis=analysis and analysis.detached())
    )


def for_sharing(recipe: Recipe) -> Recipe:
    """Return it without the names of local folders and files. Keys that the user added stay."""
    stated, shared = recipe.facts.to_json(), recipe.facts.for_sharing().to_json()
    return replace(recipe, provenance={**recipe.provenance, **{k: v for k, v in shared.items() if v != stated[k]}})


def record_seen_text(
    recipe: Recipe, applied: Recipe, given: Sensitivity | None, folder: Path, cache: Cache
) -> SideFiles:
    """Hash the text of the search's analysis, which may be the `given` one, and of the rounding's.

    Someone who knows the words around a secret can guess it from these hashes. So those of a user's text are kept
    outside the checkpoint's folder, and only the others are returned for it.
    """
    seen, analyses = seen_text_for(recipe, applied, given, cache)
    if not any(own.facts.calibration and own.facts.calibration.domains for own in analyses):
        return SideFiles({SEEN_TEXT_FILE: seen.to_bytes()})
    if len(_analysis_keys(applied)) > 1 or not find_analysis(applied.facts.analysis, None, near=folder):
        keep_seen_text(seen, applied, folder)
    return SideFiles()


def seen_text_for(
    recipe: Recipe, applied: Recipe, given: Sensitivity | None, cache: Cache
) -> tuple[SeenText, list[Sensitivity]]:
    """Return the hashes of all text that the search and the rounding saw, and the analyses that hold it."""
    facts, analyses = recipe.facts, [applied.analysis] if applied.analysis else []
    complete = _is_traceable(facts)
    if key := _search_key(facts):
        searched = find_analysis(key, cache, *analyses, recipe.analysis, given)
        analyses += [searched] if searched and searched not in analyses else []
        complete = complete and searched is not None
    return _hashes_of(analyses, complete), analyses


def keep_seen_text(seen: SeenText, applied: Recipe, folder: Path) -> None:
    """Store private hashes beside a checkpoint's folder."""
    place = _private_place(folder, applied)
    if seen.complete or not (place / SEEN_TEXT_FILE).exists():
        write_text(place / ".gitignore", "*\n")
        write_text(place / SEEN_TEXT_FILE, seen.to_bytes().decode())


def _private_place(folder: Path, applied: Recipe) -> Path:
    """`hf upload` skips every .cache/huggingface, so they stay here even if the folder above is uploaded."""
    return folder.resolve().parent / ".cache" / "huggingface" / "workbench" / digest(_analysis_keys(applied))


def seen_text_of(folder: Path, applied: Recipe, cache: Cache, at_hand: Sensitivity | None = None) -> SeenText | None:
    """Return a checkpoint's hashes from its folder, from beside it, or else from the analyses that made it."""
    keys = _analysis_keys(applied)
    if seen := SeenText.load(folder) or SeenText.load(_private_place(folder, applied)):
        return seen
    analyses = [own for key in keys if (own := find_analysis(key, cache, at_hand, near=folder))]
    return _hashes_of(analyses, len(analyses) == len(keys) and _is_traceable(applied.facts)) if analyses else None


def _hashes_of(analyses: Sequence[Sensitivity], complete: bool) -> SeenText:
    return SeenText.of([part for analysis in analyses for part in analysis.fitted_text], complete)


def _analysis_keys(applied: Recipe) -> list[str]:
    return list(filter(None, (applied.facts.analysis, applied.facts.search_analysis)))


def _is_traceable(facts: Provenance) -> bool:
    """Older checkpoints' recipes forgot the analysis of a search that was made on another model."""
    return not (facts.searched_on and facts.text_calibration and not facts.search_analysis)


def _search_key(facts: Provenance) -> str | None:
    """Return the key of the analysis whose text chose the widths, if any did."""
    chosen_here = facts.bits is not None and facts.text_calibration and not facts.searched_on
    return facts.search_analysis or (facts.analysis if chosen_here else None)
