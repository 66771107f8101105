"""One module a format: its legal schemes, byte costs, rules, configs and tensors."""

from collections.abc import Mapping
from typing import Any

from workbench.errors import WorkbenchError
from workbench.targets.autoround import AutoRound
from workbench.targets.base import Target, quantization_section
from workbench.targets.compressed_tensors.target import CompressedTensors
from workbench.targets.gguf import Gguf
from workbench.targets.mlx.target import Mlx
from workbench.targets.modelopt.target import ModelOpt

TARGETS: dict[str, Target] = {t.name: t for t in (AutoRound(), Mlx(), CompressedTensors(), ModelOpt(), Gguf())}


def target_named(name: str) -> Target:
    def bare(text: str) -> str:
        return text.strip().lower().replace("-", "").replace("_", "")

    for target in TARGETS.values():
        if bare(target.name) == bare(name):
            return target
    raise WorkbenchError(f"Unknown target {name!r}. Use one of {', '.join(TARGETS)}.")


def target_of(data: Mapping[str, Any], origin: object) -> Target:
    """The target whose config this is."""
    for target in TARGETS.values():
        if target.recognises(data):
            return target
    method = quantization_section(data).get("quant_method")
    cause = f"has the unknown quant_method {method!r}" if method else "holds no quantization config"
    raise WorkbenchError(f"{origin} {cause}. Give a recipe, or a config of {', '.join(TARGETS)}.")
