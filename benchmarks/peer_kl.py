"""A checkpoint's mean KL on given tokens, as transformers and the format's own library decode it. Nothing of ours."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


@torch.no_grad()
def main(source: str, checkpoint: Path, tokens: Path) -> None:
    place = {"gguf_file": "model.gguf"} if (checkpoint / "model.gguf").exists() else {}
    original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model, kl = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, device_map="cpu", **place), []
    for row in torch.tensor(json.loads(tokens.read_text())):
        p, q = (own(row[None]).logits[0].float().log_softmax(-1) for own in (original, model))
        kl.append(float((p.exp() * (p - q)).sum(-1).mean()))
    print(json.dumps({"kl": sum(kl) / len(kl)}))


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
