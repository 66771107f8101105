"""An exported config on disk. A type file for llama-quantize comes with an imatrix from our statistics."""

from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from workbench.errors import WorkbenchError, warn
from workbench.recipe.provenance import Calibration
from workbench.recipe.recipe import Recipe
from workbench.runtime.settings import Runtime
from workbench.sensitivity.table import Sensitivity, analysis_for_recipe
from workbench.targets.config_format import Config, write_config
from workbench.targets.gguf import GGUF
from workbench.targets.gguf.template import template_of
from workbench.targets.target import Target
from workbench.util.files import PathLike, replacing

_MAKER, _US = "general.quantized_by", "mixed-precision-workbench"


def analysis_to_export(recipe: Recipe, given: PathLike | None) -> Sensitivity | None:
    """The given one, or the recipe's own from the cache. Only gguf has a use for it."""
    facts = recipe.facts
    if recipe.target != GGUF.name:
        if given is not None:
            raise WorkbenchError(f"--sensitivity gives gguf its imatrix, and {recipe.target} has none. Leave it out.")
        return None
    if given is None:
        return analysis_for_recipe(facts.analysis or "", Runtime.of().cache)
    if facts.architecture not in (None, (analysis := Sensitivity.load(given)).layout.architecture):
        raise WorkbenchError(f"{given} is of a model with other layers than the recipe's. Give the recipe's analysis.")
    return analysis


def write_export(path: Path, target: Target, config: Config, analysis: Sensitivity | None) -> dict[str, str]:
    """Returns what users are told besides the path: the `imatrix`, and the `usage` of both."""
    facts = {}
    if target.name == GGUF.name and analysis and not analysis.statistics.data_free:
        _write_imatrix(imatrix := exported_files(path, target)[1], analysis)
        facts["imatrix"] = str(imatrix)
    elif target.name == GGUF.name:
        warn("No imatrix is written, as no analysis of text is at hand. Pass one with --sensitivity for less KL.")
    write_config(path, config)
    usage = target.config.usage(str(path), facts.get("imatrix"))
    return facts | ({"usage": usage} if usage else {})


def exported_files(path: Path, target: Target) -> list[Path]:
    return [path, path.with_name(f"{path.stem}.imatrix.gguf")] if target.name == GGUF.name else [path]


def _write_imatrix(path: Path, analysis: Sensitivity) -> None:
    """Write, in place of each column's mean square input, what an error in that column costs in KL."""
    import gguf

    from workbench.targets.gguf.files import read_header

    if path.exists():
        maker = None
        with suppress(WorkbenchError):
            maker = read_header(path).fields.get(_MAKER)
        if not (maker and maker.value == _US):
            raise WorkbenchError(f"The imatrix would replace {path}, which we did not write. Give another name.")
    layout, windows = analysis.layout, analysis.text["calibration"]
    # Where the converter reorders value heads, these columns would not be the file's.
    moves = layout.setting("linear_num_value_heads") != layout.setting("linear_num_key_heads")
    template, sums = template_of(layout), dict[str, np.ndarray]()
    for layer in (layer for layer in analysis.layers if layer.name in template.parts):
        name = template.parts[layer.name][0].tensor
        if not name.endswith(".weight") or layer.role == "kv_b" or (moves and ".ssm_out." in name):
            continue
        experts = template.tensors[name].shape[0] if layer.container else 1
        total = sums.setdefault(name, np.zeros((experts, layer.columns), np.float64))
        total[layer.expert or 0] += analysis.statistics.importance(layer)
        if layer.role == "shared_gate_up":
            sums[name.replace("_gate_", "_up_")] = total
    shared = (analysis.facts.calibration or Calibration()).shared_names
    datasets = [shared.get(name, name) for name in dict.fromkeys(windows.domains)]
    with replacing(path) as draft, closing(gguf.GGUFWriter(draft, "")) as writer:
        writer.add_type(gguf.GGUFType.IMATRIX)
        writer.add_string(_MAKER, _US)
        writer.add_array("imatrix.datasets", datasets)
        writer.add_uint32("imatrix.chunk_count", len(windows))
        writer.add_uint32("imatrix.chunk_size", windows.tokens.shape[1])
        for name, total in sums.items():
            # llama-quantize has thresholds that suit values near 1, and takes no column for worthless.
            relative = (total + 1e-30) / (total + 1e-30).mean(1, keepdims=True) + 1e-6
            writer.add_tensor(f"{name}.in_sum2", (relative * windows.tokens.size).astype(np.float32))
            writer.add_tensor(f"{name}.counts", np.full((len(total), 1), windows.tokens.size, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
