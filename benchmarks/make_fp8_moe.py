"""Write a synthetic block-scaled FP8 mixture-of-experts checkpoint, for streaming benchmarks.

Weights are random, so it says nothing about quality. Names follow Qwen3-MoE, plus one multi-token
prediction tensor that transformers does not know. One shard a layer; the defaults give 0.9 GB.
With --split-scales each shard's last scale is stored in the following shard.

    make_fp8_moe.py out/src --layers 4 --experts 32
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

BLOCK, HEAD, VOCAB, FP8_MAX = 128, 128, 4096, 448.0
Tensors = dict[str, torch.Tensor]


def dense(*shape: int) -> torch.Tensor:
    return (0.02 * torch.randn(shape)).bfloat16()


def fp8(name: str, rows: int, columns: int) -> Tensors:
    blocks = 0.02 * torch.randn(rows // BLOCK, BLOCK, columns // BLOCK, BLOCK)
    blocks *= 0.5 + torch.rand(rows // BLOCK, 1, columns // BLOCK, 1)
    scale = blocks.abs().amax((1, 3), keepdim=True) / FP8_MAX
    weight = (blocks / scale).reshape(rows, columns).to(torch.float8_e4m3fn)
    return {f"{name}.weight": weight, f"{name}.weight_scale_inv": scale[:, 0, :, 0].contiguous()}


def shards(layers: int, experts: int, hidden: int, width: int) -> Iterator[Tensors]:
    for i in range(layers):
        at = f"model.layers.{i}"
        shard = {f"{at}.mlp.gate.weight": dense(experts, hidden)}
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shard[f"{at}.{norm}.weight"] = 1 + dense(hidden)
        for norm in ("q_norm", "k_norm"):
            shard[f"{at}.self_attn.{norm}.weight"] = 1 + dense(HEAD)
        for name, rows in (("q", hidden), ("k", 2 * HEAD), ("v", 2 * HEAD), ("o", hidden)):
            shard |= fp8(f"{at}.self_attn.{name}_proj", rows, hidden)
        for e in range(experts):
            shard |= fp8(f"{at}.mlp.experts.{e}.gate_proj", width, hidden)
            shard |= fp8(f"{at}.mlp.experts.{e}.up_proj", width, hidden)
            shard |= fp8(f"{at}.mlp.experts.{e}.down_proj", hidden, width)
        yield shard
    yield {
        "model.embed_tokens.weight": dense(VOCAB, hidden),
        "model.norm.weight": 1 + dense(hidden),
        "lm_head.weight": dense(VOCAB, hidden),
        "model.mtp.layers.0.eh_proj.weight": dense(hidden, 2 * hidden),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--model-type", default="qwen3_moe")
    parser.add_argument("--split-scales", action="store_true")
    args = parser.parse_args()

    torch.manual_seed(0)
    args.out.mkdir(parents=True)
    weight_map: dict[str, str] = {}
    carried: Tensors = {}
    total = 0
    for i, own in enumerate(shards(args.layers, args.experts, args.hidden, args.width)):
        shard = carried | own
        carried = dict([shard.popitem()]) if args.split_scales and i < args.layers else {}
        file = f"model-{i + 1:05}-of-{args.layers + 1:05}.safetensors"
        save_file(shard, args.out / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
        total += sum(t.nbytes for t in shard.values())

    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (args.out / "model.safetensors.index.json").write_text(json.dumps(index))
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": args.model_type,
        "dtype": "bfloat16",
        "vocab_size": VOCAB,
        "hidden_size": args.hidden,
        "intermediate_size": args.width,
        "moe_intermediate_size": args.width,
        "num_hidden_layers": args.layers,
        "num_attention_heads": args.hidden // HEAD,
        "num_key_value_heads": 2,
        "head_dim": HEAD,
        "num_experts": args.experts,
        "num_experts_per_tok": 2,
        "tie_word_embeddings": False,
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
        },
    }
    (args.out / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
