"""The runtimes that load a checkpoint, and how its model card tells users to do that."""

from typing import NamedTuple

from workbench.errors import WorkbenchError

TRANSFORMERS, IN_VLLM = "transformers", "vllm"
RUNTIMES = {TRANSFORMERS: "transformers", IN_VLLM: "vLLM"}  # What `runtime=` takes, and how a sentence spells it.


def runtime_from(given: str | None) -> str | None:
    """Return the name of a runtime as a recipe records it."""
    if given is None:
        return None
    if (name := str(given).strip().lower()) not in RUNTIMES:
        raise WorkbenchError(f"Unknown runtime {given!r}. Use {' or '.join(RUNTIMES)}, or leave it out for both.")
    return name


class Snippet(NamedTuple):
    sentence: str  # May hold {capability}, that of the oldest GPU to serve.
    language: str
    code: str  # May hold {shell} or {python} for the checkpoint, {loader}, {reader}, {read}, {options} and {file}.
    from_hub: str | None = None  # The code for a checkpoint on the Hub, where that differs.


class Loading(NamedTuple):
    library: str | None = None  # The Hub's `library_name`.
    tags: tuple[str, ...] = ()
    snippets: tuple[Snippet, ...] = ()
    uncounted: str | None = None  # What the runtime does that our measurement does not.
    runtimes: str = ""
    checked: str | None = None  # In which real loader, apart from vLLM, the format was tested.
    sees: bool = True  # Whether the runtimes take images with a checkpoint of a vision-language model.


VLLM = Snippet(
    "With vLLM, on NVIDIA GPUs of compute capability {capability} or later:", "bash", "vllm serve {shell}{options}"
)
_TRANSFORMERS = """from transformers import {loader}, {reader}

model = {loader}.from_pretrained({python}, device_map="auto")
{read} = {reader}.from_pretrained({python})"""


def checked_in(loader: str) -> str:
    return (
        f"The workbench's tests check this format by loading their own checkpoints in {loader} on a CPU, and comparing "
        "the logits. This checkpoint was not loaded there."
    )


def in_transformers(package: str) -> Snippet:
    return Snippet(f"With transformers, after `pip install {package} accelerate`:", "python", _TRANSFORMERS)
