"""Conversations, from the dialects of OpenAI, Anthropic and ShareGPT into the one that chat templates read."""

import base64
import io
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError, first_line
from workbench.util.files import as_path, parse_json, read_bytes

# Images in rows. They are read only if the model sees images and their row is drawn.

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
MAX_IMAGE_BYTES = 50_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow hands some others to outside programs.
_KEYS = ("bytes", "image", "image_url", "source", "base64", "data", "url", "path")
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{64,}={0,2}\s*")


class ChatImage(NamedTuple):
    source: Any  # A path, a URL, base64, bytes or a PIL image. None if the row only marks its place.
    folder: Path | None  # What a path is relative to. None for rows from the Hub, which may not name local files.

    @classmethod
    def of(cls, value: Any, folder: Path | None) -> "ChatImage":
        """Make an image from a part of a message, or a cell of a data set."""
        while isinstance(value, Mapping):
            value = next((value[key] for key in _KEYS if value.get(key) is not None), None)
        return cls(value, folder)

    def locate(self, place: str) -> Any:
        """The path of its file, or else the source itself."""
        source = self.source
        if source is None:
            raise WorkbenchError(f"{place} marks the place of an image, and gives none. Add it to the row's `images`.")
        if not isinstance(source, str | Path) or _is_base64(source):
            return source
        name = str(source).strip().removeprefix("file://")
        if _URL.match(name) or self.folder is None:
            raise WorkbenchError(
                f"{place} has the image {name[:200]}, and images are not fetched. "
                "Download it, and give its path or a data URL in a local file."
            )
        path = self.folder / as_path(name.replace("\\", "/"))
        if len(name) > 4096 or "\0" in name or not path.is_file():
            raise WorkbenchError(
                f"{place} has the image {name[:200]}, which is not in {self.folder.absolute()}. Check the path."
            )
        return path

    def read(self, place: str) -> bytes:
        """The image's file, which is known to open."""
        source, images = self.locate(place), sys.modules.get("PIL.Image")
        try:
            if isinstance(source, Path):
                source = read_bytes(source, MAX_IMAGE_BYTES)
            elif isinstance(source, str):
                source = base64.b64decode(source.rpartition(",")[2])
            elif images and isinstance(source, images.Image):
                _upright(source).save(stream := io.BytesIO(), "PNG")
                source = stream.getvalue()
            open_image(source)
        except WorkbenchError:
            raise
        except Exception as error:  # Each of Pillow's decoders has errors of its own.
            reason = re.sub(" <.*>", "", first_line(error))
            raise WorkbenchError(
                f"{place} has an image that cannot be opened ({reason}). Save it as PNG or JPEG."
            ) from None
        if len(source) > MAX_IMAGE_BYTES:
            raise WorkbenchError(f"{place} has an image of more than {MAX_IMAGE_BYTES:,} bytes. Make it smaller.")
        return bytes(source)


def open_image(file: bytes) -> Any:
    from PIL import Image

    return _upright(Image.open(io.BytesIO(file), formats=_FORMATS))


def _upright(image: Any) -> Any:
    """Turn an image upright, as transformers' own `load_image` gives it to a processor."""
    from PIL import ImageOps

    return ImageOps.exif_transpose(image).convert("RGB")


def _is_base64(source: str | Path) -> bool:
    return isinstance(source, str) and (source.startswith("data:") or bool(_BASE64.fullmatch(source)))


# `role` and `content`, and perhaps `reasoning_content`, `tool_calls`, `tool_call_id` and `name`.
# The content is a string or, if it has images, a list of strings and ChatImages.
Turn = dict[str, Any]

REASONING = ("reasoning_content", "reasoning", "thinking", "thought", "thoughts")
_CONTENT = ("content", "value", "text", "parts")
_CALLS = ("tool_calls", "function_call")
_READ = ("role", "from", "name", "tool_call_id", "images", *_CONTENT, *REASONING, *_CALLS)
_ROLES = {"human": "user", "prompter": "user", "developer": "system"}
_ROLES |= dict.fromkeys(("gpt", "bot", "model"), "assistant")
_ROLES |= dict.fromkeys(("function", "observation", "function_response", "tool_response", "ipython"), "tool")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_MARK = re.compile(r"<image>\n?")  # LLaVA's, which most data sets follow.
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # What is left of an emoji cut in two. Tokenizers fail on it.


class Chat(list[Turn]):
    """Turns, with the tools that the assistant may call."""

    def __init__(self, turns: Iterable[Turn], tools: Sequence[Any] = (), place: str = "A conversation") -> None:
        super().__init__(turns)
        self.tools, self.place = list(tools), place
        self.is_caption = False  # The row was an image and plain text, which is all that a text-only model gets.

    def with_turns(self, turns: Iterable[Turn]) -> "Chat":
        return Chat(turns, self.tools, self.place)

    @property
    def images(self) -> list[ChatImage]:
        return [part for turn in self for part in parts_of(turn) if isinstance(part, ChatImage)]

    def without_images(self) -> "Chat":
        return self.with_turns(turn | {"content": text_of(turn)} for turn in self)

    def texts(self) -> list[str]:
        """All of its words, in order."""
        found = [json_text(self.tools)] if self.tools else []
        for turn in self:
            found += [turn["reasoning_content"]] if "reasoning_content" in turn else []
            found += [text_of(turn), *(json_text(call["function"]) for call in turn.get("tool_calls", ()))]
        return found


@dataclass
class Origin:
    """This records where rows come from, and what of them was not used."""

    folder: Path | None = Path()
    left_out: dict[str, None] = field(default_factory=dict)

    def leave_out(self, *names: str) -> None:
        self.left_out |= dict.fromkeys(names)


def field_name(key: object) -> str:
    return str(key).strip().lower()


def fields_of(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {field_name(key): value for key, value in row.items()}


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, Mapping) and {"role", "from"} & fields_of(turn).keys() for turn in value
    )


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return value != value  # pandas writes NaN for an empty cell.
    return value is None or (isinstance(value, str) and not value.strip()) or (isinstance(value, list) and not value)


def words(value: Any) -> str:
    if isinstance(value, Mapping | list):
        value = json_text(value)
    return "" if value is None else _HALF_CHARACTER.sub("\ufffd", str(value))


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def parts_of(turn: Turn) -> list[str | ChatImage]:
    return [turn["content"]] if isinstance(turn["content"], str) else turn["content"]


def text_of(turn: Turn) -> str:
    return "".join(part for part in parts_of(turn) if isinstance(part, str))


def chat_of(turns: Sequence[Any], tools: Any, images: Sequence[Any], place: str, origin: Origin) -> Chat:
    """`tools` and `images` are those that the row gives beside its turns."""
    read = [turn for given in turns for turn in _turns(fields_of(given), place, origin)]
    if images and read:
        _place_images(read, [ChatImage.of(image, origin.folder) for image in images], place)
    for turn in read:
        if not any(isinstance(part, ChatImage) for part in turn["content"]):
            turn["content"] = text_of(turn)
    return Chat(read, [_tool(tool, place) for tool in _objects(tools, f"The tools in {place}")], place)


def _turns(given: Mapping[str, Any], place: str, origin: Origin) -> list[Turn]:
    """Anthropic's turns hold the results of tools, which become turns of their own."""

    def first(*names: str) -> Any:
        return next((given[name] for name in names if not is_blank(given.get(name))), None)

    role = words(first("role", "from")).strip().lower()
    content = next((given[key] for key in _CONTENT if given.get(key) is not None), None)
    reasoning, calls = [words(first(*REASONING))], _objects(first(*_CALLS), f"The tool calls in {place}")
    if role in ("function_call", "tool_call"):
        role, content, calls = "assistant", None, _objects(content, f"The tool calls in {place}")
    role, results = _ROLES.get(role, role), []
    images = first("images") or []
    parts: list[Any] = [ChatImage.of(x, origin.folder) for x in (images if isinstance(images, list) else [images])]
    if role == "tool" and not (isinstance(content, list) and all(map(_is_part, content))):
        content = words(content)  # Any JSON value can be a result.
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, Mapping):
            parts.append(words(part))
        elif (kind := _kind(part)) in _IMAGE_PARTS:
            parts.append(ChatImage.of(part, origin.folder))
        elif kind in REASONING:
            thought: Any = part.get(kind) or part.get("text")
            reasoning += [words(x.get("text")) for x in thought] if _are_objects(thought) else [words(thought)]
        elif kind == "tool_use":
            calls.append(part)
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            results += _turns(result, place, origin)
        elif part.get("text") is not None:
            parts.append(words(part["text"]))
        elif not isinstance(content, list):  # An answer in JSON.
            parts.append(words(part))
        elif not all(map(is_blank, part.values())):
            origin.leave_out(f"{kind or 'untyped'} parts")
    origin.leave_out(*(f"`{key}` of turns" for key, value in given.items() if key not in _READ and is_prose(value)))
    turn: Turn = {"role": role, "content": [part for part in parts if part]}
    turn |= {"reasoning_content": "".join(reasoning)} if "".join(reasoning).strip() else {}
    turn |= {"tool_calls": [_call(call, place) for call in calls]} if calls else {}
    turn |= {key: words(given[key]) for key in ("name", "tool_call_id") if not is_blank(given.get(key))}
    return results if results and not turn["content"] else [*results, turn]


def is_prose(value: Any) -> bool:
    """More than a label or a number."""
    if isinstance(value, Mapping | list):
        return any(map(is_prose, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and (len(value.split()) > 2 or (len(value) > 8 and not value.isascii()))


def _kind(part: Mapping[str, Any]) -> str:
    return words(part.get("type")) or next((kind for kind in _IMAGE_PARTS if part.get(kind) is not None), "")


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping) and _kind(value) in ("text", *_IMAGE_PARTS)


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)


def _objects(value: Any, what: str) -> list[Any]:
    """Data sets keep these as JSON in strings too, since their shapes vary from row to row."""

    def parsed(item: Any) -> Any:
        return parse_json(item, what) if isinstance(item, str) and item.strip() else item

    value = parsed(value)
    found = [] if is_blank(value) else list(map(parsed, value if isinstance(value, list) else [value]))
    if not _are_objects(found):
        raise WorkbenchError(f"{what} are not JSON objects. Give each as an object with a `name`.")
    return found


def _function(given: Mapping[str, Any], place: str) -> dict[str, Any]:
    function = given["function"] if isinstance(given.get("function"), Mapping) else given
    if not isinstance(function.get("name"), str):
        raise WorkbenchError(f"{place} has a tool or a tool call without a `name`. Fix or remove that row.")
    return _cleaned(function)


def _tool(given: Mapping[str, Any], place: str) -> dict[str, Any]:
    function = _function(given, place)
    function.pop("type", None)
    if "input_schema" in function:
        function["parameters"] = function.pop("input_schema")
    if isinstance(function.get("parameters"), str):
        function["parameters"] = _cleaned(parse_json(function["parameters"], f"The tools in {place}"))
    return {"type": "function", "function": function}


def _call(given: Mapping[str, Any], place: str) -> dict[str, Any]:
    function = _function(given, place)
    arguments: Any = next((function[key] for key in ("arguments", "input", "parameters") if key in function), {})
    if isinstance(arguments, str):
        with suppress(WorkbenchError):  # Models do write broken JSON, and logs keep it.
            arguments = _cleaned(parse_json(arguments or "{}", place), keep_nulls=True)
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | ({"id": words(given["id"])} if given.get("id") else {})


def _cleaned(value: Any, keep_nulls: bool = False) -> Any:
    """Arrow gives each object the keys of all others in its column, with null."""
    if isinstance(value, Mapping):
        return {words(k): _cleaned(v, keep_nulls) for k, v in value.items() if keep_nulls or v is not None}
    if isinstance(value, list):
        return [_cleaned(item, keep_nulls) for item in value]
    return value if value is None or isinstance(value, int | float) else words(value)


def _place_images(turns: list[Turn], images: list[ChatImage], place: str) -> None:
    """Put the images at the empty image parts, or else at `<image>`, or else at the start of the first question."""

    def places() -> list[tuple[list[Any], int]]:
        contents = [turn["content"] for turn in turns]
        return [(x, i) for x in contents for i, part in enumerate(x) if _is_unfilled(part)]

    if not places():
        for turn in (turn for turn in turns if turn["role"] != "assistant"):
            turn["content"] = [piece for part in turn["content"] for piece in _split_at_marks(part)]
    if not (marked := places()):
        if not Chat(turns).images:  # Else the row lists those of its turns again.
            next((turn for turn in turns if turn["role"] == "user"), turns[0])["content"][:0] = images
    elif len(marked) == len(images):
        for (content, index), image in zip(marked, images, strict=True):
            content[index] = image
    else:
        raise WorkbenchError(f"{place} marks {len(marked)} places for {len(images)} images. Mark one for each.")


def _split_at_marks(part: str | ChatImage) -> list[str | ChatImage]:
    if isinstance(part, ChatImage):
        return [part]
    return [x for text in _IMAGE_MARK.split(part) for x in (text, ChatImage(None, None)) if x][:-1]


def _is_unfilled(part: str | ChatImage) -> bool:
    return isinstance(part, ChatImage) and part.source is None
