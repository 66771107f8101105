"""The Hugging Face Hub as a place that holds a checkpoint."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from workbench.checkpoint.header import TensorInfo, checked_tensor, read_header
from workbench.errors import PassingError, WorkbenchError
from workbench.util.files import list_folder


class HubRepo:
    """One commit of a model repository. Files are fetched into the Hub's own cache when first needed."""

    def __init__(self, name: str) -> None:
        self.name = name
        with self._explained():
            self.folder = Path(hub.hf_hub_download(name, "config.json")).parent
        self._revision = self.folder.name

    @cached_property
    def files(self) -> list[str]:
        try:
            with self._explained():
                return hub.list_repo_files(self.name, revision=self._revision)
        except WorkbenchError:  # Offline: what was fetched before is all there is.
            return list_folder(self.folder)

    def fetch(self, file: str) -> Path:
        if not (self.folder / file).exists():
            with self._explained():
                hub.hf_hub_download(self.name, file, revision=self._revision)
        return self.folder / file

    def fetch_into(self, folder: Path, file: str) -> Path:
        """Past the Hub's cache, for a file that will be deleted after use."""
        if not (folder / file).exists():
            with self._explained():
                hub.hf_hub_download(self.name, file, revision=self._revision, local_dir=folder)
        return folder / file

    def sha256(self, file: str) -> str | None:
        """The Hub knows it for large files, so they need no download."""
        with self._explained():
            etag = hub.get_hf_file_metadata(hub.hf_hub_url(self.name, file, revision=self._revision)).etag
        return etag if etag and re.fullmatch("[0-9a-f]{64}", etag) else None

    def header(self, file: str) -> list[TensorInfo]:
        if (self.folder / file).exists():
            return read_header(self.folder, file)
        with self._explained():
            found = hub.parse_safetensors_file_metadata(self.name, file, revision=self._revision)
        origin = f"{file} of {self.name}"
        return [checked_tensor(origin, name, info.dtype, info.shape, file) for name, info in found.tensors.items()]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise WorkbenchError(
                f"{self.name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise WorkbenchError(
                f"{self.name} is neither a folder nor a model on the Hub. "
                "Check the spelling; for a private model, run `hf auth login`."
            ) from None
        except Exception as error:  # The HTTP client behind huggingface_hub differs between its versions.
            reason = str(error).strip().partition("\n")[0]
            raise PassingError(
                f"{self.name} is not a folder, and fetching it from the Hub failed ({reason}). "
                "Check the name and the connection, or pass a local folder."
            ) from error
