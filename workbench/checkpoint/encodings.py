"""FP8, MXFP4, NVFP4 and INT4 sources, seen as the 16-bit tensors that they stand for. Headers only; no torch."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from workbench.checkpoint.config import text_setting
from workbench.checkpoint.families import STACKS
from workbench.checkpoint.header import TensorInfo
from workbench.errors import WorkbenchError

# MiMo-V2.5's FP8 `qkv_proj`, which is stored ready to be cut across GPUs: [Q0 K0 V0 Q1 K1 V1 ...].

_QKV = re.compile(r"(?:model\.)?(?:language_model\.)?(mtp\.)?layers\.(\d{1,6})\.self_attn\.qkv_proj\.weight")


class Chunks(NamedTuple):
    number: int
    parts: tuple[int, int, int]  # The rows of Q, K and V in each.

    @property
    def rows(self) -> int:
        return sum(self.parts)

    def stored_runs(self, rows: range) -> Iterator[range]:
        """Yield where some rows of the plain [Q K V] are stored."""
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
    """Return the chunks for an FP8 tensor.

    No shape shows the order of its rows, so this goes by the family, as vLLM does.
    """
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


MX_BLOCK = 32
_FP8 = ("F8_E4M3", "F8_E5M2")
_EXPONENTS = ("U8", "F8_E8M0")
_SCALE_DTYPES = ("F32", "BF16", "F16", *_EXPONENTS)
# They belong to the source's own quantization, and mean nothing beside new weights.
_STALE_SCALES = (
    *(".input_scale", ".input_global_scale", "activation_scale", ".weight_shape"),
    *(".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".prob_scale"),
)
# With these, the stored numbers are not the layer's weights in their own order.
_REORDERED = ("weight_g_idx", "pre_quant_scale")


class Encoding(NamedTuple):
    """How a tensor is made from stored ones."""

    kind: Literal["fp8", "mxfp4", "nvfp4", "int4", "slice"]
    data: str
    scale: str | None = None
    block: tuple[int, int] = (1, 1)  # Rows and columns that share a scale.
    offset: int = 0  # Of a slice, in elements.
    chunks: Chunks | None = None  # If the rows are stored in another order.
    restart: int | None = None  # Row blocks begin anew after this many stored rows. None: with each matrix.
    extra: str | None = None  # NVFP4's scale for the whole tensor, or the zero points of INT4.


class Decoded(NamedTuple):
    tensors: dict[str, TensorInfo]
    encodings: dict[str, Encoding]  # Tensors that are absent here are stored as they are.


def decoded_view(model: str, config: Mapping[str, Any], stored: Mapping[str, TensorInfo]) -> Decoded:
    section = config.get("quantization_config")
    block = _block(model, section) if isinstance(section, dict) else None
    found: dict[str, tuple[TensorInfo, Encoding]] = {}
    for tensor in stored.values():
        if tensor.dtype in _FP8 and len(tensor.shape) > 1 and "scale" not in tensor.name.rpartition(".")[2]:
            found[tensor.name] = _fp8(model, tensor, stored, block, chunks_of(model, config, tensor))
        elif tensor.dtype in ("U8", "I8", "I32") and (unpacked := _in_four_bits(model, tensor, stored, section)):
            found[unpacked[0].name] = unpacked
    quantized, tensors = bool(found), {**stored, **{name: pair[0] for name, pair in found.items()}}
    for stack in (tensor for tensor in tensors.values() if len(tensor.shape) == 3):
        found |= {bias[0].name: bias for bias in _expert_biases(model, stack, stored)}
    used = {name for _, encoding in found.values() for name in (encoding.data, encoding.scale, encoding.extra)}
    plain = {n: t for n, t in stored.items() if n not in used and not (quantized and n.endswith(_STALE_SCALES))}
    return Decoded(plain | {n: pair[0] for n, pair in found.items()}, {n: pair[1] for n, pair in found.items()})


def _fp8(
    model: str,
    tensor: TensorInfo,
    stored: Mapping[str, TensorInfo],
    block: tuple[int, int] | None,
    chunks: Chunks | None,
) -> tuple[TensorInfo, Encoding]:
    names = (f"{tensor.name}_scale_inv", f"{tensor.name}_scale", tensor.name.removesuffix("weight") + "scale")
    if (scale := next((stored[name] for name in names if name in stored), None)) is None:
        raise WorkbenchError(f"{model}: the FP8 tensor {tensor.name} has no scale. Download all shards again.")
    blocks, restart = _blocks_by_scale_shape(tensor.shape, block), None
    if chunks:
        if block is None or scale.name != names[0]:
            raise WorkbenchError(
                f"{model}: {tensor.name} is FP8, but not in blocks under a weight_scale_inv as MiMo is published, so "
                "the order of its Q, K and V rows is not known. Start from the published model."
            )
        # Where one grid over all rows would have this shape too, vLLM takes the blocks to restart.
        by_chunk = (chunks.number * math.ceil(chunks.rows / block[0]), math.ceil(tensor.shape[1] / block[1]))
        blocks, restart = {by_chunk: block, **blocks}, chunks.rows if scale.shape == by_chunk else None
    if scale.shape not in blocks or scale.dtype not in _SCALE_DTYPES or not tensor.nbytes:
        raise _unexpected(model, scale, " or ".join(str(list(shape)) for shape in blocks))
    encoding = Encoding("fp8", tensor.name, scale.name, blocks[scale.shape], 0, chunks, restart)
    return TensorInfo(tensor.name, "BF16", *tensor[2:]), encoding


@lru_cache(maxsize=256)
def _blocks_by_scale_shape(
    shape: tuple[int, ...], block: tuple[int, int] | None
) -> dict[tuple[int, ...], tuple[int, int]]:
    *stack, rows, columns = shape
    if block:  # From the config alone: 192 rows under two scales are 128 + 64, not 96 + 96.
        return {(*stack, math.ceil(rows / block[0]), math.ceil(columns / block[1])): block}
    by_row: dict[tuple[int, ...], tuple[int, int]] = dict.fromkeys([(*stack, rows), (*stack, rows, 1)], (1, columns))
    return by_row | dict.fromkeys([(*stack,), (*stack, 1), (*stack, 1, 1)], (rows, columns))


def _block(model: str, section: Mapping[str, Any]) -> tuple[int, int] | None:
    block, groups = section.get("weight_block_size"), section.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(group.get("weights"), dict):
            block = block or group["weights"].get("block_structure")
    if block is None:
        return None
    if not (isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
        raise WorkbenchError(f"{model}: the FP8 block size in config.json is {block!r}. It must be [rows, columns].")
    return block[0], block[1]


def _in_four_bits(
    model: str, tensor: TensorInfo, stored: Mapping[str, TensorInfo], section: object
) -> tuple[TensorInfo, Encoding] | None:
    """Return None for any other packing, which is then refused as such."""
    module, _, leaf = tensor.name.rpartition(".")
    scale, name = stored.get(f"{module}.weight_scale"), f"{module}.weight"
    if scale is None or leaf not in ("weight", "weight_packed") or not len(tensor.shape) == len(scale.shape) == 2:
        return None if tensor.dtype == "I32" else _mxfp4(model, tensor, stored)
    settings = section if isinstance(section, dict) else {}
    if settings.get("transform_config") or any(f"{module}.{other}" in stored for other in _REORDERED):
        return None
    rows, columns = tensor.shape[0], tensor.shape[1] * (8 if tensor.dtype == "I32" else 2)
    if not tensor.nbytes or scale.shape[0] != rows or not scale.shape[1] or columns % scale.shape[1]:
        return None
    group, info = columns // scale.shape[1], TensorInfo(name, "BF16", (rows, columns), tensor.file)
    overall = stored.get(f"{module}.weight_global_scale") or stored.get(f"{module}.weight_scale_2")
    if (tensor.dtype, scale.dtype, group) == ("U8", "F8_E4M3", 16) and overall and math.prod(overall.shape) == 1:
        return info, Encoding("nvfp4", tensor.name, scale.name, (1, group), extra=overall.name)
    if (tensor.dtype, scale.dtype, group) == ("U8", "U8", MX_BLOCK):
        return info, Encoding("mxfp4", tensor.name, scale.name, (1, group))
    if tensor.dtype != "I32" or scale.dtype not in ("F32", "BF16", "F16") or not _all_integers_have_four_bits(settings):
        return None
    zeros = stored.get(f"{module}.weight_zero_point")
    if zeros and (zeros.dtype, zeros.shape) != ("I32", (-(-rows // 8), scale.shape[1])):
        raise _unexpected(model, zeros, f"I32 of shape {[-(-rows // 8), scale.shape[1]]}")
    info = info._replace(dtype="F16" if scale.dtype == "F16" else "BF16")
    return info, Encoding("int4", tensor.name, scale.name, (1, group), extra=zeros.name if zeros else None)


def _all_integers_have_four_bits(section: Mapping[str, Any]) -> bool:
    """The shapes of packed integers do not tell their width, so compressed-tensors' config must give only one."""
    groups = section.get("config_groups")
    weights = [x.get("weights") for x in groups.values() if isinstance(x, dict)] if isinstance(groups, dict) else []
    return {str(x.get("num_bits")) for x in weights if isinstance(x, dict) and x.get("type") != "float"} == {"4"}


def _mxfp4(model: str, tensor: TensorInfo, stored: Mapping[str, TensorInfo]) -> tuple[TensorInfo, Encoding] | None:
    """Two values a byte: gpt-oss's `_blocks` and `_scales`, or DeepSeek V4's `weight` and `scale`."""
    if tensor.name.endswith("_blocks") and len(tensor.shape) > 2 and tensor.shape[-1] == MX_BLOCK // 2:
        name = tensor.name.removesuffix("_blocks")
        scale, shape = stored.get(f"{name}_scales"), (*tensor.shape[:-2], tensor.shape[-2] * MX_BLOCK)
        if scale is None:
            raise WorkbenchError(f"{model}: the MXFP4 tensor {tensor.name} has no scales. Download all shards again.")
    elif tensor.name.endswith(".weight") and len(tensor.shape) == 2:
        name, shape = tensor.name, (tensor.shape[0], 2 * tensor.shape[1])
        scale = stored.get(name.removesuffix("weight") + "scale")
        if scale is None or scale.dtype not in _EXPONENTS:
            return None
    else:
        return None
    expected = (*shape[:-1], shape[-1] // MX_BLOCK)
    if scale.shape != expected or shape[-1] % MX_BLOCK or scale.dtype not in _EXPONENTS or not tensor.nbytes:
        raise _unexpected(model, scale, f"exponent bytes of shape {list(expected)}")
    return TensorInfo(name, "BF16", shape, tensor.file), Encoding("mxfp4", tensor.name, scale.name, (1, MX_BLOCK))


def _expert_biases(
    model: str, stack: TensorInfo, stored: Mapping[str, TensorInfo]
) -> Iterator[tuple[TensorInfo, Encoding]]:
    """Stacked experts are written one by one, so their stacked biases are cut up in the same way."""
    bias, projections = stored.get(f"{stack.name}_bias"), STACKS.get(".".join(stack.name.split(".")[-2:]))
    if bias is None or projections is None:
        return
    if bias.shape not in (stack.shape[:2], stack.shape[::2]):  # The second for a transposed stack.
        raise _unexpected(model, bias, str(list(stack.shape[:2])))
    rows = bias.shape[1] // len(projections)
    for number in range(stack.shape[0] * len(projections)):
        expert, position = divmod(number, len(projections))
        name = f"{stack.name.rpartition('.')[0]}.{expert}.{projections[position]}.bias"
        yield TensorInfo(name, bias.dtype, (rows,), bias.file), Encoding("slice", bias.name, offset=number * rows)


def _unexpected(model: str, tensor: TensorInfo, expected: str) -> WorkbenchError:
    return WorkbenchError(
        f"{model}: {tensor.name} is {tensor.dtype} of shape {list(tensor.shape)}, where its weight and config.json "
        f"call for {expected}. A guess could silently corrupt the model. Start from a 16-bit copy of it."
    )
