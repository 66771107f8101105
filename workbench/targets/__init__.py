"""The formats that we write for. Each has its rules, its config format and its tensor codec."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.targets.autoround.target import AUTOROUND
from workbench.targets.compressed_tensors.target import COMPRESSED_TENSORS
from workbench.targets.config_format import quantization_section
from workbench.targets.gguf import GGUF
from workbench.targets.mlx.target import MLX
from workbench.targets.modelopt.target import MODELOPT
from workbench.targets.simulated import SIMULATED
from workbench.targets.target import Target

TARGETS: dict[str, Target] = {t.name: t for t in (AUTOROUND, MLX, COMPRESSED_TENSORS, MODELOPT, GGUF)}


def target_named(name: str) -> Target:
    def bare(text: str) -> str:
        return text.strip().lower().replace("-", "").replace("_", "")

    for target in (*TARGETS.values(), SIMULATED):
        if bare(target.name) == bare(name):
            return target
    raise WorkbenchError(f"Unknown target {name!r}. Use one of {', '.join(TARGETS)} or {SIMULATED.name}.")


def target_of(data: Mapping[str, Any], origin: object) -> Target:
    """The target whose config this is."""
    for target in TARGETS.values():
        if target.config.recognises(data):
            return target
    method = quantization_section(data).get("quant_method")
    cause = f"has the unknown quant_method {method!r}" if method else "holds no quantization config"
    raise WorkbenchError(f"{origin} {cause}. Give a recipe, or a config of {', '.join(TARGETS)}.")


def model_file(place: Path) -> tuple[Target, Path] | None:
    """Return the format and the path of a file that holds a whole model, if `place` is one or holds one."""
    return next(((own, path) for own in TARGETS.values() if (path := own.codec.container.find(place))), None)
