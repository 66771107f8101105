"""Finding, or measuring again, the analysis that a recipe's rounding needs."""

from pathlib import Path

from workbench.errors import Wording, WorkbenchError, warn
from workbench.model.model import Model
from workbench.recipe.fitting import Fitted
from workbench.recipe.provenance import Calibration
from workbench.recipe.recipe import Recipe
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import Assignment
from workbench.sensitivity.analysis import analyze_as, lender_of
from workbench.sensitivity.lookup import find_analysis
from workbench.sensitivity.table import Sensitivity
from workbench.text.documents import Text
from workbench.util.files import PathLike


def needs_analysis(recipe: Recipe, assignment: Assignment) -> bool:
    """A user's quantizer may read the statistics, and so gets them if its recipe was searched on any."""
    searched_on_text = recipe.facts.text_calibration is not None
    reading = (s.calibrated or (s.is_function and searched_on_text) for s in set(assignment.values()))
    return rounding_named(recipe.rounding).needs_analysis or any(reading)


def needs_calibration(recipe: Recipe, fitted: Fitted) -> bool:
    """Return whether a recipe needs text for its layers, or for the scales of its KV cache."""
    return needs_analysis(recipe, fitted.assignment) or bool(fitted.target.codec.cache_scales(fitted.layout))


def require_no_text(recipe: Recipe, text: Text | None, deliberate: bool) -> None:
    """Refuse text for a recipe that reads none, since whoever gives it expects a calibrated checkpoint.

    A note is enough if this rounding was `deliberate`, in this call or in a search on text.
    """
    cause = f"This recipe's {recipe.rounding} rounding reads no text"
    if text is not None and not deliberate and not recipe.facts.text_calibration:
        raise WorkbenchError(
            f"{cause}. Calibrate with --rounding gptq, or leave out --text. `run` measures on its --eval-text."
        )
    warn(f"{cause}, so the calibration options are not used.")


def inherit_tokenizer(model: Model, recipe: Recipe) -> None:
    """A tokenizer that was given to `analyze` goes on to the later stages of the same weights."""
    given = recipe.analysis.reference().tokenizer if recipe.analysis else None
    if given is not None and not recipe.facts.is_of_other_weights(model.source):
        model.default_to_tokenizer(given)


def known_analysis(
    model: Model, recipe: Recipe, given: Sensitivity | PathLike | None, near: Path | None = None
) -> Sensitivity | None:
    """Return the given analysis, or else the recipe's own if the model has the weights that it was made on."""
    if given is not None:
        sensitivity = Sensitivity.load(given)
        sensitivity.require_model(model)
        if not sensitivity.text:
            raise WorkbenchError("These sensitivities are data-free, and cannot calibrate. Use an analysis of text.")
        return sensitivity
    facts = recipe.facts
    if not (facts.text_calibration and facts.analysis and facts.fingerprint) or facts.is_of_other_weights(model.source):
        return None
    return find_analysis(facts.analysis, model.runtime.cache, recipe.analysis, near=near)


def calibrate(
    model: Model,
    recipe: Recipe,
    given: Sensitivity | PathLike | None,
    text: Text | Sensitivity | None,
    asked: Calibration,
) -> Sensitivity:
    """`asked` holds any of samples, seq_len and seed that are to differ from the recipe's."""
    if given is not None and (text is not None or asked.to_json()):
        raise WorkbenchError("Both sensitivities and calibration settings were given. Pass only one of them.")
    recorded = recipe.facts.text_calibration or Calibration()
    settings = recorded.updated(asked)
    if text is None and settings == recorded and (found := known_analysis(model, recipe, given)):
        return found
    if text is None and recorded.borrowed:
        raise WorkbenchError(
            "The recipe was calibrated on the tokens of another analysis, which are not at hand for this model. "
            + Wording("Pass that analysis as {text}.")
        )
    if text is None and recorded.domains:
        raise WorkbenchError(
            f"The recipe was calibrated on {recorded.domains}, which is not at hand for this model. Pass that text "
            "with --text or its analysis with --sensitivity. Without input scales, --rounding rtn needs neither."
        )
    return analyze_as(model, text, asked if lender_of(text) else settings, bits=(4,), group_sizes=(64,))
