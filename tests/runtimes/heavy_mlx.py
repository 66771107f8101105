"""A tiny model of each family that MLX runs, in mlx-lm and mlx-vlm. `make test-loaders-tiny` runs this."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench as wb
from tests import ROOT
from tests.support import mlx_models, tiny
from tests.support.environments import run
from tests.support.mixes import every_scheme
from tests.support.real_loader import TOKENS
from tests.sweep import small
from workbench.schemes.scheme import FULL
from workbench.targets import TARGETS
from workbench.targets.mlx.families import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

TYPES = sorted(FAMILIES.keys() & small.TYPES)
SEEING = [kind for kind in TYPES if "mlx-vlm" in FAMILIES[kind].runtimes]
RULES = TARGETS["mlx"].rules
SCHEMES = [*reversed(RULES.menu(RULES.widths, (32, 64))), FULL]
LIMIT = 2e-3
# MLX adds 1 to Qwen3.5's norms in 16 bits as it loads them, and has a coarser GELU in Llama 4's tower.
LIMITS = dict.fromkeys(("qwen3_5", "qwen3_5_moe", "llama4"), 3e-2)
SIXTEEN = {"bits": 16, "extra_config": {}}


def distance(found, expected):
    """Log-probabilities and logits differ by a constant."""
    return float((found - expected).std() / expected.std())


class Loaded:
    """Checkpoints with the logits that we expect of them, until `run` has asked MLX."""

    def __init__(self, folder):
        self.folder, self.expected, self.seeing = folder, {}, []

    @torch.no_grad()
    def add(self, name, source, original, recipe):
        path = wb.quantize(source, recipe, self.folder / name).path
        assert (checked := wb.check(path)).ok, checked
        ours, prompts = wb.simulate(source, path).float(), {"text": {"input_ids": TOKENS}}
        if original.config.model_type in SEEING:
            prompts["image"] = mlx_models.with_image(original.config)
            self.seeing.append(path)
        for prompt, inputs in prompts.items():
            np.savez(f"{path}.{prompt}.npz", **inputs)
            # What a mistake would give: the source's logits, or those for another image.
            other = (ours, inputs | {"pixel_values": 1 - inputs["pixel_values"]}) if prompt == "image" else None
            pairs = (ours, inputs), other or (original, inputs)
            self.expected[name, prompt] = [model(**own, use_cache=False).logits[0] for model, own in pairs]

    def run(self):
        np.save(tokens := self.folder / "tokens.npy", TOKENS.numpy())
        paths = {self.folder / name for name, _ in self.expected}
        self.failures = run("mlx", "python", ROOT / "tests/support/mlx_loader.py", tokens, *paths)
        if self.seeing:
            self.failures += run("mlx", "python", ROOT / "tests/support/mlx_vlm_loader.py", *self.seeing)
        return self

    def assert_right(self, name, prompt=None):
        """With a prompt, in mlx-vlm, which gives the last position alone."""
        file = Path(f"{self.folder / name}{f'.{prompt}' if prompt else ''}.npy")
        assert file.exists(), self.failures
        expected, other = (logits[-1] if prompt else logits for logits in self.expected[name, prompt or "text"])
        assert (
            distance(torch.tensor(np.load(file)), expected) < LIMITS.get(name, LIMIT) < distance(other, expected) / 10
        )


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    sources, found = tmp_path_factory.mktemp("sources"), Loaded(tmp_path_factory.mktemp("mlx"))
    for kind in TYPES:
        original = mlx_models.build(kind, sources / kind)
        found.add(kind, sources / kind, original, every_scheme(sources / kind, "mlx", SCHEMES))
    return found.run()


@pytest.mark.parametrize("kind", [kind for kind in TYPES if "mlx-lm" in FAMILIES[kind].runtimes])
def test_mlx_lm_gives_our_logits(loaded, kind):
    loaded.assert_right(kind)


@pytest.mark.parametrize("prompt", ["text", "image"])
@pytest.mark.parametrize("kind", SEEING)
def test_mlx_vlm_gives_our_logits(loaded, kind, prompt):
    loaded.assert_right(kind, prompt)


def test_mlx_takes_transformers_defaults_for_what_the_config_omits(tmp_path, monkeypatch):
    found = Loaded(tmp_path)
    for kind in ("qwen2", "gemma2", "gemma3_text"):
        monkeypatch.setitem(tiny.FAMILIES, kind, (kind, tiny.FAMILIES["tied"][1]))
        tiny.without_defaults(tiny.build(kind, tmp_path / "sources" / kind, num_hidden_layers=6))
    mlx_models.build("smolvlm", source := tmp_path / "sources" / "smolvlm")
    config = tiny.config_of(source)
    del config["scale_factor"], config["vision_config"]["layer_norm_eps"], config["text_config"]["rope_parameters"]
    (source / "config.json").write_text(json.dumps(config))
    mlx_models.build("qwen2_5_vl", source := tmp_path / "sources" / "qwen2_5_vl")
    config = tiny.config_of(source)  # As published: flat, with the older spelling of the rope.
    config = config.pop("text_config") | config
    rope = {"type": "mrope", "mrope_section": config.pop("rope_parameters")["mrope_section"]}
    (source / "config.json").write_text(json.dumps(config | {"rope_scaling": rope, "rope_theta": 300.0}))
    for source in (tmp_path / "sources").iterdir():
        original = small.auto_class(source.name).from_pretrained(source, dtype=torch.float32)
        found.add(source.name, source, original, every_scheme(source, "mlx", RULES.menu([4], [32])))
    found.run()
    for kind in ("qwen2", "gemma2", "gemma3_text", "qwen2_5_vl"):
        found.assert_right(kind)
    for kind in ("smolvlm", "qwen2_5_vl"):
        found.assert_right(kind, "image")


def test_mlx_lm_runs_the_mxfp4_experts_that_a_search_keeps(tmp_path):
    source = mlx_models.gpt_oss_in_mxfp4(tmp_path / "source")
    sens = wb.analyze(source, tiny.TEXT, samples=4, seq_len=32)
    found = Loaded(tmp_path)
    found.add(
        "kept", source, wb.simulate(source, SIXTEEN).float(), wb.search(sens, "5bpw", target="mlx", trials=0).recipe
    )
    assert "mxfp4" in json.dumps(tiny.config_of(tmp_path / "kept"))
    found.run().assert_right("kept")
