"""FP8 and MXFP4 sources give the checkpoint that their decoded weights give."""

import json
import math

import pytest
import torch
import transformers
from safetensors.torch import save_file

import workbench as wb
from tests.support import real_loader, tiny
from tests.support.fine_tunes import adapted, load, weights_of
from workbench.checkpoint.decoding import decode
from workbench.checkpoint.opening import open_source
from workbench.checkpoint.reader import Reader

KEPT = "model.layers.1.mlp.down_proj"
RECIPE = {"bits": 4, "group_size": 32, "extra_config": {KEPT: {"bits": 16}}}
UP = "model.layers.0.mlp.up_proj.weight"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCKS = {"quant_method": "fp8", "weight_block_size": [48, 48]}  # Ragged in both directions.


def fp8(weight, block, dtype=torch.float8_e4m3fn, exponents=False):
    """The stored weight, its scales, and the values that they mean."""
    shape = [math.ceil(size / step) for size, step in zip(weight.shape[-2:], block, strict=True)]
    powers = torch.randint(-9, -5, (*weight.shape[:-2], *shape))
    scale = 2.0**powers * (1 if exponents else 1 + torch.rand(powers.shape))
    spread = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
    stored = (weight.float() / spread).to(dtype)
    return stored, (powers + 127).to(torch.uint8) if exponents else scale, stored.float() * spread


def mxfp4(shape):
    codes, exponents = torch.randint(0, 16, shape), torch.randint(120, 123, (*shape[:-1], shape[-1] // 32))
    values = E2M1[codes] * (2.0 ** (exponents - 127)).repeat_interleave(32, -1)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8), exponents.to(torch.uint8), values


def in_blocks(name, weight, **options):
    stored, scale, values = fp8(weight, (48, 48), **options)
    return {name: stored, f"{name}_scale_inv": scale}, values


def per_channel(name, weight):
    stored, scale, values = fp8(weight, (1, 999))
    return {name: stored, f"{name}_scale": scale}, values


def per_tensor(name, weight):
    stored, scale, values = fp8(weight, (999, 999), torch.float8_e5m2)
    stale = name.replace("weight", "input_scale")
    return {name: stored, f"{name}_scale": scale.reshape(()), stale: torch.tensor(1.0)}, values


def packed_fp4(name, weight):
    packed, exponents, values = mxfp4(weight.shape)
    return {
        name: packed.view(torch.int8),
        name.replace("weight", "scale"): exponents.view(torch.float8_e8m0fnu),
    }, values


FORMS = {
    "blocks": (in_blocks, BLOCKS),
    "ue8m0": (lambda name, weight: in_blocks(name, weight, exponents=True), BLOCKS | {"scale_fmt": "ue8m0"}),
    "per channel": (per_channel, {"quant_method": "compressed-tensors"}),
    "per tensor, e5m2": (per_tensor, {"quant_method": "fp8"}),
    "packed fp4": (packed_fp4, BLOCKS),
}


def encoded(model, folder, encode, section, change=None):
    """A copy with encoded block weights, whose scales lie in a second shard. Also returns the true values."""
    torch.manual_seed(0)
    tensors, values = tiny.tensors_of(model), {}
    for name, weight in list(tensors.items()):
        if ".layers." in name and weight.ndim > 1 and ("proj" in name or "linear" in name):
            parts, values[name] = encode(name, tensors.pop(name))
            tensors |= parts
    if change:
        change(tensors)
    tiny.altered(model, folder, quantization_config=section)
    (folder / "model.safetensors").unlink()
    files = {name: "scales.safetensors" if "scale" in name else "weights.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder, values


@pytest.mark.parametrize(("name", "dtype"), [("F8_E4M3", torch.float8_e4m3fn), ("F8_E5M2", torch.float8_e5m2)])
def test_every_fp8_byte_decodes_as_torch_does(name, dtype):
    data = torch.arange(256, dtype=torch.uint8)[None]
    expected = data.view(dtype).float() * 0.3
    finite = expected.isfinite()
    assert torch.equal(decode(data, name, torch.tensor([[0.3]]), 256)[finite], expected[finite])


@pytest.mark.parametrize("form", FORMS)
def test_each_form_decodes_exactly_and_leaves_no_trace(llama, tmp_path, form):
    folder, values = encoded(llama, tmp_path / "source", *FORMS[form])
    source = open_source(folder)
    for layer in (layer for layer in source.layout.layers if layer.in_decoder):
        assert torch.equal(Reader(source).weight(layer), values[layer.tensor])
        assert torch.equal(
            torch.cat(list(Reader(source).runs(layer, 7, rows=range(5, 30)))), values[layer.tensor][5:30]
        )
    out, plain = (wb.quantize(model, RECIPE, tmp_path / name).path for model, name in ((folder, "a"), (llama, "b")))
    written = tiny.tensors_of(out)
    assert written.keys() == tiny.tensors_of(plain).keys()
    assert tiny.config_of(out) == tiny.config_of(plain)
    assert torch.equal(written[f"{KEPT}.weight"], values[f"{KEPT}.weight"].bfloat16())


def test_row_blocks_begin_anew_with_each_stacked_expert(models, tmp_path):
    folder, values = encoded(models("granitemoe"), tmp_path / "source", in_blocks, BLOCKS)
    source = open_source(folder)
    experts = [layer for layer in source.layout.layers if layer.kind == "expert"]
    assert any(layer.stack_row for layer in experts)
    for layer in experts:
        whole = values[layer.tensor] if layer.stack_row is None else values[layer.tensor][layer.expert]
        assert torch.equal(Reader(source).weight(layer), whole[layer.stack_row or 0 :][: layer.rows])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.update({f"{UP}_scale_inv": torch.ones(2, 2)}), r"shape \[2, 2\].*call for \[3, 2\]"),
        (lambda t: t.update({f"{UP}_scale_inv": torch.ones(2, 3)}), r"shape \[2, 3\]"),
        (lambda t: t.pop(f"{UP}_scale_inv"), "has no scale"),
        (lambda t: t[f"{UP}_scale_inv"][1].fill_(torch.inf), "up_proj.weight_scale_inv holds NaN"),
        (lambda t: t[UP].view(torch.uint8)[70, 3].fill_(0x7F), "up_proj.weight holds NaN"),
        (lambda t: t[UP].view(torch.uint8)[70, 3].fill_(0xFF), "up_proj.weight holds NaN"),
    ],
)
def test_odd_scales_and_nan_bytes_are_refused(llama, tmp_path, change, words):
    folder, _ = encoded(llama, tmp_path / "source", in_blocks, BLOCKS, change)
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.quantize(folder, RECIPE, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
def test_fp8_and_mxfp4_models_run_and_load_with_the_right_logits(llama, tmp_path):
    plain = tiny.build("qwen3_moe", tmp_path / "plain")
    config = tiny.config_of(plain) | {"num_local_experts": 4, "intermediate_size": 64}
    wanted = (*tiny.FAMILIES["llama"][1], "num_local_experts", "num_experts_per_tok")
    settings = transformers.AutoConfig.for_model("gpt_oss", **{key: config[key] for key in wanted if key in config})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
    packed = {}
    for name, parameter in model.named_parameters():
        if parameter.ndim == 3:
            data, packed[f"{name}_scales"], values = mxfp4(parameter.mT.shape)
            packed[f"{name}_blocks"], parameter.data = data.unflatten(-1, (-1, 16)), values.mT.bfloat16().contiguous()
        else:
            packed[name] = parameter.data.normal_(std=0.1) if name.endswith("bias") else parameter.data
    oss = tmp_path / "oss"
    settings.quantization_config = {"quant_method": "mxfp4"}
    settings.save_pretrained(oss)
    tiny.tokenizer().save_pretrained(oss)
    save_file(packed, oss / "model.safetensors")

    sources = (oss, encoded(llama, tmp_path / "fp8", in_blocks, BLOCKS)[0])
    options = {"text": tiny.TEXT, "samples": 4, "seq_len": 32, "trials": 1, "runtime": "transformers"}
    pairs = [(source, wb.run(source, "5.5bpw", out=f"{source}-out", **options).checkpoint) for source in sources]
    with torch.no_grad():
        ours, expected = real_loader.expected_logits(*pairs[0])[0], model.float()(real_loader.TOKENS).logits
    torch.testing.assert_close(ours, expected, atol=1e-2, rtol=1e-2)
    for result in real_loader.in_subprocess(*pairs):
        assert result["complaints"] == []
        assert result["error"] < result["error_from_source"] / 4


def test_an_adapter_is_merged_into_the_decoded_weights(llama, tmp_path):
    source, values = encoded(llama, tmp_path / "fp8", *FORMS["blocks"])
    plain = tiny.altered(
        llama, tmp_path / "plain", lambda own: own.update({n: v.bfloat16() for n, v in values.items()})
    )
    written = []
    for base in (source, plain):
        model = adapted(load(llama), target_modules=["up_proj"])
        model.peft_config["default"].base_model_name_or_path = str(base)
        model.save_pretrained(tmp_path / "adapter")
        written.append(wb.quantize(tmp_path / "adapter", RECIPE, tmp_path / f"out-{base.name}").path)
    assert (
        weights_of(written[0])
        == weights_of(written[1])
        != weights_of(wb.quantize(plain, RECIPE, tmp_path / "base").path)
    )
    assert tiny.config_of(written[0]) == tiny.config_of(written[1])
