"""Pictures in rows. They are read only if the model sees pictures and their row is drawn."""

import base64
import io
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError, first_line
from workbench.util.files import as_path, read_bytes

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
MAX_PICTURE_BYTES = 50_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow hands some others to outside programs.
_KEYS = ("bytes", "image", "image_url", "source", "base64", "data", "url", "path")
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{64,}={0,2}\s*")


class Picture(NamedTuple):
    source: Any  # A path, a URL, base64, bytes or a PIL image. None if the row only marks its place.
    folder: Path | None  # What a path is relative to. None for rows from the Hub, which may not name local files.

    @classmethod
    def of(cls, value: Any, folder: Path | None) -> "Picture":
        """From a part of a message, or a cell of a data set."""
        while isinstance(value, Mapping):
            value = next((value[key] for key in _KEYS if value.get(key) is not None), None)
        return cls(value, folder)

    def locate(self, place: str) -> Any:
        """The path of its file, or else the source itself."""
        source = self.source
        if source is None:
            raise WorkbenchError(f"{place} marks the place of a picture, and gives none. Add it to the row's `images`.")
        if not isinstance(source, str | Path) or _is_base64(source):
            return source
        name = str(source).strip().removeprefix("file://")
        if _URL.match(name) or self.folder is None:
            raise WorkbenchError(
                f"{place} has the picture {name[:200]}, and pictures are not fetched. "
                "Download it, and give its path or a data URL in a local file."
            )
        path = self.folder / as_path(name.replace("\\", "/"))
        if len(name) > 4096 or "\0" in name or not path.is_file():
            raise WorkbenchError(
                f"{place} has the picture {name[:200]}, which is not in {self.folder.absolute()}. Check the path."
            )
        return path

    def read(self, place: str) -> bytes:
        """The picture's file, which is known to open."""
        source, images = self.locate(place), sys.modules.get("PIL.Image")
        try:
            if isinstance(source, Path):
                source = read_bytes(source, MAX_PICTURE_BYTES)
            elif isinstance(source, str):
                source = base64.b64decode(source.rpartition(",")[2])
            elif images and isinstance(source, images.Image):
                _upright(source).save(stream := io.BytesIO(), "PNG")
                source = stream.getvalue()
            open_picture(source)
        except WorkbenchError:
            raise
        except Exception as error:  # Each of Pillow's decoders has errors of its own.
            reason = re.sub(" <.*>", "", first_line(error))
            raise WorkbenchError(
                f"{place} has a picture that cannot be opened ({reason}). Save it as PNG or JPEG."
            ) from None
        if len(source) > MAX_PICTURE_BYTES:
            raise WorkbenchError(f"{place} has a picture of more than {MAX_PICTURE_BYTES:,} bytes. Make it smaller.")
        return bytes(source)


def open_picture(file: bytes) -> Any:
    from PIL import Image

    return _upright(Image.open(io.BytesIO(file), formats=_FORMATS))


def _upright(image: Any) -> Any:
    """As transformers' own `load_image` gives it to a processor."""
    from PIL import ImageOps

    return ImageOps.exif_transpose(image).convert("RGB")


def _is_base64(source: str | Path) -> bool:
    return isinstance(source, str) and (source.startswith("data:") or bool(_BASE64.fullmatch(source)))
