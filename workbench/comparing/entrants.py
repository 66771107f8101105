"""Opening anyone's checkpoint: decoded if we can do that exactly, and else left to transformers."""

from pathlib import Path
from typing import NamedTuple

from workbench.checkpoint.repository import RECIPE_FILE, Repository
from workbench.checkpoint.tensor_files import SafetensorsFiles, TensorFiles
from workbench.comparing import likeness
from workbench.comparing.places import located
from workbench.errors import TransientError, WorkbenchError
from workbench.evaluation.unapplied import require_all_applied
from workbench.model.checkpoint_weights import CheckpointWeights, WrittenWeights
from workbench.model.gguf_weights import GgufWeights
from workbench.model.model import Model
from workbench.model.packed_weights import PackedWeights
from workbench.recipe.recipe import Recipe
from workbench.recipe.scales import scale_findings
from workbench.targets.gguf.finding import FILE
from workbench.text.seen import SEEN_TEXT_FILE, SeenText
from workbench.util.files import PathLike
from workbench.writer.applied import seen_text_of


class Entrant(NamedTuple):
    format: str
    files: TensorFiles
    weights: WrittenWeights | None  # None if transformers has to run it.
    seen: SeenText | None
    recipe: str | None  # Its identity.
    why_undecoded: str = ""


def open_entrant(place: PathLike, model: Model) -> Entrant:
    """Raises with the cause if it cannot be compared."""
    found = located(place)
    entrant = _gguf(found, model) if isinstance(found, Path) else _folder(found, model)
    likeness.require_same_weights(entrant.weights or entrant.files, model)
    return entrant


def _gguf(path: Path, model: Model) -> Entrant:
    weights = GgufWeights(path, model)
    records = _our_records(Repository(path.parent), model) if path.name == FILE else (None, None)
    return Entrant("gguf", weights.files, weights, *records)


def _folder(repository: Repository, model: Model) -> Entrant:
    # The small files first, so that the wrong model is not downloaded.
    likeness.require_same_shape(repository.config, model.layout)
    likeness.require_same_tokenizer(repository, model)
    records, files = _our_records(repository, model), SafetensorsFiles(repository)
    for file in (*files.files, *(file for file in repository.files if file.endswith((".json", ".py")))):
        repository.fetch(file)
    local = Repository(repository.folder)
    files = SafetensorsFiles(local)
    for fault in scale_findings(files):
        raise WorkbenchError(f"{fault.modules}: {fault.problem} {fault.remedy}")
    try:
        name, weights = _decoded(local, model)
    except TransientError:
        raise
    except WorkbenchError as error:
        section = local.config.get("quantization_config")
        method = section.get("quant_method") if isinstance(section, dict) else None
        return Entrant(str(method or "plain"), files, None, *records, str(error).partition(". ")[0].rstrip("."))
    return Entrant(name, weights.files, weights, *records)


def _decoded(repository: Repository, model: Model) -> tuple[str, WrittenWeights]:
    try:
        ours = CheckpointWeights(repository.folder, model)
        require_all_applied(ours, ours.layout)
    except WorkbenchError:
        if "quantization" in repository.config:  # MLX's, of which the other decoder knows nothing.
            raise
        other = PackedWeights(repository, model)
        require_all_applied(other, other.layout)
        return other.packing.name, other
    return ours.target.name, ours


def _our_records(repository: Repository, model: Model) -> tuple[SeenText | None, str | None]:
    recipe = Recipe.load(repository.fetch(RECIPE_FILE)) if RECIPE_FILE in repository.files else None
    if recipe and recipe.facts.is_of_other_weights(model.source):
        raise WorkbenchError(f"It was made from other weights than those of {model.source.name}. Give its own source.")
    if recipe is None:
        return None, None
    if SEEN_TEXT_FILE in repository.files:
        repository.fetch(SEEN_TEXT_FILE)
    return seen_text_of(repository.folder, recipe, model.runtime.cache), recipe.identity
