"""llama.cpp's converter, from the copy that auto-round bundles, as a reference for our own GGUF files."""

import importlib
import importlib.util
import json
import sys
import types
from pathlib import Path
from unittest import mock

import gguf

_TYPES = {"bf16": "MOSTLY_BF16", "f16": "MOSTLY_F16", "f32": "ALL_F32", "q8_0": "MOSTLY_Q8_0"}
PRE_FILE = "pre_tokenizer.txt"  # A tiny tokenizer's note of which real one it imitates.


def convert(model_folder, out_file, outtype="bf16", pre=None, vocab_only=False, byte_level=False):
    """The converter knows byte-level tokenizers by a hash, so a tiny one needs `pre`, or a PRE_FILE in its folder.

    With `byte_level`, the tokenizer is read as GPT-2's whatever the family's own is.
    """
    conversion, folder = _conversion(), Path(model_folder)
    if pre is None and (folder / PRE_FILE).exists():
        pre = (folder / PRE_FILE).read_text()
    config = conversion.ModelBase.load_hparams(folder, False)
    config = json.loads((folder / "config.json").read_text()) | config  # transformers drops old keys that it reads.
    with mock.patch.multiple(gguf, MODEL_ARCH=_Lenient(gguf.MODEL_ARCH), MODEL_TENSOR=_Lenient(gguf.MODEL_TENSOR)):
        kind = conversion.get_model_class(conversion.get_model_architecture(config, conversion.ModelType.TEXT))
    identify = (lambda *_: pre) if pre else conversion.TextModel.get_vocab_base_pre
    own = {"set_vocab": conversion.TextModel._set_vocab_gpt2} if byte_level else {}
    # Qwen's classes insist on a multi-token predictor unless they are told that there is none.
    own["no_mtp"] = kind.no_mtp or "Qwen" in kind.__name__
    with mock.patch.object(conversion.TextModel, "get_vocab_base_pre", identify), mock.patch.multiple(kind, **own):
        model = kind(folder, gguf.LlamaFileType[_TYPES[outtype]], Path(out_file), eager=True, hparams=config)
        # This copy trips over the causal masks in GPT-2's published file, which it means to leave out.
        model.model_tensors = {k: v for k, v in model.model_tensors.items() if not k.endswith(".attn.bias")}
        if vocab_only:
            model.write_vocab()
        else:
            model.write()
    return Path(out_file)


def keys_of(path):
    """Each key of a GGUF file, with its types and its value."""
    fields = gguf.GGUFReader(path).fields
    return {key: (field.types, field.contents()) for key, field in fields.items() if not key.startswith("GGUF.")}


def with_keys(path, out_file, keys):
    """Copy a GGUF file with other or further keys. One that is set to None is dropped."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(out_file, reader.fields["general.architecture"].contents())
    stated = keys_of(path)
    for key, value in ({key: value for key, (_, value) in stated.items()} | keys).items():
        if value is not None and key != "general.architecture":
            kinds = stated[key][0] if key in stated else [gguf.GGUFValueType.get_type(value)]
            writer.add_key_value(key, value, *kinds)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(out_file)


class _Lenient:
    """The converter's modules also define families that the `gguf` release does not list yet."""

    def __init__(self, members):
        self.members = members

    def __getattr__(self, name):
        return getattr(self.members, name, name)


def _conversion():
    """It imports its own modules as the top-level package `conversion`."""
    if "conversion" not in sys.modules:
        root = Path(importlib.util.find_spec("auto_round").origin).parent
        helper = "auto_round.utils.path_safety"
        # Importing auto_round takes seconds and patches transformers. The converter needs this one file of it.
        stand_in = {}
        if "auto_round" not in sys.modules:
            stand_in = {name: types.ModuleType(name) for name in ("auto_round", "auto_round.utils")}
            stand_in[helper] = _load(helper, root / "utils/path_safety.py")
        sys.modules.update(stand_in)
        try:
            _load("conversion", root / "export/export_to_gguf/conversion/__init__.py")
        finally:
            for name in stand_in:
                del sys.modules[name]
    return sys.modules["conversion"]


def _load(name, file):
    spec = importlib.util.spec_from_file_location(name, file)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
