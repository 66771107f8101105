"""One commit of a repository on the Hugging Face Hub."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from workbench.checkpoint.header import TensorInfo, checked_tensor
from workbench.checkpoint.repository import ADAPTER_CONFIG, CONFIG, Repository
from workbench.errors import TransientError, WorkbenchError, first_line
from workbench.runtime.cache import Cache
from workbench.util.files import list_folder


class HubRepository(Repository):
    """Files are fetched into the Hub's own cache when first needed."""

    def __init__(self, place: str) -> None:
        """`place` is `owner/name`, or `owner/name@revision` with a branch, a tag or a commit."""
        self.name, self.revision = split_revision(place)
        with self._explained():
            self.folder = self._snapshot()
        self.revision = self.folder.name
        self.location = f"{self.name}@{self.revision}"

    def _snapshot(self) -> Path:
        """Fetching one file settles the commit for all others."""
        try:
            return Path(hub.hf_hub_download(self.name, CONFIG, revision=self.revision)).parent
        except errors.EntryNotFoundError:
            with suppress(errors.EntryNotFoundError):
                return Path(hub.hf_hub_download(self.name, ADAPTER_CONFIG, revision=self.revision)).parent
            raise

    @cached_property
    def files(self) -> list[str]:
        try:
            with self._explained():
                return hub.list_repo_files(self.name, revision=self.revision)
        except WorkbenchError:  # Offline: what was fetched before is all there is.
            return list_folder(self.folder)

    def fetch(self, file: str, into: Path | None = None) -> Path:
        if not self.is_remote(file):
            return self.folder / file
        if into is None or not (into / file).exists():
            with self._explained():
                hub.hf_hub_download(self.name, file, revision=self.revision, local_dir=into)
        return (into or self.folder) / file

    def is_remote(self, file: str) -> bool:
        return not (self.folder / file).exists()

    def header(self, file: str) -> list[TensorInfo]:
        if not self.is_remote(file):
            return super().header(file)
        with self._explained():
            found = hub.parse_safetensors_file_metadata(self.name, file, revision=self.revision)
        origin = f"{file} of {self.name}"
        return [checked_tensor(origin, name, info.dtype, info.shape, file) for name, info in found.tensors.items()]

    def sha256(self, file: str, cache: Cache) -> str:
        """The Hub knows it for large files, so they need no download."""
        if self.is_remote(file):
            with self._explained():
                etag = hub.get_hf_file_metadata(hub.hf_hub_url(self.name, file, revision=self.revision)).etag
            if etag and re.fullmatch("[0-9a-f]{64}", etag):
                return etag
        return super().sha256(file, cache)

    def stamp(self, files: Iterable[str]) -> str:
        return self.folder.name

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
        except errors.RevisionNotFoundError:
            raise WorkbenchError(
                f"{self.name} has no revision {self.revision!r}. After the @, give a branch, a tag or a commit."
            ) from None
        except Exception as error:  # The HTTP client behind huggingface_hub differs between its versions.
            raise TransientError(
                f"{self.name} is not a folder, and fetching it from the Hub failed ({first_line(error)}). "
                "Check the name and the connection, or pass a local folder."
            ) from error


def split_revision(place: str) -> tuple[str, str | None]:
    name, at, revision = place.partition("@")
    if at and not revision:
        raise WorkbenchError(f"{place} has no revision after the @. Give a branch, a tag or a commit, or drop the @.")
    return name, revision or None


def cached_snapshot(place: str) -> Path | None:
    """The folder of a Hub model or adapter on this disk, found without asking the Hub."""
    name, revision = split_revision(place)
    found = (hub.try_to_load_from_cache(name, file, revision=revision) for file in (CONFIG, ADAPTER_CONFIG))
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def cached_commits(name: str) -> list[str]:
    """Those of a model repository that are in the Hub's cache on this disk."""
    try:
        repositories = hub.scan_cache_dir().repos
    except errors.CacheNotFound:
        return []
    own = (found for found in repositories if (found.repo_type, found.repo_id) == ("model", name))
    return [revision.commit_hash for found in own for revision in found.revisions]
