"""Tiny random models of real architectures, and ways to alter their files."""

import json
import random
import shutil
from contextlib import suppress

import torch
from safetensors.torch import load_file, save_file

VOCABULARY = 320
_chance = random.Random(0)
_WORDS = ["".join(_chance.choices("abcdefghijklmnopqrstuvwxyz", k=_chance.randint(2, 7))) for _ in range(400)]
TEXT = " ".join(_chance.choices(_WORDS, k=2000)) + "\n"
OTHER_TEXT = " ".join(_chance.choices(_WORDS, k=500)) + "\n"
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m['role'] }}: {{ m['content'] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
    "tie_word_embeddings": False,
}
_VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 16, "patch_size": 4}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
_DEEPSEEK = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 2}
_GPT2 = {"vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 1}

# Our name for it: (model_type, config).
FAMILIES = {
    "llama": ("llama", _COMMON | {"num_hidden_layers": 3}),
    "tied": ("llama", _COMMON | {"tie_word_embeddings": True}),
    "deep": ("llama", _COMMON | {"num_hidden_layers": 12}),
    "odd": ("llama", _COMMON | {"hidden_size": 96, "intermediate_size": 136}),
    "qwen3": ("qwen3", _COMMON),
    "qwen3_moe": ("qwen3_moe", _COMMON | _EXPERTS | {"num_experts": 4}),
    "many_experts": ("qwen3_moe", _COMMON | _EXPERTS | {"num_experts": 48, "num_experts_per_tok": 1}),
    "mixtral": ("mixtral", _COMMON | {"num_local_experts": 4}),
    "granitemoe": (
        "granitemoe",
        _COMMON | {"num_local_experts": 4, "tie_word_embeddings": True, "logits_scaling": 2.0},
    ),
    "deepseek_v3": ("deepseek_v3", _COMMON | _EXPERTS | _LATENT | _DEEPSEEK),
    "phi3": ("phi3", _COMMON),
    "gemma3_text": (
        "gemma3_text",
        _COMMON
        | {"tie_word_embeddings": True, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "gemma3": (
        "gemma3",
        {"text_config": _COMMON | {"tie_word_embeddings": True}, "vision_config": _VISION, "mm_tokens_per_image": 4},
    ),
    "idefics3": (
        "idefics3",
        {"text_config": _COMMON | {"model_type": "llama"}, "vision_config": _VISION, "pad_token_id": 1},
    ),
    "gpt2": ("gpt2", _GPT2 | {"initializer_range": 0.08}),
}


def build(family, folder, seed=0, **changes):
    import transformers

    model_type, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings | changes)))
    sees = "vision_config" in settings
    torch.manual_seed(seed)
    model = (transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM).from_config(
        config
    )
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and not parameter.any():  # Some routers start at zero, where every choice is a tie.
            torch.nn.init.normal_(parameter, std=0.1)
        if ".layers.0." in name and parameter.ndim > 1:  # So that layers differ in sensitivity.
            parameter.data *= 1.5
    model.to(torch.float32 if family == "gpt2" else torch.bfloat16).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 16, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([TEXT], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE)


def tensors_of(folder):
    return {name: tensor for file in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def written_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))


def altered(source, folder, change=None, **config):
    """A copy of a model, with `change(tensors)` applied and `config` merged into config.json."""
    shutil.copytree(source, folder)
    if change:
        tensors = tensors_of(source)
        change(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config_of(source) | config))
    return folder


def without_defaults(folder):
    """Takes out of config.json each key that transformers fills in alike, as many published configs do."""
    import transformers

    def read():
        (folder / "config.json").write_text(json.dumps(config))
        return transformers.AutoConfig.from_pretrained(folder).to_dict()

    config = config_of(folder)
    whole, section = read(), config.get("text_config", config)
    for key in sorted(section.keys() - {"model_type"}):
        value = section.pop(key)
        with suppress(Exception):  # Each type rejects a config in its own way.
            if read() == whole:
                continue
        section[key] = value
    read()
    return folder


def sharded(source, folder):
    """A copy of a model with one shard a block, and one for the rest."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = tensors_of(source)
    files = {name: f"part-{name.split('.')[2] if '.layers.' in name else 'rest'}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def opened(model, **options):
    """As the stages share it, on the CPU."""
    from workbench.model.model import Model, ModelReference
    from workbench.runtime.settings import Runtime

    return Model(ModelReference(model), Runtime.of("cpu", **options))
