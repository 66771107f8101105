"""llama.cpp's converter as a reference for our own GGUF files. It runs in this process, which saves its imports."""

import importlib
import json
import re
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import gguf

from tests.support.llama_cpp import CHECKOUT

_TYPES = {"bf16": "MOSTLY_BF16", "f16": "MOSTLY_F16", "f32": "ALL_F32", "q8_0": "MOSTLY_Q8_0"}
PRE_FILE = "pre_tokenizer.txt"  # A tiny tokenizer's note of which real one it imitates.


def convert(model_folder, out_file, outtype="bf16", pre=None, vocab_only=False, byte_level=False, mmproj=False):
    """The converter knows byte-level tokenizers by a hash, so a tiny one needs `pre`, or a PRE_FILE in its folder.

    With `byte_level`, the tokenizer is read as GPT-2's whatever the family's own is.
    """
    folder = Path(model_folder)
    if pre is None and (folder / PRE_FILE).exists():
        pre = (folder / PRE_FILE).read_text()
    with _conversion() as conversion:
        config = conversion.ModelBase.load_hparams(folder, False)
        config = json.loads((folder / "config.json").read_text()) | config  # transformers drops old keys that it reads.
        if config["model_type"] == "mimo_v2_flash":  # It fails on the ropes as transformers gives them.
            config["rope_parameters"] |= config["rope_parameters"]["full_attention"]
        architecture = conversion.get_model_architecture(config, conversion.ModelType["MMPROJ" if mmproj else "TEXT"])
        kind = conversion.get_model_class(architecture, mmproj=mmproj)
        identify = (lambda *_: pre) if pre else conversion.TextModel.get_vocab_base_pre
        own = {"set_vocab": conversion.TextModel._set_vocab_gpt2} if byte_level else {}
        # As with --no-mtp. Some classes count a multi-token predictor whether or not the weights have one.
        own["no_mtp"] = not any(re.search(rb"enorm|mtp\.", _opening(path)) for path in folder.glob("*.safetensors"))
        with mock.patch.object(conversion.TextModel, "get_vocab_base_pre", identify), mock.patch.multiple(kind, **own):
            model = kind(folder, conversion.base.gguf.LlamaFileType[_TYPES[outtype]], Path(out_file), hparams=config)
            for mask in [name for name in model.model_tensors if re.fullmatch(r"h\.\d+\.attn\.bias", name)]:
                del model.model_tensors[mask]  # It fails on those that the published GPT-2 stores.
            if vocab_only:
                model.write_vocab()
            else:
                model.write()
    return Path(out_file)


def _opening(path):
    with path.open("rb") as stream:
        return stream.read(int.from_bytes(stream.read(8), "little"))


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


_THEIRS = {}  # The modules of the checkout's own `gguf` package, which is newer than the installed one.


@contextmanager
def _conversion():
    def taken_out():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "gguf"}

    assert (CHECKOUT / "conversion").is_dir(), "llama.cpp's converter is missing. `make test` fetches it."
    installed = taken_out()
    sys.modules.update(_THEIRS)
    try:
        with mock.patch.object(sys, "path", [str(CHECKOUT), str(CHECKOUT / "gguf-py"), *sys.path]):
            yield importlib.import_module("conversion")
    finally:
        _THEIRS.update(taken_out())
        sys.modules.update(installed)
