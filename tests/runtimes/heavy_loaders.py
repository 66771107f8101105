"""Our files in mlx-lm, ModelOpt and llama.cpp, on real models. `make test-loaders` runs this."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from tests import ROOT
from tests.support import real_loader, tiny
from tests.support.environments import run
from tests.support.mixes import errors_in_transformers, every_scheme
from workbench.checkpoint.decoding import bytes_of
from workbench.checkpoint.opening import open_source
from workbench.checkpoint.reader import Reader
from workbench.targets import TARGETS

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

DENSE, MIXTURE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
BUDGET = 127_300_000


def mlx_errors(folder, *pairs):
    """For each source and checkpoint, how far mlx-lm's logits are from those of our weights and of the source."""
    np.save(folder / "tokens.npy", real_loader.TOKENS.numpy())
    failures = run(
        "mlx", "python", ROOT / "tests/support/mlx_loader.py", folder / "tokens.npy", *(path for _, path in pairs)
    )
    for source, checkpoint in pairs:
        if not Path(f"{checkpoint}.npy").exists():
            yield failures
            continue
        logits = torch.tensor(np.load(f"{checkpoint}.npy"))
        with torch.no_grad():
            original, expected = real_loader.expected_logits(source, checkpoint)
        yield tuple(float((logits - other).norm() / other.norm()) for other in (expected, original))


@pytest.fixture(scope="module")
def real_sensitivity():
    return wb.analyze(DENSE, Path(os.__file__).read_text(), samples=4, seq_len=128)


@pytest.fixture
def real_search(real_sensitivity):
    def search(target, **options):
        found = wb.search(real_sensitivity, BUDGET, target=target, trials=0, rounding="rtn", **options)
        print(f"{target} {options}: {found.size.bytes / BUDGET:.4%} of the budget")
        assert 0.99 * BUDGET <= found.size.bytes <= BUDGET
        return found

    return search


def written(found, folder):
    path = wb.quantize(DENSE, found.recipe, folder).path
    assert tiny.written_bytes(path) == found.size.bytes
    return path


def test_a_real_dense_model_in_mlx_lm(real_search, tmp_path):
    ((error, from_source),) = mlx_errors(tmp_path, (DENSE, written(real_search("mlx"), tmp_path / "out")))
    print(f"relative error of the logits {error:.1e}; from the source's {from_source:.1e}")
    assert error < 1e-3 < from_source / 10


def test_a_real_mixture_of_experts_in_mlx_lm(tmp_path):
    recipe = every_scheme(MIXTURE, "mlx", TARGETS["mlx"].rules.menu((4, 5, 6, 8), (64,)))
    ((error, from_source),) = mlx_errors(tmp_path, (MIXTURE, wb.quantize(MIXTURE, recipe, tmp_path / "out").path))
    print(f"relative error of the logits {error:.1e}; from the source's {from_source:.1e}")
    assert error < 1e-3 < from_source / 10


@pytest.mark.parametrize("group_sizes", [(32, 64, 128), (16,)])
def test_a_real_model_as_compressed_tensors(real_search, tmp_path, group_sizes):
    found = real_search("compressed-tensors", group_sizes=group_sizes)
    error, from_source = errors_in_transformers(DENSE, written(found, tmp_path / "out"))
    print(f"relative error of the logits {error:.1e}; from the source's {from_source:.1e}")
    assert error < min(0.02, from_source / 5)


def test_a_real_model_fills_its_autoround_budget(real_search, tmp_path):
    assert wb.check(written(real_search("autoround"), tmp_path / "out")).findings == []


def test_a_real_models_nvfp4_bytes_are_modelopts(real_search, tmp_path):
    found, source = real_search("modelopt"), open_source(DENSE)
    ours, layout, reader = tiny.tensors_of(written(found, tmp_path / "out")), source.layout, Reader(source)
    narrow = [layout.by_name[name] for name, scheme in found.recipe.requested(layout).items() if scheme.bits == 4]
    # Given a fused module as one matrix, ModelOpt finds the joint global scale by itself.
    modules = {layer.fused or layer.name: layout.joined_with(layer) for layer in narrow}
    save_file(
        {name: torch.cat([reader.stored(x) for x in layers]) for name, layers in modules.items()}, tmp_path / "in"
    )
    run("modelopt", "python", ROOT / "tests/support/modelopt_loader.py", tmp_path / "in", tmp_path / "theirs")
    theirs = load_file(tmp_path / "theirs")
    print(f"{len(narrow)} layers compared")
    assert len(narrow) > 100
    for name, layers in modules.items():
        for leaf in ("weight", "weight_scale"):
            joined = b"".join(bytes_of(ours[f"{layer.name}.{leaf}"]) for layer in layers)
            assert joined == bytes(bytes_of(theirs[f"{name}.{leaf}"])), f"{name}.{leaf}"
        assert all(ours[f"{layer.name}.weight_scale_2"] == theirs[f"{name}.weight_scale_2"] for layer in layers)


def test_a_real_model_with_4_bit_activations_fills_its_budget(real_search, tmp_path):
    assert wb.check(written(real_search("modelopt", act_bits=4), tmp_path / "out")).findings == []


def test_a_real_model_in_llama_cpp(real_search, tmp_path):
    found = real_search("gguf")
    path = wb.quantize(DENSE, found.recipe, tmp_path / "out").path / "model.gguf"
    assert path.stat().st_size == found.size.bytes
    options = ("-n", "6", "--temp", "0", "-t", "1", "-c", "64", "-no-cnv", "-p", "The capital of France is")
    assert "Paris" in run("llama", "llama-completion", "-m", path, *options)
