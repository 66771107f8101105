"""Keeping the checkpoint of a `run` that was cut off after writing it. Another would need its disk twice."""

from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from workbench.errors import WorkbenchError, collected_notes
from workbench.model.model import Model
from workbench.recipe.recipe import Recipe
from workbench.schemes.roundings import rounding_named
from workbench.sensitivity.table import Sensitivity
from workbench.targets.gguf.finding import find_gguf
from workbench.util.files import digest, file_stamp
from workbench.writer.folder import lending, partial_bytes
from workbench.writer.manifest import Manifest
from workbench.writer.quantization import quantize, side_files_for


def quantize_once(model: Model, recipe: Recipe, out: Path, sensitivity: Sensitivity | None, base: Path | None) -> None:
    """Write the checkpoint, unless `out` holds all of this very one. The caller has reserved `out`."""
    with collected_notes():  # `quantize` gives them.
        side_files = side_files_for(model, recipe.configured_target)
    job = digest(
        version("mixed-precision-workbench"),
        model.source.stamp,
        dict(zip(side_files, side_files.hashes(model.runtime.cache), strict=True)),
        base and file_stamp(find_gguf(base) or base),
        recipe.to_json(),
        rounding_named(recipe.rounding).identity,
        sensitivity and sensitivity.key,
    )
    if (earlier := Manifest.of(out)).job != job or not earlier.is_complete(out):
        with lending(out):
            quantize(model, recipe, out, sensitivity=sensitivity, gguf_base=base)
        Manifest.of(out).model_copy(update={"job": job}).save(out)


def kept_bytes(out: Path, budget: str | float | None) -> int:
    """The disk that a run at this budget can expect to find written. `quantize` asks again for what it then lacks."""
    with suppress(WorkbenchError):
        if (earlier := Manifest.of(out)).job and Recipe.load(out).facts.budget == (budget and str(budget)):
            return sum(earlier.sizes.values()) + partial_bytes(out)
    return partial_bytes(out)
