"""The runtimes that load a checkpoint, and how its model card tells users to do that."""

import re
from collections.abc import Callable
from typing import NamedTuple

from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError

# NVIDIA's compute capabilities: the generations of GPU that a checkpoint has to load on.

CAPABILITIES = (8.0, 8.6, 8.7, 8.8, 8.9, 9.0, 10.0, 10.1, 10.3, 11.0, 12.0, 12.1)
OLDEST = CAPABILITIES[0]  # The default floor.
FP8_KERNELS = 8.9  # Before it, Marlin decodes FP8 weights for 16-bit products.
HUMMING_FIRST = 9.0  # Only there does vLLM prefer the Humming kernels to Marlin.

Capability = float | str  # As users give it.


def capability_from(given: Capability) -> float:
    """Read a capability from 8.9, "8.9", 89 or "sm_89"; 9 is 9.0."""
    found = re.fullmatch(r"(?:sm_?|compute_)?([0-9]{1,3}(?:\.[0-9]{1,2})?)[af]?", str(given).strip().lower())
    number = float(found[1]) if found else 0.0
    capability = number / 10 if number >= 20 else number
    if capability in CAPABILITIES:
        return capability
    cause = "is older than any that is supported" if 1 <= capability < OLDEST else "is not a GPU's"
    raise WorkbenchError(
        f"The compute capability {given!r} {cause}. Give that of the oldest GPU to serve, one of "
        f"{', '.join(map(str, CAPABILITIES))}: an A100 is 8.0, an L40S 8.9, an H100 9.0 and a B200 10.0."
    )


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


class UsageSnippets(NamedTuple):
    library: str | None = None  # The Hub's `library_name`.
    tags: tuple[str, ...] = ()
    snippets: tuple[Snippet, ...] = ()
    uncounted: str | None = None  # What the runtime does that our measurement does not.
    runtimes: str = ""
    checked: str | None = None  # In which real loader, apart from vLLM, the format was tested.
    sees: bool = True  # Whether the runtimes take images with a checkpoint of a vision-language model.
    by_model: "Callable[[Layout], UsageSnippets] | None" = None  # Where the runtimes depend on the model.

    def for_model(self, layout: Layout) -> "UsageSnippets":
        return self.by_model(layout) if self.by_model else self


VLLM = Snippet(
    "With vLLM, on NVIDIA GPUs of compute capability {capability} or later:", "bash", "vllm serve {shell}{options}"
)
_TRANSFORMERS = """from transformers import {loader}, {reader}

model = {loader}.from_pretrained({python}, device_map="auto")
{read} = {reader}.from_pretrained({python})"""


def checked_in(loader: str) -> str:
    return (
        f"This checkpoint itself was not loaded in {loader}. Tiny checkpoints in the same format were, on a CPU, and "
        "gave the right outputs."
    )


def in_transformers(package: str) -> Snippet:
    return Snippet(f"With transformers, after `pip install {package} accelerate`:", "python", _TRANSFORMERS)
