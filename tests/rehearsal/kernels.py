"""Stand-ins in plain torch for the compiled kernels and for attention."""

from unittest import mock

import torch
import torch.nn.functional as F

from tests.rehearsal.decoding import (
    cutlass_fp4_matrix,
    embedding_matrix,
    humming_matrix,
    levels,
    marlin_matrix,
    rounded_fp4,
    rounded_fp8,
    scaled,
    unpack,
    unpermuted,
)

multiplied = []  # The matrices [rows, columns] that the stand-ins last decoded.


def multiply(x, matrix, bias=None, dtype=None):
    multiplied[:] = [matrix]
    return F.linear(x.float(), matrix, None if bias is None else bias.float()).to(dtype or x.dtype)


def marlin_gemm(a, c, packed, bias, scales, a_scales, global_scale, zeros, workspace, kind, *_):
    from vllm.model_executor.layers.quantization.utils.marlin_utils import get_scale_perms
    from vllm.scalar_type import ScalarType

    bias = None if bias is None else unpermuted(bias, get_scale_perms()[1])
    return multiply(a, marlin_matrix(packed, scales, global_scale, ScalarType.from_id(kind), a.dtype, zeros), bias)


def machete_mm(a, packed, kind, out_type, scales, zeros, *_):
    from vllm.scalar_type import ScalarType

    kind = ScalarType.from_id(kind)
    matrix = scaled(unpack(packed.T, kind.size_bits).float() - kind.bias, scales.T)
    # Its zero points are offsets, already multiplied by the scales.
    return multiply(a, matrix if zeros is None else matrix + scaled(torch.ones_like(matrix), zeros.T))


def gathered(ids, packed, scales, hidden, bits):
    multiplied[:] = [embedding_matrix(packed, scales, hidden, bits)]
    return multiplied[0][ids].to(scales.dtype)


def cutlass_scaled_mm(out, a, b, a_scale, b_scale, bias):
    out.copy_(multiply(a.float() * a_scale.reshape(-1, 1), b.float().T * b_scale.reshape(-1, 1), bias))


def scaled_fp4_quant(x, inverse_scale, padded_n=None, **_):
    """Hands the rounded values on unpacked, and the input scale in place of the block scales."""
    x = x.reshape(-1, x.shape[-1])
    return F.pad(rounded_fp4(x, inverse_scale), (0, (padded_n or x.shape[1]) - x.shape[1])), inverse_scale


def cutlass_scaled_fp4_mm(a, packed, inverse_scale, swizzled, alpha, dtype):
    return multiply(a / inverse_scale, cutlass_fp4_matrix(packed, swizzled) * alpha * inverse_scale, None, dtype)


def humming_repack(config, tensors):
    from humming.transform import check_and_pad_tensors

    kept = ("weight", "weight_scale", "weight_scale_2", "zero_point", "bias")
    return {name: tensor for name, tensor in check_and_pad_tensors(config, tensors).items() if name in kept}


def humming_forward(config, inputs, weight, weight_scale=None, weight_scale_2=None, bias=None, zero_point=None, **_):
    matrix = humming_matrix(config, weight, weight_scale, weight_scale_2, zero_point)
    return multiply(inputs, matrix, None if bias is None else bias[: len(matrix)])


def vocab_parallel_embedding(out, ids, weight, start, end, *_):
    out.copy_(weight[(ids - start).clamp(0, len(weight) - 1)] * ((ids >= start) & (ids < end))[:, None])


def topk_softmax(weights, ids, _indices, logits, renormalize, *_):
    top = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(top.values / top.values.sum(-1, keepdim=True) if renormalize else top.values)
    ids.copy_(top.indices)


def expert_matrix(experts, packed, side, number, dtype):
    """One expert's first (gate and up) or second matrix, and how its inputs are rounded."""
    from vllm.scalar_type import ScalarType

    def part(pattern):
        value = getattr(experts.quant_config, pattern.format(side))
        return None if value is None else value[number] if value.numel() > 1 else value.reshape(())

    kernel, config, scales, packed = type(experts).__name__, experts.quant_config, part("w{}_scale"), packed[number]
    second, zeros = part("g{}_alphas"), part("w{}_zp")
    if "Marlin" in kernel:
        return marlin_matrix(packed, scales, second, ScalarType.from_id(experts.quant_type_id), dtype, zeros), None
    if "Humming" in kernel:
        return humming_matrix(getattr(config, f"w{side}_humming_config"), packed, scales, second, zeros), None
    if kernel == "CutlassExpertsFp4":
        inverse = part("a{}_gscale")
        matrix = cutlass_fp4_matrix(packed, scales) * part("g{}_alphas") * inverse
        return matrix, lambda x: rounded_fp4(x, inverse) / inverse
    if scales is None:
        return packed.float(), None
    if packed.dtype == torch.float8_e4m3fn:
        return packed.float() * scales.reshape(-1, 1), lambda x: rounded_fp8(x, part("a{}_scale"))
    assert "Triton" in kernel, f"the rehearsal has no stand-in for {kernel}"
    bits = 4 if config.use_int4_w4a16 else 8
    values = levels(unpack(packed, bits), bits, False, None if zeros is None else unpack(zeros.T, bits).T)
    assert values.shape[1] == scales.shape[1] * config.block_shape[1], "the kernel's group size misses the scales"
    return scaled(values, scales), None


def run_experts(kernel, hidden_states, w1, w2, topk_weights, topk_ids, activation, *_, **__):
    assert activation.value == "silu", f"the rehearsal has no stand-in for {activation}"
    x, out = hidden_states.float(), torch.zeros(hidden_states.shape)
    multiplied.clear()
    for number in range(len(w1)):
        first, round_first = expert_matrix(kernel.fused_experts, w1, 1, number, hidden_states.dtype)
        second, round_second = expert_matrix(kernel.fused_experts, w2, 2, number, hidden_states.dtype)
        gate, up = F.linear(round_first(x) if round_first else x, first).chunk(2, -1)
        inner = F.silu(gate) * up
        share = (topk_weights * (topk_ids == number)).sum(-1, keepdim=True)
        out += share * F.linear(round_second(inner) if round_second else inner, second)
        multiplied.extend((*first.chunk(2), second))
    return out.to(hidden_states.dtype)


def attend(q, k, v, scale, window=None, sinks=None):
    """Causal attention over [tokens, heads, width]. A head's sink is the score of one more token, whose value is 0."""
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    mask = (distance >= 0) & (distance < (window or len(q)))
    if sinks is not None:
        k, v = (F.pad(part, (0, 0, 0, 0, 0, 1)) for part in (k, v))
        scores = mask.float().log().expand(len(sinks), -1, -1)
        mask = torch.cat((scores, sinks.float()[:, None, None].expand(-1, len(q), 1)), -1)
    heads = (part.float().transpose(0, 1) for part in (q, k, v))
    return F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True).transpose(0, 1)


def attention(layer, q, k, v, *_, **__):
    if layer.kv_cache_dtype.startswith("fp8"):
        k, v = rounded_fp8(k.float(), layer._k_scale), rounded_fp8(v.float(), layer._v_scale)
    widths = layer.head_size, layer.head_size, layer.head_size_v
    heads = (part.reshape(len(part), -1, width) for part, width in zip((q, k, v), widths, strict=True))
    return (
        attend(*heads, layer.impl.scale, layer.sliding_window, getattr(layer.impl, "sinks", None))
        .flatten(1)
        .to(q.dtype)
    )


def latent_attention(layer, q, latent, k_rotary, *_, **__):
    """As in decoding, with the matrices that vLLM took out of kv_b_proj."""
    plain, rotary = q.float().split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], -1)
    query = torch.cat((torch.einsum("thp,hpl->thl", plain, layer.W_UK_T.float()), rotary), -1)
    mixed = attend(query, torch.cat((latent[:, None], k_rotary), -1), latent[:, None], layer.scale)
    return torch.einsum("thl,hlv->thv", mixed, layer.W_UV.float()).flatten(1).to(q.dtype)


def install_kernels(capability):
    from vllm import _custom_ops as ops

    compiled = {
        "gptq_marlin_repack": lambda packed, size_k, *_: packed.reshape(size_k // 16, -1).clone(),
        "marlin_gemm": marlin_gemm,
        "machete_prepack_B": lambda packed, *_: packed,
        "machete_mm": machete_mm,
        "vocab_parallel_embedding": vocab_parallel_embedding,
        "cutlass_scaled_mm": cutlass_scaled_mm,
        "static_scaled_fp8_quant": lambda out, x, scale, *_: out.copy_((x.float() / scale).clamp(-448, 448)),
        "cutlass_scaled_mm_supports_fp8": lambda _: capability >= 89,
        "cutlass_scaled_mm_supports_block_fp8": lambda _: capability >= 90,
        "cutlass_group_gemm_supported": lambda _: capability in (90, 100),
        "cutlass_scaled_mm_supports_fp4": lambda _: capability >= 100,
    }
    never_called = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new", "gelu_fast", "gelu_quick")
    never_called += ("relu_squared", "silu_and_mul_with_clamp")
    for name, function in (dict.fromkeys(never_called) | compiled).items():
        setattr(torch.ops._C, name, function)
    torch.ops._moe_C.topk_softmax = topk_softmax
    ops.scaled_fp4_quant, ops.cutlass_scaled_fp4_mm = scaled_fp4_quant, cutlass_scaled_fp4_mm

    import humming.config.config
    import humming.ops
    import humming.transform
    import vllm.utils.humming
    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.model_executor.layers.attention import attention as plain
    from vllm.model_executor.layers.attention import mla_attention as latent
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
    from vllm.model_executor.layers.fusion import fused_act_quant
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors_embedding
    from vllm.model_executor.models import registry
    from vllm.triton_utils import triton
    from vllm.v1.attention.backends.mla import prefill
    from vllm.v1.worker.workspace import init_workspace_manager

    def gate(layer, x):
        if not layer.is_unquantized:
            return super(GateLinear, layer).forward(x)
        return layer._return(F.linear(x.float(), layer.weight.float()).to(layer.out_dtype or x.dtype))

    humming.config.config._cuda_compiler_version = lambda _: (13, 0)
    humming.ops.unpack_weight = unpack
    compressed_tensors_embedding._dequant_gather_triton = gathered
    humming.transform.transform_humming_tensors = humming_repack
    vllm.utils.humming.humming_forward = humming_forward
    vllm.utils.humming.get_heuristics_config = lambda *_, **__: []
    plain.Attention.forward, latent.MLAAttention.forward = attention, latent_attention
    latent.get_mla_prefill_backend = prefill.get_mla_prefill_backend = lambda *_: mock.MagicMock
    FusedMoEKernel.apply, GateLinear.forward = run_experts, gate
    sparse_attn_indexer.has_deep_gemm = lambda: True  # So that such a model loads. Its forward pass has no stand-in.
    triton.Config = lambda *_, num_stages=1, **__: mock.MagicMock(num_stages=num_stages)
    init_workspace_manager(torch.device("cpu"))
    fused_act_quant._FUSED_ACT_QUANT.clear()
    registry._run_in_subprocess = lambda function: function()  # A child would not see the pretence.
