"""The keys of our GGUF files, against those of llama.cpp's converter."""

import dataclasses
import json
import logging
import shutil
from functools import cache

import gguf
import numpy as np
import pytest

from tests.support import gguf_converter, gguf_models, gguf_tokenizers
from tests.support.gguf_keys import compared_keys, write_keys
from workbench.checkpoint.opening import open_source
from workbench.errors import WorkbenchError, WorkbenchWarning
from workbench.targets.gguf import metadata
from workbench.targets.gguf.families import BY_ARCHITECTURE, FAMILIES
from workbench.targets.gguf.vocabulary import add_vocabulary

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
SLIDING, FULL = "sliding_attention", "full_attention"


def values(folder):
    return {key: value for key, (_, value) in compared_keys(write_keys(folder, folder / "ours.gguf")).items()}


def hyperparameters(layout):
    assert metadata.why_not_built(layout) is None
    writer = gguf.GGUFWriter(None, "any")
    metadata.add_hyperparameters(writer, layout)
    return {key: entry.value for key, entry in writer.kv_data[0].items()}


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return cache(lambda family: gguf_models.build(family, tmp_path_factory.mktemp("model")))


@pytest.fixture
def changed(built):
    """The layout of a family, with other settings in its config and without those given as `...`."""

    def get(family, **changes):
        layout = open_source(built(family)).layout
        return dataclasses.replace(layout, config={k: v for k, v in (layout.config | changes).items() if v is not ...})

    return get


@pytest.fixture
def with_tokenizer(built, tmp_path):
    return lambda kind: gguf_tokenizers.with_tokenizer(shutil.copytree(built("llama"), tmp_path / kind), kind)


def test_every_architecture_has_a_tiny_model():
    assert {FAMILIES[own].architecture for own in gguf_models.MODEL_TYPES} == BY_ARCHITECTURE.keys()


@pytest.mark.parametrize("family", ["llama3", "qwen2_yarn", "phi3_longrope"])
def test_a_config_of_transformers_4_gives_the_same(family, changed):
    new = changed(family)
    rope = dict(new.config["rope_parameters"])
    moved = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope["type"] = rope.pop("rope_type")
    old = changed(family, rope_parameters=..., rope_scaling=rope, **moved)
    assert hyperparameters(old) == hyperparameters(new)
    np.testing.assert_equal(metadata.rope_tensors(old), metadata.rope_tensors(new))


def test_gemma_takes_class_defaults_and_the_27b_query_scale(changed):
    text = {"model_type": "gemma3_text", "hidden_size": 5376, "num_attention_heads": 32, "head_dim": 128}
    text |= {"query_pre_attn_scalar": 168, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    keys = hyperparameters(changed("gemma3", text_config=text | {"num_hidden_layers": 62}))
    assert [keys[f"gemma3.rope.{x}"] for x in ("freq_base", "freq_base_swa", "scaling.factor")] == [1e6, 1e4, 8]
    factors = [metadata.query_factor(changed("gemma3", text_config=text | {"num_hidden_layers": n})) for n in (62, 48)]
    assert factors == [1, pytest.approx((128 / 168) ** 0.5)]


def test_settings_that_the_converter_misreads_follow_transformers(changed):
    keys = hyperparameters(changed("gpt2", n_inner=512, n_ctx=...))
    assert (keys["gpt2.feed_forward_length"], keys["gpt2.context_length"]) == (512, 512)
    assert "gemma3.attention.sliding_window" not in hyperparameters(changed("gemma3_text", layer_types=[FULL] * 6))
    rope = changed("phi3_longrope").config["rope_parameters"] | {"attention_factor": 1.5}
    assert hyperparameters(changed("phi3_longrope", rope_parameters=rope))["phi3.rope.scaling.attn_factor"] == 1.5


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("llama", {"model_type": "olmo2"}, "model type olmo2"),
        ("llama", {"model_type": "llava", "text_config": {"model_type": "llama"}}, "model type llava"),
        ("llama", {"hidden_act": "gelu"}, 'its hidden_act is "gelu", where llama.cpp uses "silu"'),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"rms_norm_eps": "small"}, "not valid"),
        ("llama", {"max_position_embeddings": 2**32}, "context_length"),
        ("llama", {"rope_parameters": YARN | {"rope_type": "proportional"}}, "rope type 'proportional'"),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 1.5}}, "attention_factor"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 8.0}}, "beta_fast"),
        ("llama", {"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        ("llama", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}, "mscale"),
        ("llama", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama3", {"model_type": "qwen2"}, "rope type 'llama3'"),
        ("qwen2", {"head_dim": 128}, "head_dim"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("qwen2_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("qwen3_moe", {"norm_topk_prob": ...}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma3_text", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma3_text", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ("gemma3_text", {"layer_types": [SLIDING, FULL, FULL] * 2}, "layer_types"),
        ("gemma3_text", {"layer_types": ..., "num_hidden_layers": 2}, "layer_types"),
        ("gemma3_text", {"rope_parameters": {FULL: YARN, SLIDING: YARN}}, "sliding blocks"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"text_config": {"model_type": "gemma3_text", "final_logit_softcapping": 9.0}}, "final_logit"),
        ("qwen3_next", {"linear_value_head_dim": 32}, "linear_value_head_dim"),
        ("qwen3_next", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "keys of their own"),
        ("deepseek_v3", {"rope_parameters": YARN}, "mscale_all_dim"),
        ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}, "yarn mscale"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v32", {"mlp_layer_types": ["sparse", "dense"]}, "dense block after"),
        ("mimo_v2_flash", {"routed_scaling_factor": 2.5}, "routed_scaling_factor"),
        ("gpt_oss", {"layer_types": [FULL, SLIDING]}, "alternate"),
        ("gpt_oss", {"swiglu_limit": 9.0}, "swiglu_limit"),
        ("granite", {"residual_multiplier": 0.0}, "residual_scale"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
    ],
)
def test_a_setting_that_llama_cpp_would_not_apply_is_refused(family, changes, words, changed):
    assert words in metadata.why_not_built(changed(family, **changes))


@pytest.mark.parametrize(
    ("family", "changes", "context"),
    [
        ("mistral", {"sliding_window": 16}, 16),
        ("mistral", {"sliding_window": ..., "max_position_embeddings": 8192}, 4096),
        ("mistral", {"sliding_window": 4096}, 2048),
        ("mixtral", {"sliding_window": 16}, 16),
        ("phi3", {"sliding_window": 2047}, 2047),
        ("phi3_longrope", {}, 512),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "layer_types": [FULL, SLIDING]}, 8),
        ("qwen2", {"use_sliding_window": False, "sliding_window": 8}, 2048),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 8}, 8),
        ("llama", {"sliding_window": 8}, 2048),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}}, 2048),
        ("gemma3_text", {}, 2048),
    ],
)
def test_only_the_context_that_llama_cpp_gets_right_is_declared(family, changes, context, changed):
    keys = hyperparameters(changed(family, **changes))
    assert [value for key, value in keys.items() if key.endswith(".context_length")] == [context]


def test_a_tied_qwen2_mixture_is_refused(changed):
    assert "tied" in metadata.why_not_built(dataclasses.replace(changed("qwen2_moe"), tied=True))


def test_sampling_defaults_and_named_templates_equal_the_converters(with_tokenizer, tmp_path):
    folder = with_tokenizer("gpt-2")
    sampling = {"temperature": 1, "top_k": 20, "top_p": 0.9, "min_p": 0.0, "sequence": "top_k", "mirostat_eta": None}
    edit(folder / "generation_config.json", lambda x: x.update(sampling))
    templates = [{"name": name, "template": f"for {name}"} for name in ("tool use", "default", "rag", "a", "z")]
    edit(folder / "tokenizer_config.json", lambda x: x.update(chat_template=templates))
    ours = compared_keys(write_keys(folder, tmp_path / "ours.gguf"))
    theirs = compared_keys(gguf_converter.convert(folder, tmp_path / "theirs.gguf", vocab_only=True))
    theirs["tokenizer.chat_templates"][1].sort()  # The converter lists them in the order of a set.
    assert ours == theirs
    assert sum(key.startswith("general.sampling") for key in ours) == 5


@pytest.mark.parametrize("content", ['{"top_k": 0.5}', '{"top_k": 1e10}', '{"top_p": NaN}', '{"top_p": "x"}'])
def test_a_bad_sampling_default_is_left_out(content, tmp_path):
    (tmp_path / "generation_config.json").write_text(content)
    writer = gguf.GGUFWriter(None, "llama")
    with pytest.warns(WorkbenchWarning, match="generation_config.json"):
        metadata.add_sampling(writer, tmp_path)
    assert list(writer.kv_data[0]) == ["general.architecture"]


@pytest.mark.parametrize("kind", gguf_tokenizers.BYTE_LEVEL)
def test_a_pre_tokenizer_is_named_by_its_structure(kind, with_tokenizer, caplog):
    folder = with_tokenizer(kind)
    with caplog.at_level(logging.INFO):
        assert values(folder)["tokenizer.ggml.pre"] == kind
    assert not [record for record in caplog.records if record.name.startswith("gguf.vocab")]


def test_the_class_that_transformers_builds_outranks_tokenizer_json(with_tokenizer):
    folder = with_tokenizer("smollm")
    edit(folder / "tokenizer_config.json", lambda x: x.update(tokenizer_class="GPT2Tokenizer"))
    assert values(folder)["tokenizer.ggml.pre"] == "gpt-2"


def test_what_the_files_leave_unsaid_comes_from_the_loaded_tokenizer(with_tokenizer):
    """As transformers 5 saves one. The converter would pad over the added tokens, and llama.cpp would add BOS."""
    folder = with_tokenizer("pieces")
    edit(folder / "tokenizer_config.json", lambda x: [x.pop(key) for key in ("add_bos_token", "added_tokens_decoder")])
    edit(folder / "tokenizer.json", lambda x: x.update(post_processor=None))
    edit(folder / "config.json", lambda x: x.update(pad_token_id=-1))
    keys = values(folder)
    assert keys["tokenizer.ggml.add_bos_token"] is False
    assert "<think>" in keys["tokenizer.ggml.tokens"]
    assert "tokenizer.ggml.padding_token_id" not in keys


def test_a_stale_tokenizer_model_is_passed_over(with_tokenizer):
    folder = with_tokenizer("pieces")
    shutil.copy(with_tokenizer("gemma") / "tokenizer.model", folder)
    assert values(folder) == values(with_tokenizer("pieces-json"))


def _split(content):
    return content["pre_tokenizer"]["pretokenizers"][0]


def _unreachable_token(content):
    content["model"]["merges"].pop()
    content["model"]["ignore_merges"] = True


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("qwen2", lambda x: _split(x).update(pattern={"Regex": r"\w+"}), "pattern"),
        ("qwen2", lambda x: _split(x).update(behavior="MergedWithNext"), "Split pre-tokenizer"),
        ("qwen2", lambda x: x["pre_tokenizer"]["pretokenizers"].reverse(), "after turning it into bytes"),
        ("qwen2", lambda x: x.update(normalizer={"type": "Lowercase"}), "Lowercase normalizer"),
        ("qwen2", _unreachable_token, "ignore_merges"),
        ("gpt-2", lambda x: x["pre_tokenizer"].update(add_prefix_space=True), "space before"),
        ("gpt-2", lambda x: x["model"].update(type="WordLevel", unk_token="<unk>"), "WordLevel"),
        ("gpt-2", lambda x: x["model"].update(merges=[]), "no merges"),
        ("gpt-2", lambda x: x["model"].update(dropout=0.1), "dropout"),
        ("gpt-2", lambda x: x["model"]["vocab"].update(far=9999), "only 704 rows"),
        ("gpt-2", lambda x: x["model"]["vocab"].update({"[PAD703]": 702}), "twice"),
        ("llama-bpe", lambda x: x["post_processor"]["single"].insert(0, x["post_processor"]["single"][0]), "around"),
        ("pieces", lambda x: x["model"].update(byte_fallback=False), "bytes"),
        ("pieces", lambda x: x.update(normalizer={"type": "NFKC"}), "NFKC normalizer"),
        ("pieces", lambda x: x.update(normalizer=None), "neither"),
        ("pieces", lambda x: x.update(pre_tokenizer={"type": "Whitespace"}), "Whitespace pre-tokenizer"),
        ("pieces", lambda x: x.update(pre_tokenizer={"type": "Metaspace", "replacement": "▁"}), "splits at spaces"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_run_differently_is_refused(kind, change, words, with_tokenizer):
    folder = with_tokenizer(kind)
    edit(folder / "tokenizer.json", change)
    edit(folder / "tokenizer_config.json", lambda x: x.update(tokenizer_class="PreTrainedTokenizerFast"))
    # The converter helps only where we lack the name of what llama.cpp can do.
    unknown = words in ("pattern", "Split pre-tokenizer", "after turning it into bytes", "WordLevel")
    with pytest.raises(WorkbenchError, match=f"{words}.*{'--llama-cpp' if unknown else 'autoround'}"):
        values(folder)


@pytest.mark.parametrize("content", [b"", b"[1]", b"\xff\x00 not text"])
@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_tokenizer_file_is_refused(name, content, with_tokenizer, capfd):
    from transformers import AutoTokenizer

    folder = with_tokenizer("pieces")
    layout, tokenizer = open_source(folder).layout, AutoTokenizer.from_pretrained(folder)
    (folder / name).write_bytes(content)
    capfd.readouterr()
    with pytest.raises(WorkbenchError, match="damaged"):
        add_vocabulary(gguf.GGUFWriter(None, "llama"), layout, folder, tokenizer)
    assert not capfd.readouterr().err
