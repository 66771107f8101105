"""The command line's options, each declared once, and their conversion to Python values."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from workbench.errors import Wording, WorkbenchError
from workbench.schemes.roundings import ROUNDINGS
from workbench.schemes.scheme import ALL, Pin
from workbench.searching.objectives import OBJECTIVES
from workbench.targets import TARGETS
from workbench.targets.loading import RUNTIMES
from workbench.util.options import is_type_name

if TYPE_CHECKING:
    from workbench.evaluation.report import Report


Model = Annotated[
    str, Argument(metavar="MODEL", help="A model or a PEFT adapter: a folder, or a Hub id with an optional @revision.")
]
ModelOption = Annotated[
    str | None, Option("--model", help="The model or its adapter: a folder, or a Hub id with an optional @revision.")
]
SensitivityFile = Annotated[Path, Argument(metavar="FILE", help="Sensitivities from `analyze`.")]
OutFile = Annotated[Path, Option("--out", help="The file to write.")]
OutFolder = Annotated[Path, Option("--out", help="The folder to write.")]


def _device_name(name: str) -> str:
    """Commands that run no model take the option too, and would pass over a misspelt one."""
    if not re.fullmatch(r"auto|(cuda|mps|cpu)(:\d+)?", name.lower()):
        raise WorkbenchError(f"The device {name!r} is not available. Use auto, cuda, cuda:N, mps or cpu.")
    return name


Device = Annotated[str, Option(help="auto, cuda, cuda:N, mps or cpu.", callback=_device_name)]
MaxMemory = Annotated[str | None, Option(help="The memory to plan for on the device. Default: what is free.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Seed = Annotated[int | None, Option(help="Seeds the choice of text and the search. Default: 0.", min=0)]
Trust = Annotated[bool, Option("--trust-remote-code", help="Allow running code that the model ships.")]

_DOMAIN = "A file, folder or Hub data set, or NAME[:WEIGHT]=PATH; repeats."
Text = Annotated[list[Path] | None, Option(help=f"{_DOMAIN} Default: own or built-in text.")]
EvalText = Annotated[list[Path] | None, Option(help=f"To evaluate on. {_DOMAIN} Default: text set aside.")]
Samples = Annotated[int | None, Option(help="Sequences of text. Default: by the model and the device; 16 to evaluate.")]
OwnSamples = Annotated[
    int | None,
    Option(help="Sequences of the model's own text to add to yours. Default: some, if it is short or narrow."),
]
SeqLen = Annotated[int | None, Option(help="Tokens per sequence. Default: 256.")]
Sensitivities = Annotated[Path | None, Option("--sensitivity", help="The analysis, if it is not in the cache.")]

Budget = Annotated[str | None, Option(help="127300000, 128MB, 14.5GiB, 30%, 5.3bpw, or a name such as Q4_K_M.")]
Budgets = Annotated[
    list[str] | None,
    Option("--budget", help="128MB, 14.5GiB, 30%, 5.3bpw, Q4_K_M, ladder or TARGET:BUDGET; repeats, for a family."),
]
MaxKl = Annotated[float | None, Option(help="In place of a budget: the smallest recipe under this KL.")]
GpuMemory = Annotated[str | None, Option(help="In place of a budget: one card, as 24GB, for weights and KV cache.")]
Context = Annotated[int | None, Option(help="Tokens of KV cache to leave room for. Default: 8192.")]
Target = Annotated[str | None, Option(help=f"{', '.join(TARGETS)}. Default: the recipe's own, or autoround.")]
Targets = Annotated[
    list[str] | None,
    Option("--target", help=f"{', '.join(TARGETS)}; repeats, for a family. Default: autoround; gguf for names."),
]
Bits = Annotated[str | None, Option(help="Widths to choose from, or all. Default: 4,8,16; for mlx and gguf, from 3.")]
GroupSizes = Annotated[str | None, Option(help="Group sizes to choose from; -1 is a row. Default: 32,64,128.")]
Rounding = Annotated[
    str | None, Option(help=f"{', '.join(ROUNDINGS)}. Default: the recipe's own, or gptq; tuned under 3.6bpw.")
]
Trials = Annotated[int | None, Option(help="Measured trials; 0 goes by predictions alone. Default: up to 24.")]
Objective = Annotated[str | None, Option(help=f"What trials minimise: {', '.join(OBJECTIVES)}. Default: mean.")]
Pins = Annotated[list[str] | None, Option("--pin", metavar="PATTERN=BITS", help="Fix a width or a GGUF type; repeats.")]
NoFuse = Annotated[
    bool, Option("--no-fuse", help="Let q/k/v and gate/up differ. vLLM cannot load that, and llama.cpp is slower.")
]
TensorParallel = Annotated[int | None, Option(help="GPUs that the model will be split across. Default: 1.")]
Capability = Annotated[str | None, Option(help="The oldest GPU to serve, as 8.9. Default: the recipe's, or 8.0.")]
OnlyIn = Annotated[
    str | None, Option("--runtime", help=f"For {' or '.join(RUNTIMES)} alone. Default: every runtime of the target.")
]
Head = Annotated[bool | None, Option("--head/--no-head", help="Search an untied lm_head. By default, where it loads.")]
Embedding = Annotated[bool, Option("--embedding", help="Also search the embedding and the head, untied if need be.")]
ActBits = Annotated[int | None, Option(help="Also round inputs: to 8 bits, or to 4 under NVFP4. Default: 16.")]
GgufBase = Annotated[Path | None, Option(help="A 16-bit GGUF of the model, for families that we do not know.")]
LlamaCpp = Annotated[
    Path | None, Option(metavar="DIR", help="A llama.cpp checkout, whose converter and programs may be run.")
]
SplitSize = Annotated[str | None, Option(help="Write a larger GGUF file in parts. Default: 200GB.")]
Storage = Annotated[str | None, Option(help="A file or URL that keeps the Optuna study, and resumes it.")]
Repair = Annotated[bool, Option("--repair", help="Widen fused modules whose members disagree.")]
Tasks = Annotated[str | None, Option(help="lm-eval task names or YAML files, separated by commas.")]
TaskLimit = Annotated[int | None, Option(help="Examples per task.", min=1)]
FailAbove = Annotated[float | None, Option(metavar="KL", help="Exit with 1 if the measured KL is higher.")]
BaseModel = Annotated[str | None, Option(help="The source's Hub id, if it was read from a folder.")]
IncludePrivate = Annotated[
    bool, Option("--include-private", help="Also show passages of your text, your prompts and local names.")
]
Compared = Annotated[Path | None, Option("--comparison", help="What `compare --out` saved, to show in the card.")]
RepoId = Annotated[str | None, Option(help="Where you will publish. A family's members add their names to it.")]

_SEVERAL = {
    **dict.fromkeys(("budget", "target"), "Give one, or use `workbench run` for a family."),
    **dict.fromkeys(("bits", "group_sizes", "tasks"), "Give it once, with commas between its values."),
}


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a second value for an option that takes several elsewhere. It would replace the first in silence."""
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if option.name in _SEVERAL and not option.multiple and given.count(option) > 1:
                raise WorkbenchError(f"{option.opts[0]} is given more than once. {_SEVERAL[option.name]}")
        return super().parse_args(ctx, args)


def as_arguments(given: Mapping[str, Any], *withheld: str) -> dict[str, Any]:
    """Return a command's options under their Python names. One that was left out keeps the function's default."""
    found = {name: value for name, value in given.items() if value is not None and name not in ("as_json", *withheld)}
    if found.pop("no_fuse", False):
        found["fuse"] = False
    if "pin" in found:
        found["pins"] = pins(found.pop("pin"))
    if "prompt" in found:
        found["prompts"] = found.pop("prompt")
    if "tasks" in found:
        found["tasks"] = [word.strip() for word in found["tasks"].split(",") if word.strip()]
    for name in found.keys() & {"bits", "group_sizes"}:
        found[name] = ALL if (name, found[name].strip().lower()) == ("bits", ALL) else _numbers(found[name], name)
    for name in found.keys() & {"budget", "target"}:  # A list would ask `run` for a family.
        if isinstance(found[name], list) and len(found[name]) == 1:
            [found[name]] = found[name]
    return found


def _numbers(text: str, name: str) -> list[int]:
    try:
        return [int(word) for word in text.replace(",", " ").split()]
    except ValueError:
        option = Wording(f"Cannot read {{{name}}}")
        raise WorkbenchError(option + f" {text!r}. Give whole numbers with commas between.") from None


def pins(items: list[str] | None) -> dict[str, Pin]:
    found: dict[str, Pin] = {}
    for item in items or ():
        pattern, _, bits = (part.strip() for part in item.rpartition("="))
        if not pattern or not (is_type_name(bits) or (bits.isdecimal() and len(bits) <= 2)):
            raise WorkbenchError(
                f"Cannot read the pin {item!r}. Write PATTERN=BITS, such as layers.0=8 or v_proj=q6_k."
            )
        found.pop(pattern, None)
        found[pattern] = int(bits) if bits.isdecimal() else bits.lower()
    return found


# `--fail-above`: a limit on measured KL that sets the exit status.


class Gate:
    def __init__(self, limit: float | None) -> None:
        if limit is not None and not 0 <= limit < math.inf:
            raise WorkbenchError(f"--fail-above is {limit}. Give a KL in nats per token, such as 0.05.")
        self._limit = limit

    def passes(self, report: "Report") -> bool:
        return self._limit is None or report.kl <= self._limit

    def to_json(self, reports: Mapping[str, "Report"]) -> dict[str, Any]:
        passed = all(map(self.passes, reports.values()))
        return {} if self._limit is None else {"fail_above": self._limit, "passed": passed}

    def verdicts(self, reports: Mapping[str, "Report"]) -> list[str]:
        return [
            f"{'Passed' if self.passes(report) else 'Failed'}: the KL of {name} is "
            f"{report.kl:.4g}, and the limit is {self._limit:g}."
            for name, report in reports.items()
            if self._limit is not None
        ]
