"""A model's tokenizer, to and from its files."""

import copy
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench.checkpoint.places import open_repository
from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.source import WeightSource
from workbench.errors import WorkbenchError, first_line
from workbench.util.files import read_json_object

# Large files that no tokenizer reads.
_UNRELATED = ("*.pt", "*.pth", "*.bin", "*.pkl", "*.md", "*.png", "*.jpg", "*.gif", "*.mp4", "*.pdf")


def tokenizer_files(tokenizer: Any) -> SideFiles:
    """Of a tokenizer or processor in memory, or of the one in a folder or on the Hub."""
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

    if isinstance(tokenizer, str | os.PathLike):
        files = SideFiles.of(open_repository(tokenizer)).of_tokenizer()
        if not files.has_tokenizer:
            raise WorkbenchError(f"{tokenizer} holds no tokenizer. Give tokenizer= the folder or Hub id of one.")
        return files
    if not isinstance(tokenizer, PreTrainedTokenizerBase | ProcessorMixin):
        raise WorkbenchError(
            f"The tokenizer is an object of type {type(tokenizer).__name__}. "
            "Pass a transformers tokenizer or processor, or its folder or Hub id."
        )
    with tempfile.TemporaryDirectory() as folder:
        copy.deepcopy(tokenizer).save_pretrained(folder)
        return SideFiles.read_from(Path(folder))


@contextmanager
def tokenizer_folder(source: WeightSource, files: SideFiles) -> Iterator[Path]:
    """What transformers needs to load a tokenizer or a processor."""
    from workbench.checkpoint.architecture import loadable_folder, quiet_transformers

    needed = files.without("*/*", *_UNRELATED).updated(files.only("additional_chat_templates/*"))
    with loadable_folder(source.config, needed) as folder, quiet_transformers():
        yield folder


def load_tokenizer(source: WeightSource, files: SideFiles, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    remedy = "Pass tokenizer=" if source.lineage.form == "memory" else "Put its tokenizer files in the folder"
    remedy += "; if it has its own code, pass --trust-remote-code."
    absent = f"{source.name} has no tokenizer"
    with tokenizer_folder(source, files) as folder:
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            cause = f"Cannot load the tokenizer of {source.name} ({first_line(error)})"
            raise WorkbenchError(f"{cause if files.has_tokenizer else absent}. {remedy}") from error
        if len(tokenizer) < 16:  # Without files, transformers makes an empty tokenizer.
            raise WorkbenchError(f"{absent}. {remedy}")
        if not getattr(tokenizer, "chat_template", None) and (folder / "chat_template.json").exists():
            tokenizer.chat_template = read_json_object(folder / "chat_template.json").get("chat_template")
    return tokenizer
