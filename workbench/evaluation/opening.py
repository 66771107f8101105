"""Opening anyone's checkpoint of a model, for every command: decoded if we can, else run by transformers."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.config import is_text_form, quiet_transformers, text_settings
from workbench.checkpoint.families import REBUILT_BUFFERS
from workbench.checkpoint.layout import Layout
from workbench.checkpoint.opening import load_tokenizer
from workbench.checkpoint.recognise import is_tower
from workbench.checkpoint.repository import RECIPE_FILE, Repository
from workbench.checkpoint.side_files import TOKENIZER_FILES, SideFiles
from workbench.checkpoint.tensor_files import SafetensorsFiles, TensorFiles
from workbench.errors import TransientError, WorkbenchError
from workbench.evaluation.in_transformers import answers_of
from workbench.evaluation.locating import located
from workbench.model.checkpoint_weights import (
    FLOATS,
    UNAPPLIED,
    CheckpointWeights,
    PackedWeights,
    WrongShapeError,
    written_weights,
)
from workbench.model.divergence import Reference, TokenScores
from workbench.model.model import Model
from workbench.model.precision import within_range
from workbench.model.sampling import continuations
from workbench.recipe.recipe import Recipe, is_own_format
from workbench.runtime.cache import Cache
from workbench.schemes.scheme import FULL
from workbench.sensitivity.table import Sensitivity
from workbench.targets import TARGETS
from workbench.targets.codec import TensorCodec
from workbench.targets.findings import scale_findings
from workbench.targets.weights import WrittenWeights
from workbench.text.seen import SEEN_TEXT_FILE, SeenText
from workbench.util.files import PathLike, as_path
from workbench.util.names import brief
from workbench.writer.applied import seen_text_of

# Refusing a checkpoint of another model or tokenizer, whose KL would say nothing about its quantization.

_SHAPE_KEYS = ("model_type", "vocab_size", "hidden_size", "n_embd", "num_hidden_layers", "n_layer")
_SAMPLE = "The 12,345 Quick foxes\tweren't naïve.\n\n    def f(x): return x**2  # Привет, 世界"
_ROWS = 256
_CAST = 2**-7  # Twice what a cast to bfloat16 can change.
_LEAST_NORM = 0.5  # A format may add 1 to a norm around zero before that cast.


def require_same_shape(config: Mapping[str, Any], layout: Layout) -> None:
    ours = text_settings(layout.config) if is_text_form(config, layout.config) else _text_settings(layout.config)
    theirs = _text_settings(config)
    for key in (key for key in _SHAPE_KEYS if key in ours and key in theirs and ours[key] != theirs[key]):
        raise _other_model(layout, f"its {key} is {theirs[key]!r}, not {ours[key]!r}")


def require_same_tokenizer(repository: Repository, model: Model) -> None:
    """Tokens that it adds, such as one for padding, do not matter. Without files, the source's is meant."""
    files = SideFiles.of(repository).only(*TOKENIZER_FILES, "tokenization_*.py")
    if not files.has_tokenizer:
        return
    try:
        theirs = load_tokenizer(model.source, files, model.runtime.trust_remote_code)
    except WorkbenchError as error:
        raise WorkbenchError(f"Its tokenizer does not load ({error.__cause__ or 'it is empty'}).") from error
    known = theirs.get_vocab()
    for token, number in sorted(model.tokenizer.get_vocab().items(), key=lambda pair: pair[1]):
        if known.get(token) != number:
            raise _other_tokenizer(model, f"{token!r} is not its token {number}")
    if theirs.encode(_SAMPLE, add_special_tokens=False) != model.tokenizer.encode(_SAMPLE, add_special_tokens=False):
        raise _other_tokenizer(model, "it splits text otherwise")


def require_same_weights(written: WrittenWeights | TensorFiles, model: Model) -> None:
    """Compare the weights by the embedding and the last norm, which quantizers leave alone and a fine-tune does not.

    Some rotate the hidden state and fold the norm away. So rows are compared by their products with each other.
    """
    layout, reader = model.layout, model.reader
    norms = [x.name for x in layout.others if len(x.shape) == 1 and "norm" in x.name.replace("ln_f", "norm")]
    for name in (x for x in norms if not (layout.full_name(x).startswith(f"{layout.prefix}.") or is_tower(x))):
        ours, theirs = reader.plain(name).float(), _read(written, name, lambda own, name=name: own.tensor(name))
        if theirs is None or theirs.shape != ours.shape or (theirs == theirs[0]).all():  # Folded away.
            continue
        if not torch.allclose(theirs, ours, _CAST, _CAST * max(float(ours.abs().median()), _LEAST_NORM)):
            raise _other_model(layout, f"its {name} has other values")
    for layer in (layer for layer in layout.layers if layer.is_input_embedding):
        if (theirs := _read(written, layer.tensor, lambda own, layer=layer: own.layer(layer))) is None:
            continue
        bits = written.assignment.get(layer.name, FULL).bits if isinstance(written, WrittenWeights) else 16
        rows = torch.linspace(0, min(len(theirs), layer.rows) - 1, _ROWS, device="cpu").long()
        ours, theirs = (x[rows].cpu() @ x[rows].cpu().T for x in (reader.weight(layer), theirs))
        if (error := float((theirs - ours).norm() / ours.norm())) > _CAST + 4 * 2.0**-bits:
            raise _other_model(layout, f"its embedding differs by {error:.0%}")


def _read(written: WrittenWeights | TensorFiles, name: str, decode: Callable[..., Tensor]) -> Tensor | None:
    if isinstance(written, WrittenWeights):
        return decode(written).float()
    found = written.tensors.get(name)
    return written.read(name, 0, found.shape).float() if found and found.dtype in FLOATS else None


def _text_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**text_settings(config), **config}


def _other_model(layout: Layout, cause: str) -> WorkbenchError:
    return WorkbenchError(f"It is of another model than {layout.name}: {cause}. Give its own source.")


def _other_tokenizer(model: Model, cause: str) -> WorkbenchError:
    return WorkbenchError(f"It has another tokenizer than {model.source.name}: {cause}. Give its own source.")


# Refusing a checkpoint with tensors or a model config that its runtime would apply and our measurement would not.

_Folder = CheckpointWeights | PackedWeights

# Keys of config.json that do not change the logits, or are checked apart.
_BOOKKEEPING = (
    *("_name_or_path", "architectures", "transformers_version", "dtype", "torch_dtype", "use_cache", "auto_map"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "quantization", "quantization_config", "tie_word_embeddings"),
)


def require_all_applied(written: _Folder, layout: Layout) -> None:
    """`layout` is the source's, in whose architecture the decoded weights are run."""
    name, source = written.files.repository.name, layout.config
    ours = source = source["text_config"] if isinstance(written, PackedWeights) and written.is_text_only else source
    if isinstance(written, CheckpointWeights):
        ours = written.target.config.config_files(layout, written.assignment)["config.json"]
    if tensors := [tensor for tensor in written.unread if not _is_idle(tensor, written, layout)]:
        raise WorkbenchError(f"{name} holds {brief(tensors)}, {UNAPPLIED}")
    config = written.files.repository.config
    changed = _changed_keys(config, ours) and _changed_keys(config, source)
    if changed or (changed := _changed_tie(config, ours, written, layout)):
        raise WorkbenchError(
            f"The config of {name} differs from that of {layout.name} in {', '.join(changed[:4])}. We run its weights "
            "under the source's config, so give a source that has the same."
        )


def _is_idle(name: str, written: _Folder, layout: Layout) -> bool:
    """Whether a tensor that we do not read says only what we assume."""
    module, _, leaf = name.rpartition(".")
    if name.endswith(REBUILT_BUFFERS) and (leaf != "bias" or len(written.files.tensors[name].shape) > 1):
        return True
    if layout.is_extra(layout.full_name(name)):  # A multi-token predictor that the source has lost.
        return True
    if _is_tied_head(name, layout):
        embedding = written.layer(next(layer for layer in layout.layers if layer.kind == "embedding"))
        return torch.equal(written.stored(name).float(), embedding.float())
    if leaf in ("g_idx", "weight_g_idx") and (layer := written.quantized_modules.get(module)):
        group = written.assignment[layer.name].group(layer.columns)
        return torch.equal(written.stored(name).long(), torch.arange(layer.columns) // group)
    if leaf in ("weight_zero_point", "bias") and module in written.quantized_modules:
        return not written.stored(name).float().any()
    return False


def _is_tied_head(name: str, layout: Layout) -> bool:
    return layout.tied and (name in layout.dropped or f".{name}".endswith(".lm_head.weight"))


def _changed_tie(config: Mapping[str, Any], ours: Mapping[str, Any], written: _Folder, layout: Layout) -> list[str]:
    """Some tools untie the head, and store a copy of the embedding for it."""
    key = "tie_word_embeddings"
    same = config.get(key) in (None, layout.tied, ours.get(key)) or written.own_head() is not None
    return [] if same or any(_is_tied_head(name, layout) for name in written.unread) else [key]


def _changed_keys(config: Mapping[str, Any], source: Mapping[str, Any]) -> list[str]:
    """Versions of transformers spell the same settings differently, so what it makes of the two decides."""
    from transformers import CONFIG_MAPPING

    changed = list(_differences(config, source))
    if not changed or config.get("model_type") != (kind := source.get("model_type")) or kind not in CONFIG_MAPPING:
        return changed
    try:
        with quiet_transformers():
            read = [CONFIG_MAPPING[kind].from_dict(copy.deepcopy(dict(own))).to_dict() for own in (config, source)]
    except Exception:  # Each config class validates in its own way.
        return changed
    # A key that only one has is none of the model's: transformers has filled those in.
    return list(_differences(read[0], read[1], shared_only=True))


def _differences(one: Mapping[str, Any], other: Mapping[str, Any], shared_only: bool = False) -> Iterator[str]:
    for key in sorted(one.keys() & other.keys() if shared_only else one.keys() | other.keys()):
        if key in _BOOKKEEPING:
            continue
        if key.endswith("_config") and isinstance(one.get(key), Mapping) and isinstance(other.get(key), Mapping):
            yield from (f"{key} > {inner}" for inner in _differences(one[key], other[key], shared_only))
        elif one.get(key) != other.get(key):
            yield key


TOWER, PREDICTOR = "vision tower", "multi-token predictor"  # The parts that a checkpoint may lack.


class OpenedCheckpoint(NamedTuple):
    format: str
    place: Path  # Its folder, or a GGUF file that is not ours.
    files: TensorFiles
    weights: WrittenWeights | None  # None if transformers has to run it.
    recipe: Recipe | None  # That we wrote beside it.
    why_undecoded: str = ""

    @property
    def nbytes(self) -> int:
        return self.files.nbytes

    def content_hash(self, cache: Cache) -> str:
        return self.files.content_hash(cache)

    def seen_text(self, cache: Cache, at_hand: Sensitivity | None = None) -> SeenText | None:
        """Return the hashes of the text that it was fitted to, if they are known."""
        return seen_text_of(self.place, self.recipe, cache, at_hand) if self.recipe else None

    def measured(
        self, reference: Reference, prompts: Sequence[Sequence[int]] = ()
    ) -> tuple[TokenScores, list[list[int]]]:
        """Return its scores against the source, and its greedy continuations of the prompts."""
        runner, weights = reference.runner, self.weights
        if weights is None:
            runner.unload()  # The other process needs the room.
            try:
                with answers_of(self.place, reference.sequences, prompts, runner.runtime) as answers:
                    return reference.against(answers.logits), answers.continuations
            except WorkbenchError as error:
                raise WorkbenchError(f"{self.why_undecoded}. And {error}") from error
        return measured_with(weights, self.files.repository.name, reference, prompts)

    def optional_bytes(self, layout: Layout) -> Counter[str]:
        """Return the bytes that it holds of each part that a checkpoint may lack."""
        found = Counter[str]()
        for name, tensor in self.files.tensors.items():
            if part := optional_part(name, layout):
                found[part] += tensor.nbytes
        return found


def measured_with(
    weights: WrittenWeights, name: object, reference: Reference, prompts: Sequence[Sequence[int]]
) -> tuple[TokenScores, list[list[int]]]:
    runner = reference.runner
    with within_range(runner, weights.dtype, name):
        scores = reference.compare(weights)
    if not prompts:
        return scores, []
    with runner.using(weights):
        return scores, continuations(runner.whole(), prompts, runner.device)


def optional_part(tensor: str, layout: Layout) -> str | None:
    """Return the part that a tensor belongs to, unless it is one of the text model. GGUF calls the blocks `blk`."""
    name = f"{layout.prefix}.{tensor.removeprefix('blk.')}" if tensor.startswith("blk.") else layout.full_name(tensor)
    return TOWER if is_tower(name) else PREDICTOR if layout.is_extra(name) else None


def open_checkpoint(place: PathLike, model: Model) -> OpenedCheckpoint:
    """Refuse one that is broken, or is of another model or tokenizer than `model`."""
    found = located(place)
    opened = _file(found, model) if isinstance(found, Path) else _folder(found, model)
    if not _names_weights(opened.recipe):
        require_same_weights(opened.weights or opened.files, model)
    # A report names the folder as the user gave it.
    holds_it = (given := as_path(place)).resolve() in (opened.place.resolve(), opened.files.repository.folder.resolve())
    return opened._replace(place=given) if holds_it and given.is_dir() else opened


def _file(path: Path, model: Model) -> OpenedCheckpoint:
    is_ours = any(own.codec.container.is_named_as_ours(path.name) for own in TARGETS.values())
    recipe = _our_recipe(Repository(path.parent), model) if is_ours else None
    weights = written_weights(path, model)
    return OpenedCheckpoint(weights.target.name, path.parent if recipe else path, weights.files, weights, recipe)


def _folder(repository: Repository, model: Model) -> OpenedCheckpoint:
    # The small files first, so that the wrong model is not downloaded.
    recipe = _our_recipe(repository, model)
    require_same_shape(repository.config, model.layout)
    if not _names_weights(recipe):
        require_same_tokenizer(repository, model)
    small = (file for file in repository.files if file.endswith((".json", ".py")))
    codec = recipe.configured_target.codec if recipe else None
    open_files = codec.container.open if isinstance(codec, TensorCodec) else SafetensorsFiles
    for file in (*open_files(repository).files, *small):
        repository.fetch(file)
    local = Repository(repository.folder)
    files = open_files(local)
    for fault in scale_findings(files):
        raise WorkbenchError(f"{fault.modules} in {repository.name}: {fault.problem} {fault.remedy}")
    try:
        name, weights = _decoded(local, model)
    except (TransientError, WrongShapeError):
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
