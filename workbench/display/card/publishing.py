"""Hub ids, and the command that uploads a checkpoint."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub.utils import validate_repo_id

from workbench.errors import WorkbenchError


def is_hub_id(name: object) -> bool:
    try:
        validate_repo_id(name)  # type: ignore[arg-type]
    except ValueError:
        return False
    return isinstance(name, str) and name.isascii() and name == name.strip()


def require_hub_ids(base_model: str | None, repo_ids: Iterable[str | None]) -> None:
    for option, value in (("base_model", base_model), *(("repo_id", own) for own in repo_ids)):
        if value is not None and not is_hub_id(value):
            raise WorkbenchError(f"The {option} {value!r} is no Hub id. Write it like owner/name, in 96 characters.")


def upload_line(repo_id: str, checkpoint: Path) -> str:
    folder = f"./{checkpoint}" if str(checkpoint).startswith("-") else str(checkpoint)
    return shlex.join(["hf", "upload", repo_id, folder, "."])
