"""Images through the processor of a vision-language model. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.config import text_settings
from workbench.checkpoint.opening import tokenizer_folder
from workbench.checkpoint.side_files import PROCESSOR_FILES, SideFiles
from workbench.checkpoint.source import WeightSource
from workbench.errors import WorkbenchError, first_line
from workbench.text.packing import ImageTokens, Piece
from workbench.text.templates import Template
from workbench.text.turns import Chat, ChatImage, open_image

if TYPE_CHECKING:
    from torch import Tensor

_FRAME = 2  # Special tokens on each side of an image's placeholders, which open and close it.
_WITHOUT_IMAGES = "or leave the images out of the text"


def sees_images(source: WeightSource) -> bool:
    return any(key.startswith(("vision_", "visual", "vit_")) and value for key, value in source.config.items())


class Processor:
    """It is loaded when the first image needs it."""

    def __init__(self, source: WeightSource, files: SideFiles, trust_remote_code: bool) -> None:
        self._source, self._files, self._trust_remote_code = source, files, trust_remote_code

    @cached_property
    def template(self) -> Template:
        processor = self._processor
        if not (template := Template(processor if processor.chat_template else processor.tokenizer)).exists:
            raise WorkbenchError(
                f"{self._source.name} has no chat template to place images by. Add one, {_WITHOUT_IMAGES}."
            )
        return template

    def encode(self, text: str, files: Sequence[bytes], place: str) -> Piece:
        """The tokens of a rendered chat, with those of each image as one item."""
        tokens = self._process(text, files, place)["input_ids"][0].tolist()
        places = [index for index, token in enumerate(tokens) if token == self._placeholder]
        counts = [self._placeholders_of(file, place) for file in files] if files[1:] else [len(places)]
        if sum(counts) != len(places) or not all(counts):
            raise WorkbenchError(
                f"The processor of {self._source.name} does not give each image in {place} tokens of its own. "
                f"Put images in the user's turns, one to a row, {_WITHOUT_IMAGES}."
            )
        special, piece, done = self._processor.tokenizer.added_tokens_decoder, Piece(), 0
        for file, count in zip(files, counts, strict=True):
            start, end, places = places[0], places[count - 1] + 1, places[count:]
            for _ in range(_FRAME):
                start -= start > done and tokens[start - 1] in special
                end += end < (places[0] - 1 if places else len(tokens)) and tokens[end] in special
            piece += [*tokens[done:start], ImageTokens(tuple(tokens[start:end]), file)]
            done = end
        return piece + tokens[done:]

    def inputs(self, tokens: Tensor, images: tuple[bytes, ...]) -> dict[str, Tensor]:
        """The model's arguments besides the tokens, for one sequence as a batch of one."""
        made = self._alone(images, "a sequence")
        own = made.pop("input_ids")
        if (own == self._placeholder).sum() != (tokens == self._placeholder).sum():
            raise WorkbenchError(
                f"The processor of {self._source.name} gives an image other tokens than when the text was analysed. "
                "Pass that processor as tokenizer=, or analyze again."
            )
        for name in [name for name in made if name.endswith("token_type_ids")]:
            types = dict(zip(own[0].tolist(), made[name][0].tolist(), strict=True))
            made[name] = made[name].new_tensor([[types.get(token, 0) for token in tokens.tolist()]])
        made.pop("attention_mask", None)
        return made

    @cached_property
    def _processor(self) -> Any:
        cause = f"{self._source.name} has no processor for images"
        remedy = f"Put its preprocessor_config.json in the folder or pass it as tokenizer=, {_WITHOUT_IMAGES}."
        if not list(self._files.only(*PROCESSOR_FILES)):
            raise WorkbenchError(f"{cause}. {remedy}")
        with tokenizer_folder(self._source, self._files) as folder:
            try:
                processor = _load_processor(folder, self._source.layout.model_type, self._trust_remote_code)
            except Exception as error:  # Each of its parts has errors of its own.
                reason = first_line(error).partition(". ")[0]
                raise WorkbenchError(
                    f"Cannot load the processor of {self._source.name} ({reason}). Install what it asks "
                    f"for, pass --trust-remote-code if it has its own code, {_WITHOUT_IMAGES}."
                ) from error
        if getattr(processor, "image_processor", None) is None:
            raise WorkbenchError(f"{cause}. {remedy}")
        return processor

    @cached_property
    def _placeholder(self) -> int:
        """The token that the model replaces by a part of an image."""
        config = text_settings(self._source.config)
        given = (config[key] for key in ("image_token_id", "image_token_index") if config.get(key) is not None)
        return next(given, getattr(self._processor, "image_token_id", -1))

    def _placeholders_of(self, file: bytes, place: str) -> int:
        return int((self._alone([file], place)["input_ids"] == self._placeholder).sum())

    def _alone(self, files: Sequence[bytes], place: str) -> dict[str, Tensor]:
        chat = Chat([{"role": "user", "content": [*(ChatImage(file, None) for file in files), "?"]}], place=place)
        return self._process(self.template.render(chat).text, files, place)

    def _process(self, text: str, files: Sequence[bytes], place: str) -> dict[str, Tensor]:
        processor = self._processor
        try:
            images = [[open_image(file) for file in files]]
            made = processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
        except Exception as error:  # Each processor checks its input in its own way.
            raise WorkbenchError(
                f"The processor of {self._source.name} rejects {place} ({first_line(error)}). Fix or remove that row."
            ) from error
        if "cross_attention_mask" in made:
            raise WorkbenchError(
                f"{self._source.name} sees images by cross-attention, which sequences cannot hold. "
                "Leave the images out of the text."
            )
        return dict(made)


def _load_processor(folder: Path, model_type: str, trust_remote_code: bool) -> Any:
    from transformers import CONFIG_MAPPING, PROCESSOR_MAPPING, AutoProcessor

    try:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except ImportError:
        # Images need only Pillow. The part for video, which we never call, needs torchvision.
        with suppress(Exception):
            kind = PROCESSOR_MAPPING[CONFIG_MAPPING[model_type]]
            parts = [name for name in kind.get_attributes() if name != "video_processor"]
            members = {"get_attributes": staticmethod(lambda: parts), "video_processor": None}
            reduced: Any = type(kind.__name__, (kind,), members)
            return reduced.from_pretrained(folder, trust_remote_code=trust_remote_code)
        raise
