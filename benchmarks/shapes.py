"""Checkpoints with the shapes of large models, whose weights are random or take no room on disk."""

import json
import math
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from shared import ROOT

sys.path.insert(0, str(ROOT))
from tests.support import tiny

_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_LLAMA = {"model_type": "llama", "vocab_size": 128256}
_QWEN = {"model_type": "qwen3_moe", "vocab_size": 151936, "num_experts": 128, "num_experts_per_tok": 8}
CONFIGS = {
    "Llama-8B": _LLAMA | dict(zip(_KEYS, (32, 4096, 14336, 32, 8), strict=True)),
    "Llama-70B": _LLAMA | dict(zip(_KEYS, (80, 8192, 28672, 64, 8), strict=True)),
    "Qwen3-30B-A3B": _QWEN | dict(zip(_KEYS, (48, 2048, 6144, 32, 4), strict=True), moe_intermediate_size=768),
    "Qwen3-235B": _QWEN | dict(zip(_KEYS, (94, 4096, 12288, 64, 4), strict=True), moe_intermediate_size=1536),
}
_HEAD = 128
WORDS = tiny.TEXT.split()


def config_of(name: str, **changes: int) -> dict:
    usual = {"head_dim": _HEAD, "tie_word_embeddings": False, "max_position_embeddings": 8192, "dtype": "bfloat16"}
    return CONFIGS[name] | usual | changes


def shards(config: dict) -> list[dict[str, tuple[int, ...]]]:
    """One for each block, and one for the rest."""
    hidden, vocabulary, size = config["hidden_size"], config["vocab_size"], config["head_dim"]
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    block = {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
    block |= {f"self_attn.{name}_proj": (keys, hidden) for name in "kv"}
    block |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
    width, mlps = config["intermediate_size"], ["mlp"]
    if experts := config.get("num_experts"):
        width, mlps = config["moe_intermediate_size"], [f"mlp.experts.{number}" for number in range(experts)]
        block |= {"mlp.gate": (experts, hidden), "self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
    for mlp in mlps:
        block |= {f"{mlp}.gate_proj": (width, hidden), f"{mlp}.up_proj": (width, hidden)}
        block |= {f"{mlp}.down_proj": (hidden, width)}
    found = [{f"model.layers.{n}.{name}": x for name, x in block.items()} for n in range(config["num_hidden_layers"])]
    found += [{"model.embed_tokens": (vocabulary, hidden), "lm_head": (vocabulary, hidden), "model.norm": (hidden,)}]
    return [{f"{name}.weight": shape for name, shape in shard.items()} for shard in found]


def _described(folder: Path, config: dict) -> Path:
    tiny.tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def hollow(folder: Path, config: dict) -> Path:
    """All zeros, in sparse files."""
    _described(folder, config)
    for number, shard in enumerate(shards(config)):
        header, end = {}, 0
        for name, shape in shard.items():
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
        with (folder / f"{number}.safetensors").open("wb") as stream:
            stream.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
            stream.truncate(stream.tell() + end)
    return folder


def drawn(folder: Path, config: dict, device: str = "cpu") -> Path:
    _described(folder, config)
    for number, shard in enumerate(shards(config)):
        values = {name: 0.02 * torch.randn(shape, device=device) + (len(shape) == 1) for name, shape in shard.items()}
        save_file({name: x.bfloat16().cpu() for name, x in values.items()}, folder / f"{number}.safetensors")
    return folder
