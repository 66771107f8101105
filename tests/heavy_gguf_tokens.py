"""llama.cpp tokenizes with our vocabulary as the model's own tokenizer does. Needs .venv-llama."""

import shutil
from pathlib import Path

import pytest
import regex
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoTokenizer

from tests import gguf_converter, gguf_models, gguf_tokenizers, llama_cpp, tiny
from tests.test_gguf_metadata import compared_keys, write_keys

TEXTS = (*gguf_tokenizers.SAMPLES, tiny.OTHER_TEXT[:400], "Ελληνικά, українська, עברית, தமிழ் and 🦙 are new.\n")
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return gguf_models.build("llama", tmp_path_factory.mktemp("model"))


def snapshot(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"]))


@pytest.mark.parametrize("kind", gguf_tokenizers.KINDS)
def test_a_tiny_tokenizer_gives_the_same_tokens(kind, model, tmp_path):
    folder = gguf_tokenizers.with_tokenizer(shutil.copytree(model, tmp_path / "model"), kind)
    path, tokenizer = write_keys(folder, tmp_path / "ours.gguf"), AutoTokenizer.from_pretrained(folder)
    plain = " ".join(TEXTS)
    if kind in ("tekken", "gpt-4o"):  # Build 9222 ends their words at combining marks, as in Hindi and Thai.
        plain = regex.sub(r"\p{M}", "", plain)
    for text in (plain, "<s>user: a<|end|>\n<think>b</s><|tool|>c <|endoftext|>"):
        assert llama_cpp.tokenize(path, text) == tokenizer.encode(text)


@pytest.mark.parametrize("name", REAL)
def test_a_real_tokenizer_gives_the_same_tokens(name, tmp_path):
    folder = snapshot(name)
    path, loaded = write_keys(folder, tmp_path / "ours.gguf"), AutoTokenizer.from_pretrained(folder)
    text = " ".join(TEXTS) + "a\n".join(loaded.get_added_vocab())
    # SmolLM2 and Granite were trained with digits split off. transformers 5 drops that step from the first, and the
    # second's file lacks it. That shows only where white space comes before a digit.
    trained = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if "granite" in name:
        trained.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), trained.pre_tokenizer])
    assert llama_cpp.tokenize(path, text) == trained.encode(text).ids
    text = regex.sub(r"\s+(?=\p{N})", "", text)
    assert llama_cpp.tokenize(path, text) == loaded.encode(text)


@pytest.mark.parametrize("name", REAL)
def test_a_real_model_has_the_converters_keys(name, tmp_path):
    folder = snapshot(name)
    theirs = gguf_converter.convert(folder, tmp_path / "theirs.gguf", vocab_only=True)
    assert compared_keys(write_keys(folder, tmp_path / "ours.gguf")) == compared_keys(theirs)
