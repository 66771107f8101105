"""A transformers model without weights, and which checkpoint tensor belongs in each of its places."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.recognise import is_tower
from workbench.checkpoint.source import Source
from workbench.errors import WorkbenchError
from workbench.model.experts import Experts
from workbench.util.files import read_json_object


class Slot(NamedTuple):
    """A parameter or buffer of the model, and what fills it: a layer, or a source tensor's name."""

    tensor: torch.Tensor
    shape: torch.Size
    content: Layer | str
    block: int | None


class Skeleton(NamedTuple):
    model: Any
    blocks: nn.ModuleList
    slots: list[Slot]
    modules: dict[str, nn.Module]  # By the name of a layer or of an expert container.


@contextmanager
def quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def load_tokenizer(source: Source, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    folder = source.with_side_files()
    remedy = "Put its tokenizer files in the folder; if it has its own code, pass --trust-remote-code."
    try:
        with quiet_transformers():
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        reason = str(error).strip().partition("\n")[0]
        raise WorkbenchError(f"Cannot load the tokenizer of {source.name} ({reason}). {remedy}") from error
    if len(tokenizer) < 16:  # Without files, transformers makes an empty tokenizer.
        raise WorkbenchError(f"{source.name} has no tokenizer. {remedy}")
    if not tokenizer.chat_template and (folder / "chat_template.json").exists():
        tokenizer.chat_template = read_json_object(folder / "chat_template.json").get("chat_template")
    return tokenizer


def can_run(layout: Layout, trust_remote_code: bool) -> bool:
    from transformers import CONFIG_MAPPING

    return layout.model_type in CONFIG_MAPPING or (trust_remote_code and "auto_map" in layout.config)


def require_runnable(layout: Layout, trust_remote_code: bool) -> None:
    if can_run(layout, trust_remote_code):
        return
    remedy = "Upgrade transformers"
    if "auto_map" in layout.config:
        remedy = "It ships its own code: if you trust that, pass --trust-remote-code"
    raise WorkbenchError(
        f"transformers does not know the model_type {layout.model_type!r}, so {layout.name} cannot be run. "
        f"{remedy}. `inspect`, `analyze --data-free` and `quantize` with rtn rounding work without running it."
    )


def build_skeleton(source: Source, device: torch.device, dtype: torch.dtype, trust_remote_code: bool) -> Skeleton:
    layout = source.layout
    require_runnable(layout, trust_remote_code)
    model = _empty_model(source, dtype, trust_remote_code)
    rename = _renamer(model)
    modules: dict[str, nn.Module] = {}
    for container, members in layout.fused.items():
        if members[0].kind == "expert":
            path = rename(f"{container}.0.").removesuffix(".0.")
            stacked = model.get_submodule(path)
            if isinstance(getattr(stacked, "down_proj", None), nn.Parameter):
                modules[container] = Experts.replacing(stacked, members).to(dtype)
                model.set_submodule(path, modules[container])

    contents: dict[str, Layer | str] = {rename(layout.full_name(t.name)): t.name for t in layout.others}
    contents |= {rename(f"{layer.name}.weight"): layer for layer in layout.layers}
    blocks_path = rename(f"{layout.prefix}.0.").removesuffix(".0.")
    head = model.get_output_embeddings()
    slots = []
    for name, tensor in model.state_dict(keep_vars=True).items():
        path, _, attribute = name.rpartition(".")
        module, content = model.get_submodule(path), contents.get(name)
        # Empty rather than meta, since models take their device from their first parameter.
        place = torch.empty(0, dtype=tensor.dtype, device=device)
        if isinstance(tensor, nn.Parameter):
            place = nn.Parameter(place, requires_grad=False)
        elif content is None:
            continue
        setattr(module, attribute, place)
        if is_tower(name) or (layout.tied and module is head and attribute == "weight"):
            continue
        _require_fit(layout, name, tensor.shape, content)
        inside = name.startswith(f"{blocks_path}.")
        block = int(name[len(blocks_path) :].split(".")[1]) if inside else None
        assert content is not None
        slots.append(Slot(place, tensor.shape, content, block))
        if isinstance(content, Layer):
            modules[content.name] = module
    if layout.tied:
        head.weight = model.get_input_embeddings().weight
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    return Skeleton(model.eval(), model.get_submodule(blocks_path), slots, modules)


def _require_fit(layout: Layout, name: str, shape: torch.Size, content: Layer | str | None) -> None:
    if content is None:
        raise WorkbenchError(
            f"{layout.name} has no tensor for the parameter {name}, so it cannot be run. "
            "Check that config.json belongs to these weights; `quantize` with rtn rounding needs no run."
        )
    if isinstance(content, Layer) and sorted(shape) != sorted((content.rows, content.columns)):
        raise WorkbenchError(
            f"{content.name} is {content.rows} x {content.columns} in the file and {list(shape)} by the config. "
            "Check that config.json belongs to these weights."
        )


def _empty_model(source: Source, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    import transformers

    def without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    # Parameters only: buffers such as rotary frequencies are computed here and stored nowhere.
    hook = nn.modules.module.register_module_parameter_registration_hook(without_memory)
    try:
        with quiet_transformers():
            folder = source.with_side_files()
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            vars(config).pop("quantization_config", None)
            sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
            return auto.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    except Exception as error:  # Each architecture validates its config in its own way.
        reason = str(error).strip().partition("\n")[0]
        raise WorkbenchError(
            f"transformers cannot build {source.name} as a causal language model ({reason}). Check config.json."
        ) from error
    finally:
        hook.remove()


def _renamer(model: Any) -> Callable[[str], str]:
    """From names in files to names in memory, by transformers' own table."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    paths = {name for name, _ in model.named_modules()}

    def rename(name: str) -> str:
        if name.rpartition(".")[0] in paths:
            return name
        for rule in rules:
            name = rule.rename_source_key(name)[0]
        return name

    return rename
