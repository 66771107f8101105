"""Our GGUF files in the real llama.cpp. `make test-loaders-tiny` runs these."""

import shlex
import subprocess

import gguf
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import workbench as wb
from tests.support import gguf_converter, gguf_families, gguf_models, llama_cpp, tiny
from tests.support.gguf_keys import compared_keys
from tests.support.gguf_models import SIXTEEN, tensors_in
from tests.support.mixes import every_scheme
from workbench.model.checkpoint_weights import written_weights
from workbench.schemes.scheme import FULL
from workbench.targets.gguf import TYPES

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

SCHEMES = [block.scheme for block in TYPES.values()]
TOKENS = list(range(5, 245, 6))


def run(program, *arguments):
    done = subprocess.run([llama_cpp.HOME / "bin" / program, *map(str, arguments)], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return (done.stdout + done.stderr).decode(errors="replace")


@torch.no_grad()
def errors(model, path, tokens=TOKENS):
    """The median over tokens of how far llama.cpp's logits are from those of our decoding, and of the source."""
    opened, real = tiny.opened(model), llama_cpp.logits(path, tokens)
    source = opened.runner.whole()(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
    with opened.runner.using(written_weights(path, opened)):
        ours = opened.runner.whole()(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
    return [np.median(np.linalg.norm(real - x, axis=1) / np.linalg.norm(x, axis=1)) for x in (ours, source)]


@pytest.mark.parametrize("family", [*gguf_models.FAMILIES, "gemma3_reshaped"])
def test_llama_cpp_gives_our_logits(family, tmp_path):
    """Its own kernels, which short prompts go through, round activations to 8 bits."""
    model = gguf_models.build(family, tmp_path / family)
    written = wb.quantize(model, every_scheme(model, "gguf", [*SCHEMES, FULL]), tmp_path / "out")
    for tokens in (TOKENS, TOKENS[:16]):
        from_ours, from_source = errors(model, written.path / "model.gguf", tokens)
        print(f"{from_ours:.4f} from ours, {from_source:.4f} from the source")
        assert from_ours < min(0.06, from_source / 5)


def test_llama_cpp_gives_our_logits_with_every_type(tmp_path):
    model = gguf_models.build("llama", tmp_path / "model", num_hidden_layers=3)
    path = wb.quantize(model, every_scheme(model, "gguf", SCHEMES), tmp_path / "out").path / "model.gguf"
    assert {tensor.tensor_type.name.lower() for tensor in gguf.GGUFReader(path).tensors} == {*TYPES, "f32"}
    from_ours, from_source = errors(model, path)
    assert from_ours < min(0.06, from_source / 5)


def test_llama_cpp_loads_a_file_that_we_split(tmp_path):
    model = gguf_models.build("llama", tmp_path / "model")
    written = wb.quantize(model, "w8a16", tmp_path / "out", target="gguf", split_size=400_000).path
    assert max(errors(model, next(written.glob("model-00001-of-*.gguf")))) < 0.05


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3", "qwen3_vl"])
def test_llama_cpp_takes_an_image_through_our_mmproj(family, tmp_path):
    model = gguf_models.build(family, tmp_path / "model")
    folder = wb.quantize(model, "w8a16", tmp_path / "out", target="gguf").path
    Image.new("RGB", (48, 48), "red").save(image := tmp_path / "red.png")
    files = ("-m", folder / "model.gguf", "--mmproj", folder / "mmproj.gguf", "--image", image)
    options = ("-p", "What?", "-n", 1, "-t", 1, "-c", 2048, "--chat-template", "chatml", "--no-warmup", "-v")
    assert "image decoded" in run("llama-mtmd-cli", *files, *options)


def test_a_real_model_sees_what_it_does_in_transformers(tmp_path):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    name, question = "HuggingFaceTB/SmolVLM-256M-Instruct", "What color is the circle?"
    folder = wb.quantize(name, SIXTEEN, tmp_path / "out").path
    theirs = gguf_converter.convert(tiny.opened(name).source.repository.folder, tmp_path / "theirs.gguf", mmproj=True)
    assert compared_keys(folder / "mmproj.gguf") == compared_keys(theirs)
    ours, theirs = ({k: x.data for k, x in tensors_in(own).items()} for own in (folder / "mmproj.gguf", theirs))
    np.testing.assert_equal(ours, theirs)
    draw = ImageDraw.Draw(image := Image.new("RGB", (2048, 512), "white"))
    draw.ellipse((300, 60, 700, 460), "red")
    draw.rectangle((1300, 60, 1700, 460), "blue")
    image.save(tmp_path / "shapes.png")
    processor, content = AutoProcessor.from_pretrained(name), [{"type": "image"}, {"type": "text", "text": question}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    tokens = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs.input_ids.shape[1] :]
    expected = processor.decode(tokens, skip_special_tokens=True).strip()
    files = ("-m", folder / "model.gguf", "--mmproj", folder / "mmproj.gguf", "--image", tmp_path / "shapes.png")
    answer = run("llama-mtmd-cli", *files, "-p", question, "-n", 24, "--temp", 0, "-t", 1, "--no-warmup", "--jinja")
    assert "red" in expected.lower()
    assert answer.strip().partition("\n")[0] == expected
    print(expected)


def test_the_long_rope_factors_of_phi_3(tmp_path):
    model = gguf_models.build("phi3_longrope", tmp_path / "model")
    written = wb.quantize(model, "w8a16", tmp_path / "out", target="gguf")
    assert max(errors(model, written.path / "model.gguf", TOKENS * 14)) < 0.05


@pytest.mark.parametrize("family", gguf_families.FAMILIES)
def test_llama_cpp_gives_our_logits_from_a_template(family, tmp_path):
    model, base = gguf_families.with_base(family, tmp_path)
    recipe = every_scheme(model, "gguf", SCHEMES)
    written = wb.quantize(model, recipe, tmp_path / "out", gguf_base=base, repair=True)
    from_ours, from_source = errors(model, written.path / "model.gguf")
    print(f"{from_ours:.4f} from ours, {from_source:.4f} from the source")
    assert from_ours < min(0.06, from_source / 5)


@pytest.mark.parametrize("model_type", gguf_families.WITH_WINDOW)
def test_llama_cpp_is_right_for_just_as_long_as_the_declared_context(model_type, tmp_path):
    model, base = gguf_families.with_window(model_type, tmp_path)
    path = wb.quantize(model, SIXTEEN, tmp_path / "out", gguf_base=base).path / "model.gguf"
    [context] = [value for key, (_, value) in gguf_converter.keys_of(path).items() if key.endswith(".context_length")]
    assert errors(model, path, (TOKENS * 2)[:context])[1] < 0.02
    assert (errors(model, path, TOKENS * 2)[1] > 0.1) == (context < 80)


def quantized_by_llama_cpp(workbench, recipe, base, *options):
    """Runs the command that `export` prints."""
    status, printed = workbench("export", recipe.save(base.with_name("recipe.json")), "--out types.txt", *options)
    assert not status
    program, *words = shlex.split(printed.splitlines()[-1])
    log = run(program, *(base if word == "model-16bit.gguf" else word for word in words), 1)
    return base.with_name("model-mixed.gguf"), log


@pytest.mark.parametrize("family", ["llama_tied", "qwen2_moe", "granitemoeshared"])
def test_llama_quantize_follows_the_type_file_and_gains_from_our_imatrix(family, tmp_path, workbench):
    def uneven(tensors):
        for name in (name for name in tensors if "layernorm" in name):
            tensors[name] *= torch.logspace(-1, 0.7, 256)[torch.randperm(256)].bfloat16()

    torch.manual_seed(0)
    model = tiny.altered(gguf_models.build(family, tmp_path / "even"), tmp_path / "model", uneven)
    base, sens = gguf_converter.convert(model, tmp_path / "base.gguf"), wb.analyze(model, tiny.TEXT, 8, 64)
    plain = [own for own in SCHEMES if not own.data_type.startswith(("iq2", "iq3"))]  # Those need an imatrix.
    recipe, kl = every_scheme(model, "gguf", [*plain, FULL]), []
    for options in ((), ("--sensitivity", sens.save(tmp_path / "sens.npz"))):
        path, log = quantized_by_llama_cpp(workbench, recipe, base, *options)
        assert ("importance matrix entries" in log) == bool(options)
        assert not options or "did not find weights" not in log
        kl.append(wb.evaluate(model, path, tiny.OTHER_TEXT, seq_len=32, baselines=False).kl)
    assert wb.Recipe.load(path).requested(sens.layout) == recipe.requested(sens.layout)
    assert path.stat().st_size == pytest.approx(recipe.size(model).bytes, rel=0.002)
    assert kl[1] < 0.9 * kl[0]


@pytest.mark.parametrize("family", ["gemma4_text", "glm4_moe"])
def test_the_type_file_sizes_fused_experts_and_a_predictor(family, tmp_path, workbench):
    model, base = gguf_families.with_base(family, tmp_path)
    found = wb.search(wb.analyze(model, data_free=True), "4.6bpw", target="gguf")
    path, _ = quantized_by_llama_cpp(workbench, found.recipe, base, "--model", model)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    if family == "gemma4_text":
        assert types["blk.0.ffn_gate_up_exps.weight"] != "Q8_0"
    else:
        assert "4" in types["blk.2.nextn.eh_proj.weight"]
    # The estimate allows each token 40 bytes, and these tiny ones are shorter.
    assert 0 <= found.size.bytes - path.stat().st_size < 16_000


@pytest.mark.parametrize(("family", "mix"), [("llama3", "IQ2_XXS"), ("qwen2_moe", "Q4_K_M"), ("neox", "Q2_K")])
def test_we_read_llama_cpps_own_mixes_and_its_split_files(family, mix, tmp_path):
    if family in gguf_models.FAMILIES:
        model = gguf_models.build(family, tmp_path / "model")
        base = gguf_converter.convert(model, tmp_path / "base.gguf")
    else:
        model, base = gguf_families.with_base(family, tmp_path)
    (tmp_path / "text.txt").write_text(tiny.TEXT[:3000])
    run(
        "llama-imatrix",
        "-m",
        base,
        "-f",
        tmp_path / "text.txt",
        "-c",
        64,
        "-t",
        1,
        "--no-ppl",
        "-o",
        tmp_path / "i.gguf",
    )
    run("llama-quantize", "--imatrix", tmp_path / "i.gguf", base, whole := tmp_path / "mix.gguf", mix, 1)
    from_ours, from_source = errors(model, whole)
    assert from_ours < min(0.04, from_source / 4)
    (tmp_path / "parts").mkdir()
    run("llama-gguf-split", "--split-max-tensors", 7, whole, tmp_path / "parts" / "mix")
    reports = [wb.evaluate(model, x, tiny.TEXT, samples=2, seq_len=32) for x in (whole, tmp_path / "parts")]
    assert reports[0].kl == reports[1].kl
    assert wb.check(tmp_path / "parts").ok
