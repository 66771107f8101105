"""An imatrix for llama-quantize, made from our statistics."""

from contextlib import closing, suppress
from pathlib import Path

import gguf
import numpy as np

from workbench.errors import WorkbenchError
from workbench.targets.config_format import Importance
from workbench.targets.gguf.files import read_header
from workbench.targets.gguf.template import template_of
from workbench.util.files import replacing

_MAKER, _US = "general.quantized_by", "mixed-precision-workbench"


def write_imatrix(path: Path, importance: Importance) -> None:
    """Write, in place of each column's mean square input, what an error in that column costs in KL."""
    if path.exists():
        maker = None
        with suppress(WorkbenchError):
            maker = read_header(path).fields.get(_MAKER)
        if not (maker and maker.value == _US):
            raise WorkbenchError(f"The imatrix would replace {path}, which we did not write. Give another name.")
    layout, tokens = importance.layout, importance.sequences * importance.length
    # Where the converter reorders value heads, these columns would not be the file's.
    moves = layout.setting("linear_num_value_heads") != layout.setting("linear_num_key_heads")
    template, sums = template_of(layout), dict[str, np.ndarray]()
    for layer in (layer for layer in importance.columns if layer.name in template.parts):
        name = template.parts[layer.name][0].tensor
        if not name.endswith(".weight") or layer.role == "kv_b" or (moves and ".ssm_out." in name):
            continue
        experts = template.tensors[name].shape[0] if layer.container else 1
        total = sums.setdefault(name, np.zeros((experts, layer.columns), np.float64))
        total[layer.expert or 0] += importance.columns[layer]
        if layer.role == "shared_gate_up":
            sums[name.replace("_gate_", "_up_")] = total
    with replacing(path) as draft, closing(gguf.GGUFWriter(draft, "")) as writer:
        writer.add_type(gguf.GGUFType.IMATRIX)
        writer.add_string(_MAKER, _US)
        writer.add_array("imatrix.datasets", importance.domains)
        writer.add_uint32("imatrix.chunk_count", importance.sequences)
        writer.add_uint32("imatrix.chunk_size", importance.length)
        for name, total in sums.items():
            # llama-quantize has thresholds that suit values near 1, and takes no column for worthless.
            relative = (total + 1e-30) / (total + 1e-30).mean(1, keepdims=True) + 1e-6
            writer.add_tensor(f"{name}.in_sum2", (relative * tokens).astype(np.float32))
            writer.add_tensor(f"{name}.counts", np.full((len(total), 1), tokens, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
