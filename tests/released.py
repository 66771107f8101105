"""A model that is the same on every machine, and what a release writes for it.

    python -m tests.released run FOLDER   # what `run` stores; for a new format version
    python -m tests.released all FOLDER   # a sample of every other format; for a release
    python -m tests.released golden       # values for raised METHOD_VERSION or ROUNDING_VERSION

Only the public interface is used, so this also runs on a released commit.
"""

import hashlib
import json
import shutil
import sys
import tempfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import optuna
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.support import tiny
from workbench.searching import studies

TEXT = {"text": tiny.TEXT, "samples": 8, "seq_len": 32}
SEARCH = {"budget": "6bpw", "bits": (3, 4, 8, 16), "pins": {"layers.0.self_attn.o_proj": 8}, "head": False}
TRIALS = 4
WRITTEN_TARGETS = ("autoround", "compressed-tensors", "mlx", "modelopt")

_CONFIG = {"vocab_size": 288, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
_CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": False, "dtype": "bfloat16"}
_ATTENTION = {"q_proj": (64, 64), "k_proj": (32, 64), "v_proj": (32, 64), "o_proj": (64, 64)}
_MLP = {"gate_proj": (128, 64), "up_proj": (128, 64), "down_proj": (64, 128)}


def build(folder, experts=0):
    """Without transformers' initialisers, and from NumPy's frozen generator, so that no upgrade changes a byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    block = {f"self_attn.{name}": shape for name, shape in _ATTENTION.items()}
    block |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
    for parent in [f"mlp.experts.{number}" for number in range(experts)] or ["mlp"]:
        block |= {f"{parent}.{name}": shape for name, shape in _MLP.items()}
    config = _CONFIG | {"model_type": "llama"}
    if experts:
        block |= {"mlp.gate": (experts, 64), "self_attn.q_norm": (32,), "self_attn.k_norm": (32,)}
        config |= {"model_type": "qwen3_moe", "num_experts": experts, "num_experts_per_tok": 2}
        config |= {"moe_intermediate_size": 128}
    shapes = {f"model.layers.{number}.{name}": shape for number in range(2) for name, shape in block.items()}
    shapes |= {"model.embed_tokens": (288, 64), "model.norm": (64,), "lm_head": (288, 64)}
    generator = np.random.RandomState(0)
    tensors = {
        f"{name}.weight": torch.tensor(generator.normal(len(shape) == 1, 0.1, shape)).bfloat16()
        for name, shape in shapes.items()
    }
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def rtn_hash(model, target, out):
    """Of the weights that a preset gives: `rtn` has no sums, so they are the same on every machine."""
    floor = {"capability": 8.9} if target == "modelopt" else {}  # The first release's FP8 loads on no older GPU.
    path = wb.quantize(model, "w4a16_mixed", out, target=target, **floor).path
    return hashlib.sha256((path / "model.safetensors").read_bytes()).hexdigest()


def predicted_kl(model):
    frame = wb.analyze(model, **TEXT).to_frame().query("bits == 4 and group_size == 32")
    return {row.layer: float(f"{row.kl:.5g}") for row in frame.itertuples()}


def row_checksums(model, rounding, out):
    """A byte for each row of codes. Sums differ in their last bits between machines, and so may a few rows."""
    recipe = {"bits": 4, "group_size": 32, "extra_config": {}}
    written = load_file(wb.quantize(model, recipe, out, rounding=rounding, **TEXT).path / "model.safetensors")
    packed = [written[name] for name in sorted(written) if name.endswith("qweight") and ".layers.0." in name]
    return bytes(zlib.crc32(row.numpy().tobytes()) % 256 for layer in packed for row in layer.T[:32]).hex()


def write_all(models, root, out):
    """A family with its comparison, and the recipes that need versions 2 and 3. Checkpoints keep their small files."""
    text = {"prose": (tiny.TEXT, 3), "digits": (" ".join(map(str, range(900))), 1)}
    options = {"samples": 8, "seq_len": 32, "repo_id": "me/dense", "target": ["autoround", "mlx"]}
    family = wb.run(models["dense"], ["6bpw"], out=root / "family", text=text, **options)
    ours = {name: report.checkpoint for name, report in family.reports.items()}
    compared = wb.compare(models["dense"], ours, {"other": tiny.OTHER_TEXT}, samples=2, seq_len=32, prompts=["Hello"])
    unwanted = shutil.ignore_patterns("*.safetensors", "tokenizer*", "workbench_card", "README*", ".*", "*.db")
    shutil.copytree(family.folder, out, ignore=unwanted)
    compared.save(out / "comparison.json")
    replace(wb.Sensitivity.load(out / "sensitivity.npz"), location="/absent/dense").save(out / "sensitivity.npz")
    mixtral, tied = (wb.analyze(tiny.build(name, root / name), **TEXT) for name in ("mixtral", "tied"))
    wb.search(mixtral, "6bpw", trials=0).recipe.save(out / "recipe-aliases.json")
    untied = wb.search(tied, "22%", target="compressed-tensors", embedding=True, bits="all", trials=0)
    untied.recipe.save(out / "recipe-untied.json")


def main():
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        models = {"dense": build(root / "dense"), "experts": build(root / "experts", experts=4)}
        if sys.argv[1] == "golden":
            rounded = [(name, rounding) for name in models for rounding in ("weighted", "gptq")]
            written = [(name, target) for name in models for target in WRITTEN_TARGETS]
            values = {
                "probe": {name: predicted_kl(model) for name, model in models.items()},
                "roundings": {f"{n} {r}": row_checksums(models[n], r, root / f"{n}-{r}") for n, r in rounded},
                "rtn": {f"{n} {t}": rtn_hash(models[n], t, root / f"{n}-{t}") for n, t in written},
            }
            print(json.dumps(values, indent=1))
            return
        run, out = root / "run", Path(sys.argv[2])
        if sys.argv[1] == "all":
            write_all(models, root, out)
            return
        wb.run(models["dense"], out=run, trials=TRIALS, **SEARCH, **TEXT)
        shutil.copytree(run, out, ignore=shutil.ignore_patterns("checkpoint"))
        replace(wb.Sensitivity.load(run / "sensitivity.npz"), location="/absent/dense").save(out / "sensitivity.npz")
        wb.frontier(wb.analyze(models["dense"], **TEXT), trials=3, storage=out / "frontier.log")


def trials_in(path):
    """Fails unless the file holds exactly one study."""
    study = optuna.load_study(study_name=None, storage=studies.open_storage(path))
    return [(trial.params, trial.values, trial.datetime_start) for trial in study.trials]


if __name__ == "__main__":
    main()
