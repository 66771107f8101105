"""Run in .venv-mlx: `mlx_vlm_loader.py CHECKPOINT ...` gives each the prompts in CHECKPOINT.*.npz, as `generate` does.

Beside each prompt it saves the float32 log-probabilities of the next token.
"""

import sys
from pathlib import Path

import mlx.core as mx
from mlx_vlm.generate import generate_step
from mlx_vlm.utils import load_model

for folder in map(Path, sys.argv[1:]):
    try:
        model = load_model(folder)
        model.set_dtype(mx.float32)
        for prompt in folder.parent.glob(f"{folder.name}.*.npz"):
            inputs = mx.load(str(prompt))
            tokens, pixels = inputs.pop("input_ids"), inputs.pop("pixel_values", None)
            _, logprobs = next(generate_step(tokens, model, pixels, mx.ones_like(tokens), max_tokens=1, **inputs))
            mx.save(str(prompt.with_suffix(".npy")), logprobs)
    except Exception as error:
        print(f"{folder.name}: {error!r}"[:600])
