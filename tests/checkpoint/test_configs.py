"""A config means what transformers makes of it, with its defaults and its other names for keys."""

import json
import math

import pytest
import torch
import transformers

import workbench as wb
from tests.support import tiny
from tests.sweep import small
from workbench.checkpoint.attention import cache_bytes
from workbench.checkpoint.config import PLAIN_DECODERS, parsed_settings, text_settings

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

TOKENS = torch.arange(5, 261, 2)[None]
CACHES = {
    "gemma2": "windows in turn",
    "gemma3": "a nested config",
    "gemma4_text": "shared keys, and heads that differ by block",
    "mistral": "a window in every block",
    "llama4_text": "chunks",
    "mimo_v2_flash": "more heads in the windows",
    "qwen3_next": "linear attention",
    "jamba": "Mamba",
    "lfm2_moe": "convolutions",
    "gpt_bigcode": "one fused head",
    "deepseek_v3": "latent attention",
    "deepseek_v32": "an indexer",
    "deepseek_v4": "pooled tokens",
}


def filled_cache(folder):
    """The bytes at 16 bits that each block holds while it reads the last of `TOKENS`."""
    model = small.auto_class(tiny.config_of(folder)["model_type"]).from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        cache = model(input_ids=TOKENS, use_cache=True).past_key_values
    found = []
    for block in cache.layers:
        states = [x for name in ("keys", "values") if (x := getattr(block, name, None)) is not None and x.numel()]
        # Between steps, a window keeps one token less than it attends to.
        numbers = sum(x[..., 0, :].numel() * min(x.shape[-2] + 1, TOKENS.shape[1]) for x in states)
        found.append(2 * (numbers + sum(x.numel() for x in getattr(block, "compressed_states", {}).values())))
    return found


def reserved(folder, context, **options):
    """What `--gpu-memory` sets aside for the cache."""
    cards = options.get("tensor_parallel", 1)
    return (
        cards * (9 * 10**10 - 15 * 10**8)
        - wb.inspect(folder, gpu_memory="100GB", context=context, **options).weight_budget
    )


@pytest.mark.parametrize("model_type", CACHES)
def test_the_kv_cache_is_sized_as_transformers_fills_it_whatever_the_config_omits(model_type, tmp_path):
    small.build(model_type, tmp_path)
    expected = filled_cache(tmp_path)
    assert cache_bytes(tiny.opened(tmp_path).layout, TOKENS.shape[1]) == expected
    assert cache_bytes(tiny.opened(tiny.without_defaults(tmp_path)).layout, TOKENS.shape[1]) == expected


def test_gemma_as_published_has_the_default_heads_and_one_full_block_in_six(tmp_path):
    text = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 6, "sliding_window": 16, "vocab_size": 320}
    folder = tiny.without_defaults(tiny.build("gemma3", tmp_path, text_config=text))
    assert not {"head_dim", "num_key_value_heads", "layer_types"} & tiny.config_of(folder)["text_config"].keys()
    assert reserved(folder, TOKENS.shape[1]) == sum(filled_cache(folder)) == 2 * 2 * 4 * 256 * (5 * 16 + 128)
    assert reserved(folder, 128, tensor_parallel=4) == reserved(folder, 128)
    assert reserved(folder, 128, tensor_parallel=8) == 2 * reserved(folder, 128)  # Each head is on two cards.


def test_a_model_with_its_own_code_is_sized_by_its_shapes(llama, tmp_path):
    own = tiny.altered(llama, tmp_path / "own", model_type="unheard_of", num_key_value_heads=None, head_dim=None)
    assert reserved(own, TOKENS.shape[1]) == sum(filled_cache(llama))


@pytest.mark.parametrize("model_type", PLAIN_DECODERS)
@pytest.mark.parametrize(
    "stated",
    [
        {},
        {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": None, "rope_theta": 5e5},
        {"sliding_window": 64, "num_hidden_layers": 8},
        {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 3},
        {"sliding_window": None, "rope_scaling": {"type": "yarn", "factor": 4.0}},
    ],
)
def test_plain_decoders_are_read_without_transformers_as_it_reads_them(model_type, stated):
    if model_type == "mistral":  # Its type allows no null here.
        stated = {key: value for key, value in stated.items() if key != "num_key_value_heads"}
    config = {"model_type": model_type, **stated}
    ours, theirs = text_settings(config), parsed_settings(config)
    theirs = {"head_dim": theirs["hidden_size"] // theirs["num_attention_heads"]} | theirs
    keys = {*PLAIN_DECODERS[model_type], "num_key_value_heads", "head_dim", "layer_types", "rope_parameters"}
    keys -= {"rope_theta"}  # It has moved into `rope_parameters`.
    assert {key: ours[key] for key in keys} == {key: theirs[key] for key in keys}


def test_a_default_context_bounds_the_windows_too(tmp_path):
    folder = tiny.without_defaults(tiny.build("llama", tmp_path, max_position_embeddings=2048))
    assert "max_position_embeddings" not in tiny.config_of(folder)
    with pytest.raises(wb.WorkbenchError, match=r"2,?048"):
        wb.analyze(folder, tiny.TEXT, samples=2, seq_len=4096)


def test_an_mlx_config_states_the_defaults_that_its_source_left_out(tmp_path):
    source = tiny.without_defaults(tiny.build("gemma3_text", tmp_path / "source"))
    wanted = {"query_pre_attn_scalar": 256, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
    assert not {*wanted, "rope_parameters"} & tiny.config_of(source).keys()
    written = wb.quantize(source, {"quantization": {"bits": 4, "group_size": 32}}, tmp_path / "out", rounding="rtn")
    assert wanted.items() <= tiny.config_of(written.path).items()
    assert math.isfinite(wb.evaluate(source, written, tiny.OTHER_TEXT, seq_len=16, baselines=False).to_json()["kl"])


def test_an_infinity_in_a_config_survives_in_strict_json(llama, tmp_path):
    limits = {"time_step_limit": [0.0, math.inf], "least": -math.inf, "words": 'NaN \\" Infinity'}
    source = tiny.altered(llama, tmp_path / "source", **limits)
    written = wb.quantize(source, {"bits": 4, "group_size": 32, "extra_config": {}}, tmp_path / "out", rounding="rtn")
    report = wb.evaluate(source, written, tiny.OTHER_TEXT, seq_len=16, baselines=False)
    for file in (report.save(tmp_path / "report.json"), *written.path.glob("*.json")):
        json.loads(file.read_text(), parse_constant=pytest.fail)
    assert limits.items() <= transformers.AutoConfig.from_pretrained(written.path).to_dict().items()
    stored = tmp_path / "report.json"
    for text in (stored.read_text(), stored.read_text().replace("1e999", "Infinity")):  # As earlier releases wrote it.
        stored.write_text(text)
        assert limits.items() <= wb.Report.load(stored).layout.config.items()
