"""Sizes by name against llama-quantize, and a published repository in llama-cli."""

import re
import subprocess

import pytest

import workbench as wb
from tests.support import gguf_models, llama_cpp, tiny
from tests.support.gguf_converter import convert
from tests.support.hub import mock_hub
from workbench.targets import GGUF
from workbench.targets.gguf.sizes import NAMES, stock_bytes, stock_types

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

_NARROW = {"hidden_size": 64, "head_dim": 64, "num_key_value_heads": 1}
# Without an imatrix, llama-quantize makes other mixes under these names.
_CHANGED_BY_AN_IMATRIX = ("IQ4_XS", "IQ4_NL", "IQ3_XXS")


def program(name, *arguments):
    command = [str(word) for word in (llama_cpp.HOME / "bin" / name, *arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"num_hidden_layers": 17}),
        ("llama", {"num_hidden_layers": 80, "num_key_value_heads": 1, "intermediate_size": 32}),
        ("llama_tied", _NARROW | {"num_hidden_layers": 9}),
        ("mixtral", {"num_hidden_layers": 8, "num_local_experts": 8}),
        ("qwen2_moe", {"num_hidden_layers": 8}),
        ("gpt2", {"n_layer": 8}),
    ],
)
def test_each_name_has_the_types_and_the_size_of_llama_quantize(family, changes, tmp_path):
    model = gguf_models.build(family, tmp_path / "model", **changes)
    base, layout = convert(model, tmp_path / "base.gguf", "f16"), tiny.opened(model).layout_for(GGUF)
    (text := tmp_path / "text.txt").write_text(tiny.TEXT[:300])
    program("llama-imatrix", "-m", base, "-f", text, "-c", 32, "-t", 1, "--chunks", 1, "-o", tmp_path / "imatrix.gguf")
    for name in NAMES:
        imatrix = ("--imatrix", tmp_path / "imatrix.gguf") * (name in _CHANGED_BY_AN_IMATRIX)
        said = program("llama-quantize", "--dry-run", *imatrix, base, name)
        theirs = {tensor: kind.lower() for tensor, kind in re.findall(r"\] (\S+) +- .* MiB \((\w+)\)", said)}
        ours = {tensor: kind for tensor, kind in stock_types(layout, name).items() if kind not in ("f32", "f16")}
        assert ours == theirs, name
    program("llama-quantize", base, stock := tmp_path / "stock.gguf", "Q4_0", 1)
    assert 0.995 * stock.stat().st_size < stock_bytes(layout, "Q4_0") <= stock.stat().st_size


def test_llama_cli_finds_a_size_by_its_name_and_loads_its_parts(tmp_path, monkeypatch):
    model = gguf_models.build("llama", tmp_path / "model")
    options = {"rounding": "weighted", "llama_cpp": llama_cpp.CHECKOUT, "split_size": "500kB", **gguf_models.SMALL}
    family = wb.run(model, ["Q8_0", "Q4_K_M"], out=tmp_path / "out", **options)
    ours, *baselines = family.reports["gguf-Q4_K_M"].results
    stock = next(own for own in baselines if own.name == "llama.cpp's Q4_K_M")
    assert 0.97 * stock.bytes < ours.bytes <= stock.bytes + 1000  # Each part has a header.
    assert 0.3 < sum(stock.kl) / sum(ours.kl) < 3
    assert not list(family.folder.rglob(".stock"))

    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "downloads"))
    with mock_hub(monkeypatch) as hub:
        wb.publish(family, "me/Tiny-GGUF", upload=True)
        assert "| stock KL |" in hub.files["me/Tiny-GGUF"]["README.md"].decode()
        # A random model writes broken UTF-8, on which llama-cli aborts.
        one_turn = "--single-turn", "-p", "Hello", "-n", 4, "-t", 1, "--seed", 0, "--grammar", "root ::= [a-z]+"
        assert "Generation" in program("llama-cli", "-hf", "me/Tiny-GGUF:Q4_K_M", *one_turn)
    fetched = {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path}
    assert len(fetched) > 1
    assert fetched == {name for name in hub.files["me/Tiny-GGUF"] if name.startswith("Tiny-MP-Q4_K_M-0")}
