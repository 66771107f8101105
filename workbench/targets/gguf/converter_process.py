"""Runs a llama.cpp checkout's converter so that it writes a header, and then only the tensors that it is asked for.

This is a script, since the checkout has a `gguf` package of its own:

    python converter_process.py CHECKOUT SETTINGS_AS_JSON [the converter's arguments]

It prints a line when the header is written. For each name that it reads it writes that tensor beside the header,
under its number, and prints another line. The converter is lazy, so it reads no weight before that.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn


def main(checkout: str, settings: str, *arguments: str) -> None:
    answers, stated = os.fdopen(os.dup(1), "w"), json.loads(settings)
    os.dup2(2, 1)  # What the converter prints is its log.
    sys.path.insert(0, checkout)
    converter = importlib.import_module("convert_hf_to_gguf")

    def serve(writer: Any, **_: object) -> None:
        writer.write_ti_data_to_file()
        writer.fout[0].flush()
        numbers = {name: number for number, name in enumerate(writer.tensors[0])}
        print(file=answers, flush=True)
        for name in map(str.strip, sys.stdin):
            with Path(f"{writer.fout[0].name}.{numbers[name]}").open("wb") as stream:
                writer.tensors[0].pop(name).tensor.tofile(stream)
            print(file=answers, flush=True)

    converter.gguf.GGUFWriter.write_tensors_to_file = serve
    converter.ModelBase.no_mtp = not stated["has_predictor"]  # Else it counts one that the weights lack.
    if not stated["with_vocabulary"]:
        converter.ModelBase.write = _without_vocabulary(converter.ModelBase.write)
    converter.torch.load = _refusal("it would unpickle a file")
    if not stated["trust_remote_code"]:  # For some families the converter trusts it unasked.
        modules: Any = importlib.import_module("transformers.dynamic_module_utils")
        modules.get_cached_module_file = _refusal("it would run the model's own code, which needs --trust-remote-code")
    sys.argv = ["convert_hf_to_gguf.py", *arguments]
    converter.main()


def _without_vocabulary(write: Any) -> Any:
    """The converter stops at a tokenizer whose hash it does not know, or whose tokenizer.model was not saved."""

    def bare(model: Any) -> None:
        model.set_vocab = lambda: model.gguf_writer.add_tokenizer_model("none")
        write(model)

    return bare


def _refusal(words: str) -> Any:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise PermissionError(words)

    return refuse


if __name__ == "__main__":
    main(*sys.argv[1:])
