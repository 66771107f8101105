"""Comparing the matrices that a loaded model would multiply by with those that it should."""

import re

import torch

from tests.rehearsal.kernels import multiplied

FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "wk_weights_proj": ("wk", "weights_proj"),
    "qkvr": ("wq_du", "wk_dv", "wv_dv", "wr_du"),
}
NUMBERED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def relative(found, wanted, dim=None):
    return ((found - wanted).norm(dim=dim) / wanted.norm(dim=dim)).nan_to_num(torch.inf)


def kernel_of(layer):
    """The innermost of the objects that vLLM chose for a layer."""
    links = ("linear_method", "scheme", "kernel", "fp8_linear", "moe_kernel", "fused_experts")
    chosen = getattr(layer, "scheme", None) or layer.quant_method
    while inner := next((getattr(chosen, link) for link in links if getattr(chosen, link, None)), None):
        chosen = inner
    return type(chosen).__name__


def layers_of(model):
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    kinds = (LinearBase, ParallelLMHead, RoutedExperts)
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


def common_name(name):
    """The same for a layer's name in a checkpoint and in vLLM."""
    name = name.removesuffix(".routed_experts").replace("block_sparse_moe", "mlp")
    name = re.sub(r"(?<=\d\.)w\d$", lambda found: NUMBERED[found[0]], name)
    return re.sub(r"^((language_)?model\.|transformer\.)+", "", name)


def held_matrix(layer, dtype):
    multiplied.clear()
    columns = getattr(layer, "input_size_per_partition", None) or getattr(layer, "input_size", None)
    layer.quant_method.apply(layer, torch.ones(1, columns or layer.embedding_dim, dtype=dtype), None)
    return multiplied[0] if multiplied else layer.weight.float()


def weight_errors(model, dtype, wanted):
    """On one GPU, each layer's distance from its matrix in `wanted`. Infinite for one that vLLM does not hold."""
    wanted = {common_name(name): matrix for name, matrix in wanted.items()}
    errors = dict.fromkeys(wanted, torch.inf)
    for name, layer in model.named_modules():
        if common_name(name) == "embed_tokens" and "embed_tokens" in wanted:
            rows = torch.arange(len(wanted["embed_tokens"]))
            errors["embed_tokens"] = float(relative(layer(rows).float(), wanted["embed_tokens"]))
    for name, layer in layers_of(model).items():
        parent, _, leaf = (name := common_name(name)).rpartition(".")
        if hasattr(layer, "moe_config"):
            x = torch.ones(1, layer.moe_config.hidden_dim, dtype=dtype)
            layer.forward_modular(x, torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.int32))
            members = [f"{name}.{n}.{p}" for n in range(len(multiplied) // 3) for p in NUMBERED.values()]
            found = list(multiplied)
        else:
            members = [name] if name in wanted else [f"{parent}.{member}" for member in FUSED.get(leaf, ())]
            members = [member for member in members if member in wanted]  # Gemma 4's global layers have no v_proj.
            if not members:
                continue
            rows = [len(wanted[member]) for member in members]
            found = held_matrix(layer, dtype)[: sum(rows)].split(rows)
        for member, matrix in zip(members, found, strict=True):
            rows, columns = wanted[member].shape
            errors[member] = float(relative(matrix[:rows, :columns], wanted[member]))
    return errors


def absorbed_errors(model, dtype):
    """Latent attention decodes with a copy of kv_b_proj, which vLLM gets by passing an identity through the layer."""
    errors = {}
    for name, module in model.named_modules():
        if hasattr(module, "W_UV"):
            copy = torch.cat((module.W_UK_T, module.W_UV.transpose(1, 2)), 1).flatten(0, 1).float()
            held = held_matrix(module.kv_b_proj, dtype)[: len(copy), : copy.shape[1]]
            errors[f"{name}'s copy of kv_b_proj"] = float(relative(copy, held))
    return errors


def wrong_caches(model, wanted):
    """The blocks whose cache has another type or other scales than `wanted`, in which zeros stand for 16 bits."""
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.models.utils import extract_layer_index

    found = torch.zeros_like(wanted)
    for name, layer in model.named_modules():
        if isinstance(layer, Attention) and layer.kv_cache_dtype.startswith("fp8"):
            found[extract_layer_index(name)] = torch.tensor([layer._k_scale_float, layer._v_scale_float])
    return (found != wanted).any(1).nonzero().flatten().tolist()
