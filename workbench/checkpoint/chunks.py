"""MiMo-V2.5's FP8 `qkv_proj`, which is stored ready to be cut across GPUs: [Q0 K0 V0 Q1 K1 V1 ...]."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from workbench.checkpoint.config import text_setting
from workbench.checkpoint.header import TensorInfo
from workbench.errors import WorkbenchError

_QKV = re.compile(r"(?:model\.)?(?:language_model\.)?(mtp\.)?layers\.(\d{1,6})\.self_attn\.qkv_proj\.weight")


class Chunks(NamedTuple):
    number: int
    parts: tuple[int, int, int]  # The rows of Q, K and V in each.

    @property
    def rows(self) -> int:
        return sum(self.parts)

    def stored_runs(self, rows: range) -> Iterator[range]:
        """Where some rows of the plain [Q K V] are stored."""
        plain = offset = 0
        for part in self.parts:
            for chunk in range(self.number):
                first, last = max(rows.start - plain, 0), min(rows.stop - plain, part)
                if first < last:
                    yield range(chunk * self.rows + offset + first, chunk * self.rows + offset + last)
                plain += part
            offset += part


def is_mimo_v2(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")).startswith("mimo_v2")


def chunks_of(model: str, config: Mapping[str, Any], tensor: TensorInfo) -> Chunks | None:
    """For an FP8 tensor. No shape shows the order of its rows, so this goes by the family, as vLLM does."""
    if not (is_mimo_v2(config) and (found := _QKV.fullmatch(tensor.name))):
        return None

    def refusal(problem: str) -> WorkbenchError:
        return WorkbenchError(
            f"{model}: the rows of {tensor.name} are stored in chunks of Q, K and V, and {problem}. "
            "Check that config.json belongs to these weights."
        )

    def size(*keys: str) -> int:
        value = next(filter(None, (text_setting(config, key) for key in keys)), None)
        if type(value) is not int or value < 0:
            raise refusal(f"config.json has no valid {keys[0]}")
        return value

    pattern, block = text_setting(config, "hybrid_layer_pattern"), int(found[2])
    if not found[1] and not (isinstance(pattern, list) and block < len(pattern)):
        raise refusal("config.json has no hybrid_layer_pattern that covers this block")
    kind = "swa_" if found[1] or pattern[block] == 1 else ""  # The multi-token predictor has a sliding window.
    heads, shared = size(f"{kind}num_attention_heads"), size(f"{kind}num_key_value_heads")
    width, value_width = size(f"{kind}head_dim"), size(f"{kind}v_head_dim", f"{kind}head_dim")
    number = size("num_key_value_heads")  # That of full attention, in every block.
    if heads % number or shared % number:
        raise refusal(f"{number} chunks do not divide its {heads} query and {shared} key heads")
    chunks = Chunks(number, (heads // number * width, shared // number * width, shared // number * value_width))
    if tensor.shape[:-1] != (number * chunks.rows,):
        raise refusal(f"its shape {list(tensor.shape)} is not {number} chunks of {chunks.rows} rows")
    return chunks
