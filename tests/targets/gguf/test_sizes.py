"""Sizes by name. tests/runtimes/heavy_publishing.py holds them to llama-quantize."""

import pytest

import workbench as wb
from tests.support import gguf_models
from workbench.searching.members import named_members
from workbench.targets.gguf.sizes import LADDER, NAMES

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return gguf_models.build("llama", tmp_path_factory.mktemp("sizes") / "model")


@pytest.mark.parametrize(
    ("targets", "budgets", "names"),
    [
        ([None], ["q4_k_m", "3GB"], "gguf-Q4_K_M gguf-3GB"),
        ([None], ["mlx:4.5bpw"], "mlx-4.5bpw"),
        ([None], ["5bpw", "MLX: 4bpw"], "autoround-5bpw mlx-4bpw"),
        (["gguf", "mlx"], ["Q6_K", "mlx:4.5bpw"], "gguf-Q6_K mlx-4.5bpw"),
        (["gguf", "mlx"], ["Q6_K"], "gguf-Q6_K mlx-Q6_K"),
        (["mlx"], ["Q6_K", "5bpw"], "mlx-Q6_K mlx-5bpw"),
        ([None], ["Ladder"], " ".join(f"gguf-{name}" for name in LADDER)),
    ],
)
def test_budgets_find_their_targets(targets, budgets, names):
    assert list(named_members(targets, budgets)) == names.split()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"budget": "Q4_K_X"}, ", ".join(NAMES)),
        ({"budget": "onnx:5bpw"}, "Unknown target"),
        ({"budget": "gguf:"}, "Cannot read the budget"),
        ({"budget": ["ladder", "q6_k"]}, "gguf-Q6_K is asked for twice"),
        ({"budget": "mlx:5bpw", "target": "gguf"}, "gguf has no budget"),
        ({"budget": "5bpw", "split_size": "1GB"}, "--split-size is for the gguf target"),
        ({"budget": "Q6_K", "llama_cpp": "."}, "no llama.cpp checkout"),
    ],
)
def test_mistakes_are_named(model, tmp_path, options, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.run(model, out=tmp_path, **options)


def test_the_default_menu_reaches_every_name_and_a_search_stays_under_it(model):
    sizes = wb.inspect(model, budget=NAMES[1:]).checkpoints
    analysis = wb.analyze(model, data_free=True)
    for name in ("Q4_K_M", "IQ2_M"):
        found = wb.search(analysis, name)
        assert found.recipe.target == "gguf"
        assert 0.97 * sizes[f"gguf-{name}"] < found.size.bytes <= sizes[f"gguf-{name}"]


def test_inspect_counts_the_outputs_in_the_disk(model):
    found = wb.inspect(model, budget=["ladder", "mlx:5bpw"])
    assert len(found.checkpoints) == len(LADDER) + 1
    assert found.disk.outputs > sum(found.checkpoints.values())
    assert "for the outputs" in repr(found)


def test_inspect_does_not_refuse_what_the_converter_will_be_given(tmp_path):
    (tmp_path / "convert_hf_to_gguf.py").write_text("raise SystemExit(1)")
    with pytest.warns(wb.WorkbenchWarning, match="sizes are estimates"):
        found = wb.inspect(gguf_models.build_other("gpt_neox", tmp_path / "neox"), budget="Q6_K", llama_cpp=tmp_path)
    assert (found.refusal, list(found.checkpoints)) == (None, ["gguf-Q6_K"])


@pytest.mark.parametrize("case", ["family", "tokenizer", "budget", "ladder"])
def test_inspect_refuses_in_the_words_of_run_and_forecasts_nothing(model, tmp_path, case):
    source = gguf_models.build_other("gpt_neox", tmp_path / "neox") if case == "family" else model
    if case == "tokenizer":
        (source := gguf_models.build("llama", tmp_path / "bare")).joinpath("tokenizer.model").write_text("broken")
        (source / "tokenizer.json").write_text("{}")
    options = {"budget": {"budget": "1bpw", "ladder": "ladder"}.get(case, "5bpw"), "target": "gguf", "bits": [4, 8]}
    with pytest.raises(wb.WorkbenchError) as refused:
        wb.run(source, out=tmp_path / "out", **options)
    found = wb.inspect(source, **options)
    assert found.refusal == str(refused.value)
    assert "Forecast" not in repr(found) + found._repr_html_()
