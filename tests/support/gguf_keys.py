"""The keys of a GGUF file, as we and llama.cpp's converter write them."""

import gguf

from tests.support import gguf_converter
from workbench.checkpoint.opening import open_source
from workbench.targets.gguf import metadata
from workbench.targets.gguf.vocabulary import add_vocabulary


def write_keys(folder, path, layout=None):
    """A GGUF file without tensors."""
    from transformers import AutoTokenizer

    layout = layout or open_source(folder).layout
    writer = gguf.GGUFWriter(path, metadata.known_family(layout).architecture)
    metadata.add_hyperparameters(writer, layout)
    metadata.add_sampling(writer, folder)
    add_vocabulary(writer, layout, folder, AutoTokenizer.from_pretrained(folder))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def compared_keys(path, *also):
    """The other `general` keys describe the model and its maker."""
    keys = gguf_converter.keys_of(path)
    return {
        x: keys[x] for x in keys if x.startswith(("general.sampling", "general.arch", *also)) or "general." not in x
    }
