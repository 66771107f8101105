"""Run in .venv-mlx: `mlx_loader.py TOKENS.npy CHECKPOINT ...` saves each checkpoint's float32 logits beside it."""

import sys
from pathlib import Path

import mlx.core as mx
from mlx_lm.utils import load_model

tokens = mx.load(sys.argv[1])
for folder in map(Path, sys.argv[2:]):
    try:
        if '"mage_vl"' in (folder / "config.json").read_text():
            import optiq  # noqa: F401 (it adds this model to mlx-lm)
        model, _ = load_model(folder, strict=True)
        model.set_dtype(mx.float32)
        mx.save(f"{folder}.npy", model(tokens))
    except Exception as error:
        print(f"{folder.name}: {error!r}"[:600])
