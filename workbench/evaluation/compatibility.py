"""Refusing a checkpoint of another model or tokenizer, whose KL would say nothing about its quantization."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoint.config import is_text_form, text_settings
from workbench.checkpoint.layout import Layout
from workbench.checkpoint.recognise import is_tower
from workbench.checkpoint.repository import Repository
from workbench.checkpoint.side_files import TOKENIZER_FILES, SideFiles
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.checkpoint.tokenizer import load_tokenizer
from workbench.errors import WorkbenchError
from workbench.model.checkpoint_weights import FLOATS, WrittenWeights
from workbench.model.model import Model
from workbench.schemes.scheme import FULL

_SHAPE_KEYS = ("model_type", "vocab_size", "hidden_size", "n_embd", "num_hidden_layers", "n_layer")
_SAMPLE = "The 12,345 Quick foxes\tweren't naïve.\n\n    def f(x): return x**2  # Привет, 世界"
_ROWS = 256
_CAST = 2**-7  # Twice what a cast to bfloat16 can change.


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
    """By the embedding and the last norm, which quantizers leave alone and a fine-tune does not.

    Some rotate the hidden state and fold the norm away. So rows are compared by their products with each other.
    """
    layout, reader = model.layout, model.reader
    norms = [x.name for x in layout.others if len(x.shape) == 1 and "norm" in x.name.replace("ln_f", "norm")]
    for name in (x for x in norms if not (layout.full_name(x).startswith(f"{layout.prefix}.") or is_tower(x))):
        ours, theirs = reader.plain(name).float(), _read(written, name, lambda own, name=name: own.tensor(name))
        if theirs is None or theirs.shape != ours.shape or (theirs == theirs[0]).all():  # Folded away.
            continue
        if not torch.allclose(theirs, ours, _CAST, _CAST * float(ours.abs().median())):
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
