"""Other people's GGUF files: evaluated, imported, drawn, checked, and refused when damaged."""

import struct

import gguf
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support import gguf_converter, gguf_families, gguf_models, tiny
from tests.support.gguf_models import rewritten, tensors_in
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets.gguf import TYPES
from workbench.targets.gguf.files import GgufFiles

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

MEASURE = {"text": tiny.TEXT, "samples": 2, "seq_len": 32, "baselines": False}
EMBEDDING = "token_embd.weight"
DOWN, DOWN_TENSOR = "model.layers.0.mlp.down_proj", "blk.0.ffn_down.weight"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return gguf_models.build("llama_tied", tmp_path_factory.mktemp("model") / "source")


@pytest.fixture(scope="module")
def base(model):
    return gguf_converter.convert(model, model.with_name("base.gguf"))


def mixed(name):
    return {DOWN_TENSOR: "Q8_0", "blk.1.ffn_up.weight": "MXFP4", "blk.1.attn_v.weight": "BF16"}.get(name, "Q4_0")


@pytest.fixture(scope="module")
def theirs(base):
    return rewritten(base, base.with_name("theirs.gguf"), mixed)


def test_our_kl_is_that_of_transformers_own_decoding(model, base, tmp_path):
    from transformers import AutoModelForCausalLM

    from workbench.evaluation.held_out import unseen_sequences
    from workbench.text.documents import read_domains

    path = rewritten(base, tmp_path / "q.gguf")
    report = wb.evaluate(model, path, **MEASURE)
    tokens = torch.tensor(unseen_sequences(tiny.opened(model), read_domains(tiny.TEXT), 2, 32, 0).tokens).long()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="q.gguf", dtype=torch.float32)
    with torch.no_grad():
        p = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(tokens).logits.log_softmax(-1)
        kl = (p.exp() * (p - loaded(tokens).logits.log_softmax(-1))).sum(-1).mean()
    assert report.kl == pytest.approx(float(kl), rel=1e-3)
    assert report.results[0].bytes == path.stat().st_size
    assert wb.evaluate(model, base, **MEASURE).kl < 1e-9


def test_types_that_we_do_not_write_are_measured_beside_baselines(model, theirs, tmp_path):
    report = wb.evaluate(model, theirs, **MEASURE | {"baselines": True})
    assert report.rounding is None
    assert len(report.results) > 3
    assert wb.Report.load(report.save(tmp_path / "report.json")).kl == report.kl
    with pytest.raises(wb.WorkbenchError, match="one of its own"):
        wb.model_card(report)
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "their mix.gguf").write_bytes(theirs.read_bytes())
    card = wb.model_card(wb.evaluate(model, tmp_path / "own", **MEASURE)).text
    assert "llama-cli -m path/to/this-model/'their mix.gguf'" in card
    assert "mxfp4" in card


def test_the_same_tensors_in_any_form_give_the_same_kl(model, base, theirs, tmp_path):
    expected = wb.evaluate(model, theirs, **MEASURE).kl
    (tmp_path / "parts").mkdir()
    rewritten(base, tmp_path / "parts" / "m.gguf", mixed, split_max_tensors=7)
    (tmp_path / "parts" / "mmproj-f16.gguf").write_bytes(b"GGUF")
    (tmp_path / "sha256-0123").write_bytes(theirs.read_bytes())  # As Ollama keeps it.
    (tmp_path / "OLD.GGUF").write_bytes(b"GGUF\2" + theirs.read_bytes()[5:])
    aligned = rewritten(base, tmp_path / "aligned.gguf", mixed, keys={"general.alignment": 4096})
    second = sorted((tmp_path / "parts").iterdir())[1]
    for path in (tmp_path / "parts", second, tmp_path / "sha256-0123", tmp_path / "OLD.GGUF", aligned):
        assert wb.evaluate(model, str(path), **MEASURE).kl == expected
        assert wb.Recipe.load(path).layer_map == wb.Recipe.load(theirs).layer_map
    second.unlink()
    with pytest.raises(wb.WorkbenchError, match=f"{second.name} is missing"):
        wb.Recipe.load(tmp_path / "parts")
    with pytest.raises(wb.WorkbenchError, match="several GGUF models"):
        wb.Recipe.load(tmp_path)


def test_an_untied_head_changed_norms_and_a_wrong_order_all_count(model, base, tmp_path):
    def kl(change, types=lambda name: "F32"):
        return wb.evaluate(model, rewritten(base, tmp_path / "x.gguf", types, change), **MEASURE).kl

    def untie(values):
        values["output.weight"] = values["token_embd.weight"]

    def reorder(values):
        values["blk.0.attn_q.weight"] = tiny.tensors_of(model)["model.layers.0.self_attn.q_proj.weight"].float().numpy()

    assert kl(untie) < 1e-9
    head, table = (
        kl(untie, lambda name, own=own: "Q4_0" if name.startswith(own) else "F32") for own in ("output", "token")
    )
    assert 1e-4 < min(head, table) < 0.9 * max(head, table)
    assert kl(lambda values: values["blk.0.ffn_norm.weight"].__imul__(2)) > 1e-3
    assert kl(reorder) > 1e-2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keys": {"llama.rope.freq_base": 5e5}}, "differ from those of source in llama.rope.freq_base"),
        ({"change": lambda values: values.update({EMBEDDING: values[EMBEDDING][:300]})}, "300 rows for 704 tokens"),
        ({"change": lambda values: values.pop(DOWN_TENSOR)}, f"{DOWN_TENSOR}: llama.cpp needs this tensor"),
        ({"change": lambda values: values.update({"blk.0.attn_q.bias": np.ones(256, "f")})}, "holds blk.0.attn_q.bias"),
        ({"change": lambda values: values["output_norm.weight"].fill(np.nan)}, "output_norm.weight .* NaN"),
        ({"change": lambda values: values[DOWN_TENSOR].fill(1e30)}, f"{DOWN_TENSOR} .* NaN"),
        ({"keys": {"general.type": "adapter"}}, "holds no language model"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_file_whose_kl_would_not_be_its_own_is_refused(model, base, tmp_path, options, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.evaluate(model, rewritten(base, tmp_path / "x.gguf", **options), **MEASURE)


@pytest.mark.parametrize(("family", "key"), [("llama3", "llama.rope.freq_base"), ("granite", "granite.residual_scale")])
def test_a_setting_that_a_file_lacks_counts_as_llama_cpps_default(family, key, tmp_path):
    model = gguf_models.build(family, tmp_path / "model")
    path = rewritten(gguf_converter.convert(model, tmp_path / "base.gguf"), tmp_path / "x.gguf", keys={key: None})
    with pytest.raises(wb.WorkbenchError, match=key):
        wb.evaluate(model, path, **MEASURE)


def swap(one, other):
    return lambda values: values.update({one: values[other], other: values[one]})


@pytest.mark.parametrize(
    "change",
    [
        lambda values: values["blk.0.attn_norm.weight"].__iadd__(1),
        lambda values: values.pop("blk.1.ffn_norm.weight"),
        swap("blk.0.attn_norm.weight", "blk.0.ffn_norm.weight"),
        swap("blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"),
    ],
)
def test_in_another_family_no_misplaced_tensor_is_put_right(change, tmp_path):
    model, base = gguf_families.with_base("smollm3", tmp_path)
    with pytest.raises(wb.WorkbenchError, match="does not hold the weights"):
        wb.evaluate(model, rewritten(base, tmp_path / "q.gguf", change=change), **MEASURE)
    template = rewritten(base, tmp_path / "t.gguf", lambda name: "BF16", change)
    with pytest.raises(wb.WorkbenchError, match="does not hold the weights"):
        wb.quantize(model, "w8a16", tmp_path / "out", target="gguf", gguf_base=template)


def test_the_file_of_another_model_is_no_recipe_for_this_one(theirs, llama):
    with pytest.raises(wb.WorkbenchError, match="has other layers than llama"):
        wb.Recipe.load(theirs).export("mlx", model=llama)


def test_its_map_is_a_recipe_an_image_and_a_start(model, theirs, tmp_path):
    recipe, sens = wb.Recipe.load(theirs), wb.analyze(model, tiny.TEXT, samples=4, seq_len=32)
    schemes = recipe.requested(sens.layout)
    assert (schemes[DOWN], schemes["model.embed_tokens"]) == (TYPES["q8_0"].scheme, TYPES["q4_0"].scheme)
    assert schemes["model.layers.1.mlp.up_proj"] == Scheme(4, 32, "mxfp4")
    assert schemes["model.layers.1.self_attn.v_proj"] == FULL
    assert wb.Recipe.load(recipe.save(tmp_path / "recipe.json")) == recipe
    assert r"^blk\.1\.ffn_up\.weight$=mxfp4" in recipe.export().splitlines()
    alone, with_model = (wb.plots.bit_map(recipe, **options) for options in ({}, {"model": model}))
    assert [label.get_text() for label in alone.get_yticklabels()] == [
        x.get_text() for x in with_model.get_yticklabels()
    ]
    assert {"4", "0", "8"} <= {text.get_text() for text in alone.texts}
    assert "blk.[0-1].attn_q.weight" in repr(recipe)
    with pytest.warns(wb.WorkbenchWarning, match="up_proj: 4-bit mxfp4 g32 becomes"):
        found = wb.search(sens, start=theirs, trials=2)
    assert found.recipe.target == "gguf"
    assert found.size.bytes == pytest.approx(theirs.stat().st_size, rel=0.02)
    assert found.predicted_kl < found.baselines[-1].predicted_kl
    written = tensors_in(wb.quantize(model, theirs, tmp_path / "out").path / "model.gguf")
    assert written[DOWN_TENSOR].tensor_type.name == "Q8_0"


def test_the_map_of_a_mixture_is_drawn_without_its_model(tmp_path):
    base = gguf_converter.convert(gguf_models.build("qwen2_moe", tmp_path / "model"), tmp_path / "base.gguf")
    labels = wb.plots.bit_map(wb.Recipe.load(rewritten(base, tmp_path / "q.gguf"))).get_yticklabels()
    assert any("expert" in label.get_text() for label in labels)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_check_names_what_llama_cpp_would_get_wrong(base, theirs, tmp_path):
    assert wb.check(theirs).findings == []
    for options, name in (
        ({"keys": {"llama.block_count": None}}, "llama.block_count"),
        ({"keys": {"tokenizer.ggml.merges": None}}, "tokenizer.ggml.merges"),
        ({"keys": {"llama.attention.head_count": None}}, "llama.attention.head_count"),
        ({"keys": {"llama.block_count": 3}}, "llama.block_count"),
        ({"keys": {"tokenizer.ggml.tokens": ["a", "b"]}}, "token_embd.weight"),
        ({"change": lambda values: values[DOWN_TENSOR][-1, -1:].fill(1e30)}, DOWN_TENSOR),
        ({"change": lambda values: values["output_norm.weight"][-1:].fill(np.inf)}, "output_norm.weight"),
    ):
        (finding,) = wb.check(rewritten(base, tmp_path / "x.gguf", **options)).findings
        assert (finding.severity, finding.modules) == ("error", name)
    (finding,) = wb.check(rewritten(base, tmp_path / "x.gguf", keys={"tokenizer.ggml.pre": None})).findings
    assert finding.severity == "error"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "no GGUF file"),
        (lambda data: b"<!DOCTYPE html>", "no GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data[:300], "ends inside its header"),
        (lambda data: data[:-100], "truncated"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "big-endian"),
        (lambda data: data[:4] + struct.pack("<I", 4) + data[8:], "version 4"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "more than 100,000"),
        (lambda data: data[:24] + struct.pack("<Q", 2**60) + data[32:], "ends inside its header"),
        (lambda data: data.replace(b"blk.1.attn_k", b"blk.0.attn_k"), "twice"),
    ],
)
def test_a_damaged_file_is_refused_in_words(model, theirs, tmp_path, damage, words):
    (path := tmp_path / "x.gguf").write_bytes(damage(theirs.read_bytes()))
    for call in (wb.Recipe.load, wb.check, lambda path: wb.evaluate(model, path, **MEASURE)):
        with pytest.raises(wb.WorkbenchError, match=words):
            call(path)


@pytest.fixture(scope="module")
def small(base):
    """With a short vocabulary, so that most of the header is counts, types, shapes and offsets."""
    short = dict.fromkeys(("tokenizer.ggml.tokens", "tokenizer.ggml.merges"), ("a", "b"))
    path = rewritten(base, base.with_name("small.gguf"), mixed, keys=short | {"tokenizer.ggml.token_type": [1, 1]})
    return path.read_bytes(), min(tensor.start for tensor in GgufFiles(path).tensors.values())


EDGES = st.sampled_from([0, 1, 2, 8, 9, 13, 31, 2**16, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1])
PATCHES = st.one_of(
    st.binary(min_size=1, max_size=4), EDGES.map(lambda x: x.to_bytes(8, "little").rstrip(b"\0") or b"\0")
)


@settings(derandomize=True, deadline=None, max_examples=400, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, 10**6), PATCHES), min_size=1, max_size=3))
def test_a_fuzzed_header_is_read_as_the_gguf_package_reads_it_or_refused(small, tmp_path, patches):
    data, length = bytearray(small[0]), small[1]
    for place, patch in patches:
        data[place % length : place % length + len(patch)] = patch
    (path := tmp_path / "fuzzed.gguf").write_bytes(data)
    try:
        files = GgufFiles(path)
        wb.check(path)
        wb.Recipe.load(path).export()
    except wb.WorkbenchError:
        return
    expected = {tensor.name: (tensor.data_offset, tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors}
    assert {name: (tensor.start, tensor.nbytes) for name, tensor in files.tensors.items()} == expected
