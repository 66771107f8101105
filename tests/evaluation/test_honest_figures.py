"""A figure is right, or it is refused: broken files, other tools' settings, precision, and fair baselines."""

from dataclasses import replace

import pytest
import torch

import workbench as wb
from tests.support import tiny
from workbench.recipe.recipe import RECIPE_FILE
from workbench.text.seen import SEEN_TEXT_FILE

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

UP = "model.layers.0.mlp.up_proj"
SCALES = {"autoround": "scales", "compressed-tensors": "weight_scale", "mlx": "biases", "modelopt": "weight_scale"}
CT = "compressed-tensors"


def measured(model, checkpoint, **options):
    return wb.evaluate(
        model, checkpoint, tiny.OTHER_TEXT, **{"samples": 4, "seq_len": 32, "baselines": False} | options
    )


@pytest.fixture(scope="module")
def foreign(llama, tmp_path_factory):
    """By target, a checkpoint with nothing to show that it is ours."""
    root = tmp_path_factory.mktemp("foreign")
    for target in SCALES:
        path = wb.quantize(llama, "w4a16", root / target, target=target).path
        for file in (RECIPE_FILE, SEEN_TEXT_FILE):
            (path / file).unlink()
    return root


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("target", SCALES)
def test_a_scale_that_is_not_finite_is_named_by_evaluate_and_check(llama, foreign, tmp_path, target, bad):
    name = f"{UP}.{SCALES[target]}"

    def change(tensors):
        values = tensors[name].float()
        values[-1, -1] = torch.nan if target == "modelopt" else bad  # FP8 has no infinity.
        tensors[name] = values.to(tensors[name].dtype)

    broken = tiny.altered(foreign / target, tmp_path / "broken", change)
    with pytest.raises(wb.WorkbenchError, match=name):
        measured(llama, broken)
    assert [finding.modules for finding in wb.check(broken).findings if finding.severity == "error"] == [name]


@pytest.mark.parametrize("name", ["model.norm.weight", "lm_head.weight"])
def test_a_16_bit_tensor_with_nan_is_named(llama, foreign, tmp_path, name):
    broken = tiny.altered(foreign / CT, tmp_path / "broken", lambda tensors: tensors[name][:1].fill_(torch.nan))
    with pytest.raises(wb.WorkbenchError, match=f"{name} in broken holds NaN"):
        measured(llama, broken)


def test_activations_beyond_float16_are_refused_only_if_it_runs_in_float16(llama, tmp_path):
    def change(tensors):
        for name in ("up", "gate"):
            tensors[f"model.layers.0.mlp.{name}_proj.weight"][0] *= 512
        tensors["model.layers.0.mlp.down_proj.weight"][:, 0] /= 512**2

    model = tiny.altered(llama, tmp_path / "model", change)
    wide = wb.quantize(model, "w8a16", tmp_path / "wide", target=CT).path
    assert measured(model, wide).conditions.checkpoint_dtype == "bfloat16"
    with pytest.raises(wb.WorkbenchError, match=r"runs in float16.* model\.layers\.0\.mlp\.down_proj"):
        measured(model, tiny.altered(wide, tmp_path / "narrow", dtype="float16"))


GROUPS = torch.zeros(64, dtype=torch.int32)  # The layer is one group wide.


@pytest.fixture
def without_transformers(monkeypatch):
    """What we cannot decode goes to transformers. If that cannot run it either, the error names our reason."""

    def refuse(*_):
        raise wb.WorkbenchError("transformers cannot run it.")

    monkeypatch.setattr("workbench.evaluation.opening.answers_of", refuse)


@pytest.mark.parametrize(
    ("target", "leaf", "idle", "active"),
    [
        ("autoround", "g_idx", GROUPS, GROUPS + 1),
        (CT, "weight_g_idx", GROUPS, GROUPS + 1),
        (CT, "weight_zero_point", torch.zeros(16, 1).int(), torch.ones(16, 1).int()),
        ("autoround", "bias", torch.zeros(128), torch.ones(128)),
        (CT, "R1_input.weight", None, torch.eye(64)),
        (CT, "k_scale", None, torch.ones(1)),
        ("modelopt", "pre_quant_scale", None, torch.ones(64)),
    ],
)
@pytest.mark.usefixtures("without_transformers")
def test_a_tensor_that_we_do_not_apply_is_never_passed_over(llama, foreign, tmp_path, target, leaf, idle, active):
    def holding(value, folder):
        return tiny.altered(foreign / target, tmp_path / folder, lambda t: t.update({f"{UP}.{leaf}": value}))

    with pytest.raises(wb.WorkbenchError, match=f"{UP} puts its columns" if "g_idx" in leaf else f"holds {UP}.{leaf}"):
        measured(llama, holding(active, "active"))
    if idle is not None:
        assert measured(llama, holding(idle, "idle")).kl == measured(llama, foreign / target).kl


def with_setting(checkpoint, folder, path, value):
    section = config = tiny.config_of(checkpoint)
    *parents, key = path.split("/")
    for parent in parents:
        section = section[parent]
    section[key] = value
    return tiny.altered(checkpoint, folder, **config)


@pytest.mark.parametrize(
    ("target", "path", "value"),
    [
        ("autoround", "quantization_config/rotation_config", {"backend": "hadamard"}),
        ("autoround", "quantization_config/static_kv_dtype", "fp8"),
        (CT, "quantization_config/transform_config", {"config_groups": {"R1": {}}}),
        (CT, "quantization_config/kv_cache_scheme", {"num_bits": 8}),
        (CT, "quantization_config/invented_tomorrow", True),
        (CT, "quantization_config/config_groups/group_0/output_activations", {"num_bits": 8}),
        ("modelopt", "quantization_config/kv_cache_quant_algo", "FP8"),
        ("mlx", "quantize_activations", True),
        (CT, "rms_norm_eps", 0.5),
        (CT, "tie_word_embeddings", True),
    ],
)
@pytest.mark.usefixtures("without_transformers")
def test_a_setting_that_we_do_not_apply_is_never_passed_over(llama, foreign, tmp_path, target, path, value):
    with pytest.raises(wb.WorkbenchError, match=path.rpartition("/")[2]):
        measured(llama, with_setting(foreign / target, tmp_path / "set", path, value))


def test_a_tuned_checkpoint_is_measured_and_not_called_rtn(llama, foreign, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.display.card.body.light_png", lambda *_, **__: b"")
    config = tiny.config_of(foreign / "autoround")
    section = config["quantization_config"] | {"iters": 1000, "autoround_version": "0.16.1", "static_kv_dtype": None}
    spelling = {"rope_theta": config["rope_parameters"]["rope_theta"], "use_cache": False, "made_with": "a tool"}
    report = measured(
        llama, tiny.altered(foreign / "autoround", tmp_path / "t", quantization_config=section, **spelling)
    )
    assert report.kl == measured(llama, foreign / "autoround").kl
    assert "rtn" not in repr(report) + wb.model_card(report).text
    assert (report.to_json()["rounding"], report.to_json()["held_out"]["proven"]) == (None, False)


def test_kl_is_measured_in_float32_whatever_the_passes_use(llama, sens, tmp_path, monkeypatch):
    def figures():
        report = measured(llama, checkpoint)
        searched = wb.search(sens, "8.5bpw", rounding="rtn", trials=1).measured_kl
        return report.kl, searched, sens.audit(1, bits=8)["measured_kl"][0], report.conditions

    checkpoint = wb.quantize(llama, "w8a16", tmp_path / "out")
    kl, *_, conditions = exact = figures()
    assert (conditions.device, conditions.precision) == ("cpu", "float32")
    assert 0 < conditions.noise_floor < kl / 100
    monkeypatch.setenv("WORKBENCH_DTYPE", "bfloat16")
    torch.set_float32_matmul_precision("medium")
    try:
        assert figures() == exact
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.fixture(scope="module")
def mixed(llama, sens, tmp_path_factory):
    """4 and 8 bits, just under the size of uniform 5-bit, with the bytes pinned where they do little."""
    five = wb.Recipe.load({"bits": 5, "group_size": 64, "extra_config": {}})
    options = {"rounding": "rtn", "trials": 0, "pins": {"layers.2.mlp": 8}, "head": False}
    found = wb.search(sens, f"{five.size(llama).bytes}B", **options)
    folder = tmp_path_factory.mktemp("mixed")
    report = measured(llama, wb.quantize(llama, found.recipe, folder / "ours"), baselines=True, samples=16)
    return report, measured(llama, wb.quantize(llama, five, folder / "five"), samples=16)


def test_the_card_says_when_a_uniform_width_off_the_menu_beats_the_search(llama, mixed, monkeypatch):
    monkeypatch.setattr("workbench.display.card.body.light_png", lambda *_, **__: b"")
    report, five = mixed
    uniform = next(own for own in report.results if own.name == "uniform 5-bit")
    assert (uniform.bytes, uniform.kl) == (five.results[0].bytes, pytest.approx(five.results[0].kl, rel=1e-4))
    assert report.rival.name == "rule-of-thumb mix"  # SGLang and older vLLM do not load the other.
    text = wb.model_card(report).text
    assert "uniform 5-bit has a lower KL" in text and "needs vLLM 0.30 or later" in text
    as_demanding = replace(report, results=[own.model_copy(update={"needs": uniform.needs}) for own in report.results])
    assert "uniform 5-bit beats this checkpoint" in as_demanding.conclusion and not as_demanding.wider_menu
    assert "Group sizes differ too" in text
    bits = 8 * tiny.written_bytes(report.checkpoint) / sum(x.numel() for x in tiny.tensors_of(llama).values())
    assert f"{bits:.2f} bits per weight over the whole file, and {report.results[0].bpw:.2f} over the layers" in text


def test_the_verdict_is_against_the_best_baseline_and_not_the_nearest(mixed):
    report = mixed[0]
    ours = report.results[0]

    def rival(*baselines):
        made = [
            {"name": name, "bytes": int(ours.bytes * size), "kl": [kl * x for x in ours.kl]}
            for name, size, kl in baselines
        ]
        return replace(report, results=[ours, *(ours.model_copy(update=fields) for fields in made)])

    assert rival(("near", 1.0, 2), ("best", 1.005, 1.5), ("far", 1.5, 0.1), ("small", 0.8, 1.2)).rival.name == "best"
    # That is under 2% of the file, and over 2% of its quantizable layers.
    assert rival(("near", 1.0, 2), ("larger", 1.019, 0.5)).rival.name == "near"
    assert "small beats this checkpoint" in rival(("near", 1.0, 2), ("small", 0.9, 0.5)).conclusion


def test_baselines_quantize_the_head_if_the_checkpoint_does(llama, tmp_path):
    recipe = {"bits": 4, "group_size": 64, "extra_config": {"lm_head": {"bits": 8}}}
    ours, four, *_ = measured(llama, wb.quantize(llama, recipe, tmp_path / "out"), baselines=True).results
    assert (four.bytes, four.kl) == (ours.bytes, pytest.approx(ours.kl, rel=1e-4))


def test_another_tools_checkpoint_may_keep_the_sources_names(models, tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if name.startswith("model.language_model.")]:
            tensors[name.replace("model.language_model.", "language_model.model.")] = tensors.pop(name)

    model = models("gemma3")
    ours = wb.quantize(model, "w4a16", tmp_path / "ours").path
    theirs = tiny.altered(ours, tmp_path / "theirs", rename)
    assert tiny.tensors_of(theirs).keys() != tiny.tensors_of(ours).keys()
    assert measured(model, theirs).kl == measured(model, ours).kl
