"""An exported config on disk. A type file for llama-quantize comes with an imatrix from our statistics."""

from pathlib import Path

from workbench.errors import WorkbenchError, warn
from workbench.recipe.provenance import Calibration
from workbench.recipe.recipe import Recipe
from workbench.runtime.settings import Runtime
from workbench.sensitivity.lookup import find_analysis
from workbench.sensitivity.table import Sensitivity
from workbench.targets.config_format import Config, Importance, write_config
from workbench.targets.target import Target
from workbench.util.files import PathLike


def analysis_to_export(recipe: Recipe, given: PathLike | None) -> Sensitivity | None:
    """Return the given analysis or the recipe's own, for a target whose tool takes an imatrix."""
    facts = recipe.facts
    if not recipe.configured_target.config.imatrix_suffix:
        if given is not None:
            raise WorkbenchError(f"--sensitivity gives gguf its imatrix, and {recipe.target} has none. Leave it out.")
        return None
    if given is None:
        return find_analysis(facts.analysis, Runtime.of().cache)
    if facts.architecture not in (None, (analysis := Sensitivity.load(given)).layout.architecture):
        raise WorkbenchError(f"{given} is of a model with other layers than the recipe's. Give the recipe's analysis.")
    return analysis


def write_export(path: Path, target: Target, config: Config, analysis: Sensitivity | None) -> dict[str, str]:
    """Return what users are told besides the path: the `imatrix`, and the `usage` of both."""
    facts, imatrix = {}, target.config.imatrix_file(path)
    if imatrix and analysis and analysis.text:
        text, shared = analysis.text["calibration"], (analysis.facts.calibration or Calibration()).shared_names
        columns = {x: own for x in analysis.layers if (own := analysis.statistics.importance(x)) is not None}
        domains = [shared.get(name, name) for name in dict.fromkeys(text.domains)]
        target.config.write_imatrix(imatrix, Importance(analysis.layout, columns, domains, *text.tokens.shape))
        facts["imatrix"] = str(imatrix)
    elif imatrix:
        warn("No imatrix is written, as no analysis of text is at hand. Pass one with --sensitivity for less KL.")
    write_config(path, config)
    usage = target.config.usage(str(path), facts.get("imatrix"))
    return facts | ({"usage": usage} if usage else {})


def exported_files(path: Path, target: Target) -> list[Path]:
    return [path, *filter(None, [target.config.imatrix_file(path)])]
