"""Refusing a checkpoint with tensors or a model config that its runtime would apply and our measurement would not."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from workbench.checkpoint.config import quiet_transformers
from workbench.checkpoint.families import REBUILT_BUFFERS
from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError
from workbench.model.checkpoint_weights import UNAPPLIED, CheckpointWeights
from workbench.model.packed_weights import PackedWeights
from workbench.util.names import brief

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
