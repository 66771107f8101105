"""Holding the options of public functions to their annotations. One of another type could be misread in silence."""

import functools
import inspect
import os
import re
import reprlib
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, TypeGuard, TypeVar, Union, cast, get_args, get_origin

from workbench.errors import WorkbenchError

Function = TypeVar("Function", bound=Callable[..., Any])
_MENU: frozenset[object] = frozenset([Literal["all"]])  # Marks `bits`, whose full type is not known down here.


def checking_options(function: Function) -> Function:
    """Refuse arguments of the wrong type, and pass on NumPy's numbers, sets and iterators as plain values."""
    signature = inspect.signature(function)
    checked = {name: own for name, own in signature.parameters.items() if _members(own.annotation) in _READERS}
    checked.pop("device", None)  # It may be torch's own.

    @functools.wraps(function)
    def checking(*args: Any, **kwargs: Any) -> Any:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError:  # Python's own message is clearer.
            return function(*args, **kwargs)
        for name in (name for name in checked if name in call.arguments):
            call.arguments[name] = _read(checked[name], call.arguments[name])
        return function(*call.args, **call.kwargs)

    return cast("Function", checking)


def _read(option: inspect.Parameter, value: object) -> object:
    if value is None and option.default is not option.empty and option.default is not True:  # None may mean "no".
        return option.default
    reader, wanted = _READERS[_members(option.annotation)]
    try:
        return reader(value)
    except (TypeError, ValueError, OverflowError):
        raise WorkbenchError(f"The option {option.name} is {reprlib.repr(value)}. Give {wanted}.") from None


def _members(annotation: object) -> frozenset[object]:
    members = frozenset(get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation])
    return _MENU if members > _MENU else members - {NoneType}


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _number(value: Any) -> Any:
    if isinstance(value := _plain(value), bool) or not isinstance(value, Real):
        raise TypeError
    return value


def _whole(value: object) -> int:
    if (number := _number(value)) != int(number):
        raise ValueError
    return int(number)


def _flag(value: object) -> bool:
    return bool((False, True).index(_plain(value)))  # The string "false" would count as true.


def _string(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str):
        raise TypeError
    return value


def _listed(values: object) -> list[object]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError
    return list(values)


def _wholes(values: object) -> list[int]:
    return [_whole(value) for value in _listed(values)]


def _menu(bits: object) -> object:
    if isinstance(bits, str) and bits == "all":
        return bits
    return [own if hasattr(own, "as_scheme") else _whole(own) for own in _listed(bits)]


def _strings(values: object) -> str | list[str]:
    return values if isinstance(values, str) else [_string(value) for value in _listed(values)]


def is_type_name(pin: object) -> TypeGuard[str]:
    """Return whether a pin looks like one of llama.cpp's types. A search refuses those that we do not write."""
    return isinstance(pin, str) and bool(re.fullmatch(r"i?q[0-9]_\w+", pin, re.IGNORECASE))


def _pins(values: object) -> dict[str, int | str]:
    if not isinstance(values, Mapping):
        raise TypeError
    return {_string(key): own if is_type_name(own) else _whole(own) for key, own in values.items()}


_READERS: dict[frozenset[object], tuple[Callable[[Any], object], str]] = {
    _members(int): (_whole, "one whole number"),
    _members(float): (_number, "one number"),
    _members(bool): (_flag, "True or False"),
    _members(bool | Literal["rivals"]): (lambda own: own if own == "rivals" else _flag(own), "True, False or 'rivals'"),
    _members(str): (_string, "one string"),
    _members(Sequence[str]): (_strings, "a list of strings"),
    _members(str | Sequence[str]): (_strings, "a string or a list of strings"),
    _members(Sequence[int]): (_wholes, "a list of whole numbers"),
    _MENU: (_menu, "a list such as [4, 8], or 'all'"),
    _members(Mapping[str, int | str]): (_pins, "a whole number or a type for each pattern, as in {'layers.0': 8}"),
}


# Each option that several public functions share is described once, and added to their docstrings.
SHARED_OPTIONS = {
    "model": "A folder or a Hub id (`owner/name`, `owner/name@revision`) of a model or of a PEFT adapter, or a "
    "transformers or PEFT model in memory, which is only read.",
    "tokenizer": "A tokenizer or processor, or its folder or Hub id, in place of the model's own. It is used "
    "wherever text is read or a checkpoint is written.",
    "sensitivity": "The result of `analyze`, or its file.",
    "text": "Calibration text: files, folders, Hub data sets, strings, rows or conversations, or a mapping from the "
    "name of each domain to those or to (those, weight). An analysis gives its very tokens. By default the model "
    "writes its own.",
    "samples": "Sequences of calibration text. More are set aside for the search and the evaluation. By default as "
    "many as the widest layer needs and the device affords: from 32 on a CPU, 128 on a GPU and 512 on a large one.",
    "own_samples": "Sequences of the model's own text that gptq gets beside your `text`; 0 for none. By default some "
    "are added if your text is short or narrow, unless you give `samples`.",
    "seq_len": "Tokens per sequence.",
    "budget": 'A size: bytes (127300000, "128MB", "14.5GiB"), a share of the 16-bit size ("30%"), bits per weight '
    '("5.3bpw"), or the name of the llama.cpp file to match ("Q4_K_M").',
    "max_kl": "In place of a budget: find the smallest recipe whose KL stays under this many nats per token.",
    "gpu_memory": 'In place of a budget: the memory of one card, such as "24GB", to share between the weights and the '
    "KV cache. Blocks whose cache costs little KL get it in FP8.",
    "context": "With `gpu_memory`, the tokens that the KV cache must hold. By default 8192.",
    "target": 'The format: "autoround", "compressed-tensors", "mlx", "modelopt" or "gguf". "simulated" has any '
    "scheme and no runtime's rules, and is never written.",
    "bits": 'The widths to choose from, or "all" for every scheme that the runtime loads. By default 4, 8 and 16; '
    "for mlx and gguf, from 3. Under the simulated target, a `CustomScheme` may be among them.",
    "group_sizes": "The numbers of weights that may share a scale; -1 is a whole row. By default 32, 64 and 128, or "
    "with all schemes all that the target has.",
    "rounding": '"rtn", "weighted", "gptq" or "tuned". By default gptq, and tuned under 3.6 bits per weight.',
    "trials": "The number of measured trials in the study, those of an earlier search included. By default they "
    "stop when no gain is in sight, or at 24. With 0 the model is not run.",
    "objective": 'What the trials minimise: "mean" KL, that of the "worst-domain", its "p99" over tokens, or a '
    "function that takes the quantized transformers model and returns a number.",
    "sampler": "An Optuna sampler for the trials that follow the planned ones. By default TPE.",
    "pruner": "An Optuna pruner, which is told the mean KL so far after each sequence. By default a Wilcoxon test.",
    "pins": 'Fixed widths or GGUF types by pattern, such as {"layers.0": 8, "v_proj": "iq3_s"}. Where patterns '
    "overlap, the later wins.",
    "fuse": "False lets q, k and v, and gate and up, have different schemes, which vLLM cannot load. For gguf, it "
    "lets gate and up differ, which slows llama.cpp on CUDA.",
    "tensor_parallel": "The number of GPUs that the model will be split across.",
    "capability": 'The compute capability of the oldest GPU to serve with vLLM, such as 8.9 or "sm_90". By default a '
    "checkpoint must load on all from 8.0 to 10.0.",
    "runtime": '"transformers" or "vllm", for a checkpoint that has to be right in that runtime alone. By default no '
    "runtime of the target may run it wrongly.",
    "head": "Whether to search an untied `lm_head`. By default it is, if every runtime of the target loads it packed.",
    "embedding": "Also search the embedding and the head, untying them where the runtime needs that.",
    "act_bits": "4 also rounds the inputs of NVFP4 layers, and 8 those of all layers; 16 leaves all inputs alone.",
    "gguf_base": "For the gguf target, a 16-bit GGUF of the model from llama.cpp's converter, as the template. "
    "Needed for a family or a tokenizer that we do not know.",
    "llama_cpp": "For the gguf target, a llama.cpp checkout, whose converter is run for a family that we do not know.",
    "split_size": 'Write a GGUF file that is larger than this, such as "50GB", in parts. By default 200 GB.',
    "storage": "A `.db` or `.log` file, a database URL or an Optuna storage. The same search resumes its study.",
    "repair": "Give the members of a fused module that disagree the widest of their schemes, instead of refusing.",
    "tasks": "lm-eval task names or YAML files, on which source and checkpoint are scored.",
    "task_limit": "The most examples per task.",
    "base_model": "The source's Hub id, for the card, if the source was not read from the Hub.",
    "repo_id": "Where you will publish, for the card's examples and links. A family's members add their names to it.",
    "include_private": "Also show passages of your text, your prompts, and the names of local files and folders.",
    "max_memory": 'Bytes, or a size such as "24GB". A model that needs more is run a block at a time. By default, '
    "what is free on the device.",
    "device": '"auto", "cuda", "cuda:N", "mps" or "cpu".',
    "seed": "Seeds the choice of text and the sampler.",
    "trust_remote_code": "Allow running code that the model ships.",
    "ax": "The Axes to draw on. By default a new figure is made.",
    "theme": '"light" or "dark". By default it follows the background of the axes.',
}


def with_shared_options(function: Function) -> Function:
    """Check the types of its options, and complete its `Args:` section with the shared ones that it lacks."""
    function = checking_options(function)
    before, heading, rest = inspect.cleandoc(function.__doc__ or "").partition("Args:\n")
    if not heading:  # Python was told to drop docstrings.
        return function
    section, _, after = f"\n{rest}".partition("\n\n")
    own = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE))
    entries = (
        textwrap.fill(" ".join(f"{name}: {text}".split()), 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name in inspect.signature(function).parameters
        if (text := own.get(name) or SHARED_OPTIONS.get(name))
    )
    function.__doc__ = before + heading + "\n".join(entries) + "\n\n" + after
    return function
