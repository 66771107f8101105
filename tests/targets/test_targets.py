"""One suite that every target passes."""

import json
import warnings
from functools import cache

import pytest
import torch

import workbench as wb
from tests.support import tiny
from workbench.checkpoint.decoding import bytes_of
from workbench.checkpoint.opening import open_source
from workbench.checkpoint.reader import Reader, absmax_of
from workbench.model.checkpoint_weights import CheckpointWeights, written_weights
from workbench.schemes.nearest import rtn
from workbench.targets import TARGETS
from workbench.targets.config_format import write_config

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

WRITERS = [name for name in TARGETS if name != "gguf"]  # Those of folders. The tests in gguf/ have the other.
SETTINGS = [(name, 16) for name in WRITERS] + [(name, 4) for name in WRITERS if 4 in TARGETS[name].rules.input_widths]
FAMILIES = ["tied", "odd", "qwen3_moe", "mixtral", "granitemoe", "deepseek_v3", "gemma3", "gpt2"]
REFUSED = {(target, family) for target in ("compressed-tensors", "modelopt") for family in ("granitemoe", "gpt2")}


@pytest.fixture(scope="module")
def searched(analyses):
    analysis = cache(analyses)

    def search(target, family="llama", **options):
        sizes = wb.inspect(analysis(family).location, target=target).sizes
        budget = (sizes[4].bytes + sizes[8].bytes) // 2
        return wb.search(analysis(family), budget, target=target, **{"trials": 0, "rounding": "rtn"} | options)

    return search


def assignment_of(recipe, layout):
    return {name: scheme for name, scheme in wb.Recipe.load(recipe).requested(layout).items() if scheme.quantized}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("target", TARGETS)
def test_a_searched_recipe_is_legal_and_survives_export_and_writing(searched, models, tmp_path, target, family):
    model = models(family)
    if (target, family) in REFUSED:
        with pytest.raises(wb.WorkbenchError, match=r"cannot (read the|load)"):
            searched(target, family)
        return
    found = searched(target, family)
    recipe, layout = wb.Recipe.load(found.recipe.save(tmp_path / "recipe.json")), found.sensitivity.layout
    assert recipe == found.recipe
    assert found.baselines[0].size.bytes < found.size.bytes <= recipe.provenance["budget_bytes"]
    assert recipe.export() == recipe.export(model=model)
    write_config(tmp_path / "config", recipe.export())
    assert assignment_of(tmp_path / "config", layout) == assignment_of(recipe, layout)
    for subject in (recipe, tmp_path / "config"):
        assert wb.check(subject).ok
        assert wb.check(subject, model=model).ok
    if target in WRITERS:
        written = wb.quantize(model, recipe, tmp_path / "out")
        assert tiny.written_bytes(written.path) == found.size.bytes
        assert wb.check(written).ok


@pytest.mark.parametrize(("target", "act_bits"), [*SETTINGS, ("gguf", 16)])
def test_each_rounding_beats_the_simpler_one(searched, llama, tmp_path, target, act_bits):
    recipe, kl = searched(target, act_bits=act_bits).recipe, {}
    for rounding in ("rtn", "weighted", "gptq"):
        written = wb.quantize(llama, recipe, tmp_path / rounding, rounding=rounding)
        kl[rounding] = wb.evaluate(llama, written, tiny.OTHER_TEXT, seq_len=32, baselines=False).kl
    assert 0 < kl["gptq"] < kl["weighted"] < kl["rtn"]
    assert kl["rtn"] == pytest.approx(recipe.provenance["predicted_kl"], rel=0.5)


@pytest.mark.parametrize(("target", "act_bits"), [*SETTINGS, ("gguf", 16)])
def test_trials_measure_what_is_written(searched, llama, tmp_path, target, act_bits):
    from workbench.model.divergence import Reference

    found = searched(target, act_bits=act_bits, trials=1, rounding="gptq")
    written = written_weights(wb.quantize(llama, found.recipe, tmp_path / "out").path, tiny.opened(llama))
    reference = Reference(tiny.opened(llama).runner, found.sensitivity.text["confirmation"])
    assert reference.compare(written).kl.mean() == pytest.approx(found.measured_kl, rel=0.03)
    assert len(wb.evaluate(llama, tmp_path / "out").results) >= 4


@pytest.mark.parametrize(("name", "act_bits"), SETTINGS)
def test_runs_of_rows_encode_to_the_bytes_of_the_whole(llama, name, act_bits):
    target, source = TARGETS[name].with_act_bits(act_bits), open_source(llama)
    layout, reader = source.layout, Reader(source)
    layer = layout.by_name["model.layers.0.mlp.up_proj"]
    for scheme in target.rules.menu(target.rules.widths, (16, 32, -1)):
        grid, scale = target.rules.grid(layer, scheme, layout, absmax_of(reader)), 0.25 if scheme.calibrated else None
        quantized = rtn(reader.weight(layer), grid)
        whole = target.codec.encode(quantized, layer, layout, scale)
        torch.testing.assert_close(target.codec.decode(whole, scheme), quantized.values())
        runs = [target.codec.encode(rtn(run, grid), layer, layout, scale) for run in reader.runs(layer, 96)]
        for spec, expected, *parts in zip(target.codec.specs(layer, scheme, layout), whole, *runs, strict=True):
            joined = parts[-1] if spec.row_axis is None else torch.cat(parts, spec.row_axis)
            assert joined.shape == spec.shape
            assert bytes_of(joined.contiguous()) == bytes_of(expected.contiguous())


@pytest.mark.parametrize("target", WRITERS)
def test_zero_and_constant_layers_come_out_finite(searched, llama, tmp_path, target):

    def flatten(tensors):
        tensors["model.layers.0.self_attn.o_proj.weight"].zero_()
        tensors["model.layers.0.mlp.down_proj.weight"].fill_(0.375)

    source = tiny.opened(tiny.altered(llama, tmp_path / "flat", flatten))
    for preset in ("w4a16", "w8a16"):
        written = CheckpointWeights(wb.quantize(source, preset, tmp_path / preset, target=target).path, source)
        for name, value in (("self_attn.o_proj", 0.0), ("mlp.down_proj", 0.375)):
            decoded = written.layer(source.layout.by_name[f"model.layers.0.{name}"])
            torch.testing.assert_close(decoded, torch.full_like(decoded, value), atol=1e-3, rtol=0)


@pytest.mark.parametrize("target", WRITERS)
def test_tensors_that_no_loader_builds_are_kept_and_counted(llama, tmp_path, target):
    extra = {"mtp.fc.weight": torch.randn(64, 128).bfloat16(), "mtp.norm.weight": torch.randn(64).bfloat16()}
    source = tiny.altered(llama, tmp_path / "mtp", lambda tensors: tensors.update(extra))
    written = wb.quantize(source, "w4a16", tmp_path / "out", target=target)
    tensors = {k: v for f in written.path.rglob("*.safetensors") for k, v in tiny.tensors_of(f.parent).items()}
    assert all(torch.equal(tensors[name], tensor) for name, tensor in extra.items())
    assert tiny.written_bytes(written.path) == written.size.bytes
    assert wb.check(written).ok


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("origin", TARGETS)
def test_conversion_reports_every_change_and_never_narrows(searched, models, origin, family):
    found = searched(origin, family)
    layout = found.sensitivity.layout
    before = assignment_of(found.recipe, layout)
    for target in TARGETS.keys() - {origin}:
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always")
            fitted = found.recipe.changed(target=target).fitted(layout, repair=True)
        changed = {name for name, scheme in before.items() if fitted.assignment.get(name) != scheme}
        assert {name for change in fitted.changes for name in change.layers} == changed
        assert all(scheme.bits >= before[name].bits for name, scheme in fitted.assignment.items())
        assert f"Converted from {origin} to {target}" in str(notes[-1].message)
        config = found.recipe.export(target, model=models(family), repair=True)
        loaded = wb.Recipe.load(TARGETS[target].config.parse(config) if isinstance(config, str) else config)
        assert wb.check(loaded, model=models(family)).ok


@pytest.mark.parametrize("target", WRITERS)
def test_check_finds_a_config_that_lies_about_its_tensors(llama, tmp_path, target):
    narrow, wide = (wb.quantize(llama, name, tmp_path / name, target=target).path for name in ("w4a16", "w8a16"))
    (narrow / "config.json").write_text(json.dumps(tiny.config_of(wide)))
    assert not wb.check(narrow).ok
    with pytest.raises(wb.WorkbenchError, match="is not a quantization of"):
        wb.evaluate(llama, narrow)


@pytest.mark.parametrize("target", TARGETS)
def test_a_search_needs_no_weights(sens, tmp_path, target):
    from dataclasses import replace

    exact = wb.search(sens, "7bpw", target=target, trials=0, rounding="rtn")
    estimated = wb.search(
        replace(sens, location=str(tmp_path / "gone")), "7bpw", target=target, trials=0, rounding="rtn"
    )
    assert estimated.predicted_kl == pytest.approx(exact.predicted_kl, rel=0.4)
