"""Fine-tunes of the tiny models, in the forms that people have them."""

import copy
import json

import peft
import torch
import transformers

from tests.support import tiny

SMALL = {"text": tiny.TEXT, "samples": 4, "seq_len": 32}
W4 = {"bits": 4, "group_size": 32, "extra_config": {}}
ATTENTION = {"target_modules": ["q_proj", "v_proj", "o_proj"]}
EXPERTS = ATTENTION | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def load(folder):
    sees = "vision_config" in tiny.config_of(folder)
    return (transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM).from_pretrained(
        folder
    )


def adapted(model, config=None, **options):
    """With an adapter whose every parameter has moved, as training would leave it."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, config or peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def forms_of(model, folder, tokenizer=None):
    """One fine-tune in every form. PEFT's own merge, saved by transformers, is the judge."""
    model.save_pretrained(folder / "adapter")
    merged = copy.deepcopy(model).merge_and_unload()
    merged.save_pretrained(folder / "merged")
    (tokenizer or tiny.tokenizer()).save_pretrained(folder / "merged")
    return {"saved": folder / "merged", "memory": merged, "peft": model, "adapter": folder / "adapter"}


def weights_of(folder):
    return (folder / "model.safetensors").read_bytes()


def state_of(model):
    """All that a call could have changed."""
    tensors = {
        n: (t.data_ptr(), t.dtype, t.requires_grad, t.grad is None, t.float().sum().item())
        for n, t in model.state_dict(keep_vars=True).items()
    }
    modules = {
        n: (type(m), m.training, len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m)))
        for n, m in model.named_modules()
    }
    return tensors, modules, repr(vars(model.config))


def change_settings(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes), "utf-8-sig")  # As Notepad saves it.
