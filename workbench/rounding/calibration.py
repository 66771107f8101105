"""Finding, or measuring again, the statistics that a recipe's rounding needs."""

from collections.abc import Mapping
from typing import Any

from workbench.checkpoint.source import Source
from workbench.errors import WorkbenchError
from workbench.recipe.recipe import Recipe
from workbench.schemes.scheme import Assignment
from workbench.sensitivity import cache
from workbench.sensitivity.analysis import analyze
from workbench.sensitivity.priors import DATA_FREE
from workbench.sensitivity.table import Sensitivity
from workbench.text.documents import Text
from workbench.util.files import PathLike


def needs_analysis(rounding: str, assignment: Assignment) -> bool:
    return rounding != "rtn" or any(scheme.calibrated for scheme in set(assignment.values()))


def recorded_calibration(recipe: Recipe) -> dict[str, Any]:
    """How the recipe was calibrated; nothing, if it was not."""
    recorded = recipe.provenance.get("calibration")
    return recorded if isinstance(recorded, dict) and recorded.get("method") != DATA_FREE else {}


def known_analysis(source: Source, recipe: Recipe, given: Sensitivity | PathLike | None) -> Sensitivity | None:
    """The given analysis, or else the one that the recipe came from, if it is at hand and of these weights."""
    if given is not None:
        sensitivity = Sensitivity.load(given)
        sensitivity.source(source)
        if sensitivity.statistics.data_free:
            raise WorkbenchError("These sensitivities are data-free, and cannot calibrate. Use an analysis of text.")
        return sensitivity
    key = recorded_calibration(recipe) and recipe.provenance.get("analysis")
    if key and recipe.provenance.get("fingerprint") == source.fingerprint:
        return cache.recall(str(key))
    return None


def calibrate(
    source: Source,
    recipe: Recipe,
    given: Sensitivity | PathLike | None,
    text: Text | None,
    counts: Mapping[str, int | None],
    **options: Any,
) -> Sensitivity:
    """`counts` holds samples, seq_len and seed; where one is None, the recipe's own is used."""
    asked: dict[str, Any] = {name: value for name, value in counts.items() if value is not None}
    if given is not None and (text is not None or asked):
        raise WorkbenchError("Both sensitivities and calibration settings were given. Pass only one of them.")
    recorded = recorded_calibration(recipe)
    unchanged = text is None and all(recorded.get(name) == value for name, value in asked.items())
    if unchanged and (found := known_analysis(source, recipe, given)):
        return found
    if text is None and recorded.get("text", "own") != "own":
        raise WorkbenchError(
            f"The recipe was calibrated on {recorded['text']}, which is not at hand for this model. Pass that text "
            "with --text or its analysis with --sensitivity. Without input scales, --rounding rtn needs neither."
        )
    settings: dict[str, Any] = {name: recorded[name] for name in counts if isinstance(recorded.get(name), int)}
    return analyze(source.location, text, bits=(4,), group_sizes=(64,), **(settings | asked), **options)
