"""Opening anyone's checkpoint of a model, for every command: decoded if we can, else run by transformers."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.recognise import is_tower
from workbench.checkpoint.repository import RECIPE_FILE, Repository
from workbench.checkpoint.tensor_files import SafetensorsFiles, TensorFiles
from workbench.errors import TransientError, WorkbenchError
from workbench.evaluation import compatibility
from workbench.evaluation.generations import continuations
from workbench.evaluation.in_transformers import answers_of
from workbench.evaluation.locating import located
from workbench.evaluation.unapplied import require_all_applied
from workbench.model.checkpoint_weights import CheckpointWeights, WrittenWeights
from workbench.model.divergence import Reference, TokenScores
from workbench.model.gguf_weights import GgufWeights
from workbench.model.model import Model
from workbench.model.packed_weights import PackedWeights
from workbench.model.precision import within_range
from workbench.recipe.checkpoint_config import is_own_format
from workbench.recipe.recipe import Recipe
from workbench.recipe.scales import scale_findings
from workbench.targets.gguf.finding import FILE
from workbench.text.seen import SEEN_TEXT_FILE
from workbench.util.files import PathLike

TOWER, PREDICTOR = "vision tower", "multi-token predictor"  # The parts that a checkpoint may lack.


class OpenedCheckpoint(NamedTuple):
    format: str
    place: Path  # Its folder, or a GGUF file that is not ours.
    files: TensorFiles
    weights: WrittenWeights | None  # None if transformers has to run it.
    recipe: Recipe | None  # That we wrote beside it.
    why_undecoded: str = ""

    def measured(
        self, reference: Reference, prompts: Sequence[Sequence[int]] = ()
    ) -> tuple[TokenScores, list[list[int]]]:
        """Return its scores against the source, and its greedy continuations of the prompts."""
        runner, weights = reference.runner, self.weights
        if weights is None:
            runner.unload()  # The other process needs the room.
            try:
                with answers_of(self.place, reference.windows, prompts, runner.runtime) as answers:
                    return reference.against(answers.logits), answers.continuations
            except WorkbenchError as error:
                raise WorkbenchError(f"{self.why_undecoded}. And {error}") from error
        with within_range(runner, weights.dtype, self.files.repository.name):
            scores = reference.compare(weights)
        if not prompts:
            return scores, []
        with runner.using(weights):
            return scores, continuations(runner.whole(), prompts, runner.device)

    def optional_bytes(self, layout: Layout) -> Counter[str]:
        """Return the bytes that it holds of each part that a checkpoint may lack."""
        found = Counter[str]()
        for name, tensor in self.files.tensors.items():
            if part := optional_part(name, layout):
                found[part] += tensor.nbytes
        return found


def optional_part(tensor: str, layout: Layout) -> str | None:
    """Return the part that a tensor belongs to, unless it is one of the text model. GGUF calls the blocks `blk`."""
    name = f"{layout.prefix}.{tensor.removeprefix('blk.')}" if tensor.startswith("blk.") else layout.full_name(tensor)
    return TOWER if is_tower(name) else PREDICTOR if layout.is_extra(name) else None


def open_checkpoint(place: PathLike, model: Model) -> OpenedCheckpoint:
    """Refuse one that is broken, or is of another model or tokenizer than `model`."""
    found = located(place)
    opened = _gguf(found, model) if isinstance(found, Path) else _folder(found, model)
    if not _names_weights(opened.recipe):
        compatibility.require_same_weights(opened.weights or opened.files, model)
    return opened


def _gguf(path: Path, model: Model) -> OpenedCheckpoint:
    recipe = _our_recipe(Repository(path.parent), model) if path.name == FILE else None
    weights = GgufWeights(path, model)
    return OpenedCheckpoint("gguf", path.parent if recipe else path, weights.files, weights, recipe)


def _folder(repository: Repository, model: Model) -> OpenedCheckpoint:
    # The small files first, so that the wrong model is not downloaded.
    recipe = _our_recipe(repository, model)
    compatibility.require_same_shape(repository.config, model.layout)
    if not _names_weights(recipe):
        compatibility.require_same_tokenizer(repository, model)
    small = (file for file in repository.files if file.endswith((".json", ".py")))
    for file in (*SafetensorsFiles(repository).files, *small):
        repository.fetch(file)
    local = Repository(repository.folder)
    files = SafetensorsFiles(local)
    for fault in scale_findings(files):
        raise WorkbenchError(f"{fault.modules} in {repository.name}: {fault.problem} {fault.remedy}")
    try:
        name, weights = _decoded(local, model)
    except TransientError:
        raise
    except WorkbenchError as error:
        section = local.config.get("quantization_config")
        method = section.get("quant_method") if isinstance(section, dict) else None
        if "quantization" in local.config:  # transformers cannot run MLX's.
            raise
        cause = str(error).partition(". ")[0].rstrip(".")
        return OpenedCheckpoint(str(method or "plain"), local.folder, files, None, recipe, cause)
    return OpenedCheckpoint(name, local.folder, weights.files, weights, recipe)


def _decoded(repository: Repository, model: Model) -> tuple[str, WrittenWeights]:
    try:
        ours = CheckpointWeights(repository.folder, model)
        require_all_applied(ours, ours.layout)
    except WorkbenchError as error:
        if "quantization" in repository.config:  # MLX's, of which the other decoder knows nothing.
            raise
        try:
            other = PackedWeights(repository, model)
            require_all_applied(other, other.layout)
        except WorkbenchError:
            if is_own_format(repository):
                raise error from None
            raise
        return other.packing.name, other
    return ours.target.name, ours


def _our_recipe(repository: Repository, model: Model) -> Recipe | None:
    if RECIPE_FILE not in repository.files:
        return None
    recipe = Recipe.load(repository.fetch(RECIPE_FILE))
    if recipe.facts.is_of_other_weights(model.source):
        raise WorkbenchError(f"It was made from other weights than those of {model.source.name}. Give its own source.")
    if SEEN_TEXT_FILE in repository.files:
        repository.fetch(SEEN_TEXT_FILE)
    return recipe


def _names_weights(recipe: Recipe | None) -> bool:
    """Return whether the recipe has a hash of the source, which leaves nothing to guess."""
    return bool(recipe and recipe.facts.fingerprint)
