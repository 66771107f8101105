"""One commit of a repository on the Hugging Face Hub."""

import errno
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import http_backoff

from workbench.checkpoint.header import TensorInfo, checked_tensor
from workbench.checkpoint.repository import ADAPTER_CONFIG, CONFIG, RECIPE_FILE, NoConfigError, Repository
from workbench.errors import TransientError, WorkbenchError, first_line
from workbench.runtime.cache import Cache
from workbench.util.files import PathLike, as_path, list_folder

T = TypeVar("T")
_ROUNDS = 3  # Of the library's back-off, for one header or hash.
_UNWRITABLE = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOSPC, errno.EDQUOT)


class _UnreachableError(TransientError):
    """The Hub gave no answer or refused one, so only its cache can serve."""


class HubRepository(Repository):
    """Files are fetched into the Hub's own cache when first needed."""

    def __init__(self, place: str, choose: Callable[[list[str]], str] | None = None) -> None:
        """`place` is `owner/name`, or `owner/name@revision` with a branch, a tag or a commit.

        For one without a config, `choose` picks from its files the first to fetch.
        """
        self.name, self.revision = split_revision(place)
        first = choose and choose(self._files_at_hand())
        with self._explained():
            self.folder = self._snapshot_with(first) if first else self._snapshot()
        self.revision = self.folder.name
        self.location = f"{self.name}@{self.revision}"

    def _files_at_hand(self) -> list[str]:
        """List the files, or without the Hub those in its cache.

        The library's own look-up refuses a partial snapshot.
        """
        try:
            return self._listed()
        except _UnreachableError:
            wanted = self.revision or "main"
            for found in _cached_revisions(self.name):
                if wanted in (found.commit_hash, *found.refs):
                    return list_folder(found.snapshot_path)
            raise

    def _listed(self) -> list[str]:
        with self._explained():
            return _with_backoff(lambda: hub.list_repo_files(self.name, revision=self.revision))

    def _snapshot_with(self, file: str) -> Path:
        return Path(hub.hf_hub_download(self.name, file, revision=self.revision)).parents[file.count("/")]

    def _snapshot(self) -> Path:
        """Fetching one file settles the commit for all others."""
        try:
            return Path(hub.hf_hub_download(self.name, CONFIG, revision=self.revision)).parent
        except errors.EntryNotFoundError as error:
            for file in (ADAPTER_CONFIG, RECIPE_FILE) if _busy_response(error) is None else ():
                with suppress(errors.EntryNotFoundError):
                    return Path(hub.hf_hub_download(self.name, file, revision=self.revision)).parent
            raise

    @cached_property
    def _listing(self) -> list[str] | None:
        """The list of files, or None if the Hub cannot be reached.

        An answer of "not now" is an error: the cache may lack any file.
        """
        try:
            return self._listed()
        except _UnreachableError:
            return None

    @cached_property
    def files(self) -> list[str]:
        """Offline, what was fetched before is all there is."""
        return list_folder(self.folder) if self._listing is None else self._listing

    @property
    def offline(self) -> bool:
        return self._listing is None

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
            found = _with_backoff(lambda: hub.parse_safetensors_file_metadata(self.name, file, revision=self.revision))
        origin = f"{file} of {self.name}"
        return [checked_tensor(origin, name, info.dtype, info.shape, file) for name, info in found.tensors.items()]

    def sha256(self, file: str, cache: Cache) -> str:
        """The Hub knows it for large files, so they need no download."""
        if self.is_remote(file) and (etag := self._metadata(file).etag) and re.fullmatch("[0-9a-f]{64}", etag):
            return etag
        return super().sha256(file, cache)

    def size(self, file: str) -> int:
        return (self.is_remote(file) and self._metadata(file).size) or super().size(file)

    def _metadata(self, file: str) -> "hub.HfFileMetadata":
        url = hub.hf_hub_url(self.name, file, revision=self.revision)
        with self._explained():
            return _with_backoff(lambda: hub.get_hf_file_metadata(url))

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
        except errors.RemoteEntryNotFoundError as error:
            raise NoConfigError(
                f"{self.name} lacks a file that is needed ({first_line(error)}). Give a transformers model or "
                "checkpoint; for a GGUF file, download it and give its path."
            ) from None
        except Exception as error:  # The HTTP client behind huggingface_hub differs between its versions.
            if getattr(error, "errno", None) in _UNWRITABLE:
                raise TransientError(
                    f"{self.name} cannot be downloaded ({first_line(error)}). "
                    "Set HF_HUB_CACHE to a folder that you can write, on a disk with room."
                ) from error
            if (busy := _busy_response(error)) is not None:
                raise TransientError(
                    f"The Hub keeps answering {busy.status_code} to requests for {self.name}. Run the command again "
                    "later. `hf auth login` raises a rate limit, and HF_HUB_OFFLINE=1 uses the cached files alone."
                ) from error
            for cause in (error, error.__cause__):
                if (status := getattr(getattr(cause, "response", None), "status_code", 0)) in (401, 403, 451):
                    reason = getattr(cause, "server_message", None) or " ".join(str(cause).split())[:300]
                    raise _UnreachableError(
                        f"The Hub refuses {self.name} with {status}: {reason.rstrip('.')}. Check what your token may "
                        "read, or run `hf auth login` with another."
                    ) from error
            raise _UnreachableError(
                f"{self.name} is not a folder, and fetching it from the Hub failed ({first_line(error)}). "
                "Check the name and the connection, or pass a local folder."
            ) from error


def _with_backoff(call: Callable[[], T]) -> T:
    """Retry a call that not every release of huggingface_hub retries by itself, as it does downloads."""
    for _ in range(_ROUNDS):
        try:
            return call()
        except errors.HfHubHTTPError as error:
            if (busy := _busy_response(error)) is None:
                raise
            # Returns once the refused request is served, and raises if it never is.
            http_backoff(busy.request.method, str(busy.request.url), headers=busy.request.headers, timeout=10)
    return call()


def _busy_response(error: BaseException) -> Any:
    """The 429 or 5xx behind an error, if any. A download reports it as the cause of a file that is not cached."""
    for response in (getattr(found, "response", None) for found in (error, error.__cause__)):
        if (status := getattr(response, "status_code", 0)) == 429 or status >= 500:
            return response
    return None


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
    """Return those of a model repository that are in the Hub's cache on this disk."""
    return [revision.commit_hash for revision in _cached_revisions(name)]


def _cached_revisions(name: str) -> list["hub.CachedRevisionInfo"]:
    try:
        repositories = hub.scan_cache_dir().repos
    except errors.CacheNotFound:
        return []
    own = (found for found in repositories if (found.repo_type, found.repo_id) == ("model", name))
    return [revision for found in own for revision in found.revisions]


# Telling a folder from a Hub id.


def open_repository(place: PathLike) -> Repository:
    path = as_path(place)
    if path.is_file():
        raise WorkbenchError(f"{path} is a file. Give the folder that holds config.json and the weights.")
    if path.is_dir():
        return Repository(path)
    if not isinstance(place, str) or place.startswith((".", "/", "~")):
        raise WorkbenchError(f"The folder {path} does not exist. Check the path.")

    return HubRepository(place)


def names_repository(place: PathLike) -> bool:
    """A folder, or a Hub id that cannot be meant as the path of a file."""
    path = as_path(place)
    if (
        isinstance(place, str)
        and re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", place)
        and not Path(path.parts[0]).exists()
    ):
        return path.suffix not in (".json", ".txt", ".gguf")
    return path.is_dir()
