"""llama.cpp tokenizes with our vocabulary as the model's own tokenizer does. Needs `make llama-cpp`."""

import shutil
from pathlib import Path

import pytest
import regex
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from tests.support import gguf_chats, gguf_converter, gguf_models, gguf_tokenizers, llama_cpp, tiny
from tests.support.gguf_keys import compared_keys, write_keys
from workbench.targets.gguf.tokenizing import NAMED_STOPS

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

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
    if kind in ("tekken", "gpt-4o"):  # llama.cpp ends their words at combining marks, as in Hindi and Thai.
        plain = regex.sub(r"\p{M}", "", plain)
    for text in (plain, "<s>user: a<|end|>\n<think>b</s><|tool|>c <|endoftext|>"):
        assert llama_cpp.tokenize(path, text) == tokenizer.encode(text) == gguf_chats.predicted(path, text)


@pytest.mark.parametrize("with_base", [False, True])
@pytest.mark.parametrize("case", gguf_chats.CASES)
def test_a_chat_has_the_tokens_and_the_stops_of_transformers(case, with_base, tmp_path):
    folder, path = gguf_chats.written(case, tmp_path, with_base)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text, expected = gguf_chats.prompt(tokenizer)
    assert llama_cpp.tokenize(path, text)[-len(expected) :] == expected
    assert llama_cpp.chat_tokens(path, gguf_chats.CHAT) == expected
    stops = llama_cpp.stops(path)
    assert gguf_chats.stops_of(folder) <= stops == gguf_chats.vocabulary_in(path).stops


@pytest.mark.parametrize("names", [NAMED_STOPS, ("<|im_end|>", "<turn|>"), ("<|calls|>", "<|flush|>")])
def test_we_know_the_stops_that_llama_cpp_finds_by_their_text(names, model, tmp_path):
    folder = gguf_tokenizers.with_tokenizer(shutil.copytree(model, tmp_path / "model"), "gpt-2")
    path = write_keys(folder, tmp_path / "ours.gguf")
    tokens = list(gguf_chats.vocabulary_in(path).tokens)
    new = [name for name in names if name not in tokens]
    tokens[400 : 400 + len(new)] = new
    path = gguf_converter.with_keys(path, tmp_path / "named.gguf", {"tokenizer.ggml.tokens": tokens})
    assert llama_cpp.stops(path) == gguf_chats.vocabulary_in(path).stops


@pytest.mark.parametrize("name", REAL)
def test_a_real_tokenizer_gives_the_same_tokens(name, tmp_path):
    folder = snapshot(name)
    path, loaded = write_keys(folder, tmp_path / "ours.gguf"), AutoTokenizer.from_pretrained(folder)
    text = " ".join(TEXTS) + "a\n".join(loaded.get_added_vocab())
    assert llama_cpp.tokenize(path, text) == loaded.encode(text)


@pytest.mark.parametrize("name", REAL)
def test_a_real_model_has_the_converters_keys(name, tmp_path):
    folder = snapshot(name)
    theirs = gguf_converter.convert(folder, tmp_path / "theirs.gguf", vocab_only=True)
    ours, theirs = compared_keys(write_keys(folder, tmp_path / "ours.gguf")), compared_keys(theirs)
    # transformers does not split digits off for SmolLM2 and Granite, and the converter does.
    assert {key for key in ours | theirs if ours.get(key) != theirs.get(key)} <= {"tokenizer.ggml.pre"}
