"""The tokenizer is part of the model: what our GGUF files say of it, and which one we load."""

import base64
import json
import shutil

import pytest
from sentencepiece import sentencepiece_model_pb2
from transformers import AutoTokenizer

import workbench as wb
from tests.support import gguf_chats, gguf_converter, gguf_tokenizers, tiny
from tests.support.gguf_chats import MARKS, base_model, edit, predicted, template, tuned, vocabulary_in
from tests.support.gguf_models import SIXTEEN
from workbench.errors import collected_notes

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

MEASURE = {"text": tiny.TEXT, "samples": 2, "seq_len": 32}
TEXT = " ".join(gguf_tokenizers.SAMPLES[:3])


def write(folder, **options):
    return wb.quantize(folder, SIXTEEN, folder.with_name("out"), **options).path / "model.gguf"


@pytest.mark.parametrize("with_base", [False, True])
@pytest.mark.parametrize("case", gguf_chats.CASES)
def test_a_chat_has_the_tokens_and_the_stops_of_transformers(case, with_base, tmp_path):
    with collected_notes() as notes:
        folder, path = gguf_chats.written(case, tmp_path, with_base)
    tokenizer, vocabulary = AutoTokenizer.from_pretrained(folder), vocabulary_in(path)
    text, expected = gguf_chats.prompt(tokenizer)
    assert vocabulary.encode(text) == expected
    assert not vocabulary.adds_eos
    assert vocabulary.chat_template.endswith(tokenizer.chat_template)
    assert gguf_chats.stops_of(folder) <= vocabulary.stops
    assert wb.check(path, model=folder).findings == []
    assert any("<mark0>" in note for note in notes) == with_base
    if with_base:
        assert not wb.check(tmp_path / "base.gguf", model=folder).ok


def test_a_template_gets_the_named_tokens_that_llama_cpp_lacks(tmp_path):
    from transformers.utils.chat_template_utils import render_jinja_template

    for case in ("named_token", "no_bos"):
        folder, path = gguf_chats.written(case, tmp_path / case, False)
        vocabulary = vocabulary_in(path)
        given = {f"{role}_token": vocabulary.tokens[vocabulary.ids[role]] for role in ("bos", "eos")}
        [text], _ = render_jinja_template(
            [gguf_chats.CHAT], chat_template=vocabulary.chat_template, add_generation_prompt=True, **given
        )
        assert text == gguf_chats.prompt(AutoTokenizer.from_pretrained(folder))[0]


def test_an_adapters_stop_tokens_are_written(tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = tuned(base_model("qwen2", tmp_path / "model"))
    lora = get_peft_model(AutoModelForCausalLM.from_pretrained(model), LoraConfig(target_modules=["q_proj"]))
    lora.save_pretrained(adapter := tmp_path / "adapter")
    number = AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(MARKS[3])
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, number]}))
    path = write(adapter)
    assert number in vocabulary_in(path).stops
    assert gguf_converter.keys_of(path)["tokenizer.ggml.eos_token_ids"][1] == [number]


@pytest.mark.parametrize(
    ("kind", "changes", "generation", "words"),
    [
        ("qwen2", {"stops": MARKS}, None, "does not end a reply at '<mark5>'.*autoround"),
        ("qwen2", {}, '{"stop_strings": ["User:"]}', "User:.*autoround"),
        ("qwen2", {}, '{"eos_token_id": "</s>"}', "Give token numbers"),
        ("qwen2", {}, "{", "generation_config.json is damaged"),
        ("pieces", {"legacy": False, "chat_template": template("", "</s>", "")}, None, "begins with {{ bos_token }}"),
        (
            "pieces",
            {"legacy": True, "chat_template": template("<s>", "</s> a</s>b")},
            None,
            "llama.cpp makes.*autoround",
        ),
    ],
)
def test_a_model_that_llama_cpp_cannot_follow_is_refused(kind, changes, generation, words, tmp_path):
    folder = tuned(base_model(kind, tmp_path / "model"), **changes)
    base = gguf_converter.convert(base_model(kind, tmp_path / "plain"), tmp_path / "base.gguf")
    if generation:
        (folder / "generation_config.json").write_text(generation)
    for given in (None, base):
        with pytest.raises(wb.WorkbenchError, match=words):
            write(folder, gguf_base=given)
    assert not (tmp_path / "out").exists()


def swapped(items):
    return [*items[:300], items[301], items[300], *items[302:]]


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("ggml.tokens", swapped),
        ("ggml.merges", lambda merges: merges[::-1]),
        ("ggml.token_type", lambda kinds: [1] * len(kinds)),
        ("ggml.pre", lambda _: "gpt-2"),
        ("ggml.add_bos_token", lambda _: True),
        ("ggml.eos_token_id", lambda _: 300),
        ("chat_template", lambda _: "{{ messages }}"),
    ],
)
def test_a_templates_tokenizer_is_replaced_with_a_note_and_fails_check(key, change, tmp_path):
    folder = base_model("qwen2", tmp_path / "model")
    tuned(folder, chat_template=template(*MARKS[:2], first=""))
    right = shutil.copy(write(folder), tmp_path / "right.gguf")
    key, expected = f"tokenizer.{key}", vocabulary_in(right)
    base = gguf_converter.with_keys(
        right, tmp_path / "base.gguf", {key: change(gguf_converter.keys_of(right).get(key, (None, None))[1])}
    )
    with pytest.warns(wb.WorkbenchWarning, match="gets the model's own tokenizer"):
        assert vocabulary_in(write(folder, gguf_base=base)) == expected
    assert not wb.check(base, model=folder).ok


def test_a_file_that_spells_out_a_turn_mark_is_not_measured_and_fails_check(tmp_path):
    folder = tuned(base_model("gemma", tmp_path / "model"))
    path = write(folder)
    vocabulary = vocabulary_in(path)
    kinds = [1 if text == MARKS[0] else kind for text, kind in zip(vocabulary.tokens, vocabulary.kinds, strict=True)]
    theirs = gguf_converter.with_keys(path, tmp_path / "theirs.gguf", {"tokenizer.ggml.token_type": kinds})
    assert MARKS[0] in str(wb.check(theirs).findings)
    with pytest.raises(wb.WorkbenchError, match=MARKS[0]):
        wb.compare(folder, {"theirs": theirs}, prompts=(), **MEASURE)
    with pytest.raises(wb.WorkbenchError, match=MARKS[0]):
        wb.evaluate(folder, theirs, baselines=False, **MEASURE)


def test_a_pattern_that_we_do_not_know_takes_the_templates_name_unless_that_is_wrong(tmp_path):
    def respell(content):
        content["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] += "|never"

    folder = base_model("qwen2", tmp_path / "model")
    edit(folder / "tokenizer.json", respell)
    base = gguf_converter.convert(folder, tmp_path / "base.gguf")
    tokenizer = AutoTokenizer.from_pretrained(tuned(folder))
    text, expected = gguf_chats.prompt(tokenizer)
    assert predicted(write(folder, gguf_base=base), text) == expected
    tokens = swapped(vocabulary_in(base).tokens)
    for keys, words in (
        ({"pre": "gpt-2"}, "splits otherwise"),
        ({"pre": None}, "no pre-tok"),
        ({"tokens": tokens}, "another"),
    ):
        wrong = gguf_converter.with_keys(base, tmp_path / "x.gguf", {f"tokenizer.ggml.{k}": v for k, v in keys.items()})
        with pytest.raises(wb.WorkbenchError, match=words):
            write(folder, gguf_base=wrong)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_sentencepiece_model_alone_is_written_as_transformers_converts_it(legacy, tmp_path):
    folder = base_model("pieces", tmp_path / "model", "mistral")
    (folder / "tokenizer.json").unlink()
    pieces = sentencepiece_model_pb2.ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    pieces.pieces.add(piece="[DOC|1]", type=pieces.SentencePiece.USER_DEFINED)
    (folder / "tokenizer.model").write_bytes(pieces.SerializeToString())
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "chat_template": template("<s> ", "</s>")}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer, vocabulary = AutoTokenizer.from_pretrained(folder), vocabulary_in(write(folder))
    text, expected = gguf_chats.prompt(tokenizer)
    assert vocabulary.encode(text) == expected
    assert tokenizer.convert_tokens_to_ids("[DOC|1]") in vocabulary.encode("a[DOC|1]")


def test_mistrals_own_tokenizer_file_keeps_its_bos(tmp_path):
    folder = base_model("tekken", tmp_path / "model", "mistral")
    pattern = gguf_tokenizers.BYTE_LEVEL["tekken"]["patterns"][0]
    for file in folder.glob("tokenizer*"):
        file.unlink()
    paired = ("INST", "AVAILABLE_TOOLS", "TOOL_RESULTS", "SYSTEM_PROMPT")
    single = ("TOOL_CALLS", "TOOL_CONTENT", "IMG", "IMG_BREAK", "IMG_END", "PREFIX", "MIDDLE", "SUFFIX")
    special = ["<unk>", "<s>", "</s>", "<pad>", *(f"[{x}]" for x in (*paired, *single)), *(f"[/{x}]" for x in paired)]
    words = [*(bytes([number]) for number in range(256)), b"ab", b" ab"]
    content = {
        "config": {"pattern": pattern, "default_vocab_size": 278, "default_num_special_tokens": 20, "version": "v7"},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(x).decode(), "token_str": None}
            for rank, x in enumerate(words)
        ],
        "special_tokens": [{"rank": rank, "token_str": x, "is_control": True} for rank, x in enumerate(special)],
    }
    (folder / "tekken.json").write_text(json.dumps(content))
    with collected_notes() as notes:
        path = write(folder)
    assert predicted(path, "ab ab") == tiny.opened(folder).tokenizer.encode("ab ab") == [1, 276, 277]
    # mistral-common supplies a chat template where it is installed.
    assert any("no chat template" in note for note in notes) != bool(vocabulary_in(path).chat_template)


def test_a_tokenizer_that_transformers_repairs_by_name_is_repaired_here_and_in_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "deepseek-ai/DeepSeek-R1-Distill-Llama-8B"
    folder = base_model("smollm", tmp_path / name)
    edit(folder / "tokenizer_config.json", lambda x: x.update(tokenizer_class="GPT2Tokenizer"))
    expected = AutoTokenizer.from_pretrained(name).encode(TEXT)
    assert AutoTokenizer.from_pretrained(folder).encode(TEXT) != expected
    assert tiny.opened(name).tokenizer.encode(TEXT) == expected
    assert predicted(wb.quantize(name, SIXTEEN, "gguf").path / "model.gguf", TEXT) == expected
    written = wb.quantize(name, SIXTEEN | {"target": "mlx", "bits": 8}, "mlx")
    assert AutoTokenizer.from_pretrained(written.path).encode(TEXT) == expected
