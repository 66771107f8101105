"""Reading users' text and cutting it into sequences."""

import gzip
import json
import sys
from functools import partial
from pathlib import Path

import pytest

import workbench as wb
from tests.support import tiny
from workbench.text.documents import Domain, read_domains
from workbench.text.sequences import cut_sequences, split_text

PLAIN = ["één; twee", "三, 四"]
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]


def lines(*rows):
    return "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\n"


@pytest.fixture(scope="module")
def tokenizer(llama):
    return tiny.opened(llama).tokenizer


FORMS = {
    "plain.txt": ("één\nثلج", ["één\nثلج"]),
    "without a suffix": ("één", ["één"]),
    "strings.json": (json.dumps(PLAIN, indent=1), PLAIN),
    "wrapped.JSON": (json.dumps({"version": 1, "data": [{"Text": text} for text in PLAIN]}, indent=1), PLAIN),
    "first line ends in a brace.json": ('{"info": {"v": 1}\n, "data": ["a", "b"]}', ["a", "b"]),
    "first line ends in a bracket.json": (f"[{json.dumps(CHAT)}\n,{json.dumps(CHAT)}]", [CHAT, CHAT]),
    "indented rows.jsonl": ("".join(json.dumps({"text": text}, indent=1) for text in PLAIN), PLAIN),
    "split.json": (json.dumps({"train": PLAIN}), PLAIN),
    "columns.json": (json.dumps({"prompt": {"0": "Why?"}, "id": {"0": 7}, "answer": {"0": "Because."}}), [CHAT]),
    "blank rows.jsonl": (lines({"text": PLAIN[0]}, {"id": 1, "text": ""}, {}, None, {"text": PLAIN[1]}), PLAIN),
    "joined.jsonl": (lines({"text": PLAIN[0]}) + lines({"text": PLAIN[1], "tags": ["a"]}), PLAIN),
    "half an emoji.jsonl": ('{"text": "a\\ud83d"}', ["a\ufffd"]),
    "messages.jsonl": (lines({"messages": CHAT}, {"id": 2, "messages": []}), [CHAT]),
    "bare chats.jsonl": (lines(CHAT, CHAT), [CHAT, CHAT]),
    "parts.jsonl": (lines({"messages": [{"Role": "User", "content": [{"text": "Why?"}, {"url": ""}]}]}), [CHAT[:1]]),
    "alpaca.jsonl": (
        lines({"instruction": "Why?", "input": "", "output": "Because."}, {"id": 2, "output": ""}),
        [CHAT],
    ),
    "dolly.jsonl": (
        lines({"system": "Be brief.", "instruction": "Why?", "context": "Rain.", "response": "Because."}),
        [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?\n\nRain."}, CHAT[1]]],
    ),
    "two halves.jsonl": (lines({"prompt": CHAT[:1], "completion": CHAT[1:]}), [CHAT]),
    "sharegpt.json": (lines([{"conversations": [{"from": "human", "value": "Why?"}]}]), [CHAT[:1]]),
    "commas.csv": (f'id,text\n1,{PLAIN[0]}\n\n,\n2,"{PLAIN[1]}"\n', PLAIN),
    "semicolons.csv": (f'sep=;\nText;id\n"{PLAIN[0]}";1\n{PLAIN[1]};2\n', PLAIN),
    "field name in a cell.csv": ("id;text\n1;good, code, bad\n", ["good, code, bad"]),
    "bars.csv": (f"My export\n\nid|text\n1|{PLAIN[0]}\nid|text\n2|{PLAIN[1]}\n", PLAIN),
    "spaced.csv": (f'id, "text", n\n1, {PLAIN[0]}, 1\n2, "{PLAIN[1]}", 2\n', PLAIN),
    "one column.csv": ('text\n"Why?" I said, twice\nno\n', ['"Why?" I said, twice', "no"]),
    "unquoted.tsv": ('text\tid\n"Why? I said\t1\nno\t2\n', ['"Why? I said', "no"]),
    "pairs.csv": ("Question,Answer\nWhy?,Because.\n", [CHAT]),
    "chats.csv": ('messages\n"' + json.dumps(CHAT).replace('"', '""') + '"\n', [CHAT]),
}


@pytest.mark.parametrize("file", FORMS)
def test_forms_of_text(tmp_path, file):
    content, documents = FORMS[file]
    path, packed = tmp_path / file, tmp_path / f"{file}.gz"
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        path.write_text(content, encoding=encoding, newline="\r\n")
        packed.write_bytes(gzip.compress(path.read_bytes()))
        assert read_domains(path) == read_domains(packed) == [Domain(path.stem, documents, private=True)]


def test_strings_rows_and_conversations_in_python():
    assert read_domains(iter([*PLAIN, "", ".", "and/or"])) == [Domain("text", [*PLAIN, ".", "and/or"])]
    assert read_domains([{"text": PLAIN[0]}, CHAT]) == [Domain("text", [PLAIN[0], CHAT])]
    with pytest.raises(wb.WorkbenchError, match="Item 2 of the text is neither"):
        read_domains(["a", 5])


def test_a_folder_is_read_without_what_is_not_its_text(tmp_path):
    import pandas as pd

    (tmp_path / "data").mkdir()
    pd.DataFrame({"text": [*PLAIN, None]}).to_parquet(tmp_path / "data" / "rows.parquet")
    for file, content in {"README.md": b"About", "logo.png": b"\x89PNG", "data/._rows.parquet": b"\0"}.items():
        (tmp_path / file).write_bytes(content)
    with pytest.warns(wb.WorkbenchWarning, match="passed over: logo.png"):
        assert read_domains(["some words", str(tmp_path)]) == [
            Domain("text", ["some words"]),
            Domain(tmp_path.name, PLAIN, private=True),
        ]


def test_a_data_set_in_memory_or_saved_to_disk(tmp_path):
    import datasets

    rows = datasets.Dataset.from_list([{"messages": CHAT}])
    rows.save_to_disk(tmp_path)
    assert read_domains(rows)[0].documents == read_domains(tmp_path)[0].documents == [CHAT]


def test_a_data_set_on_the_hub_is_streamed(tmp_path, monkeypatch):
    import datasets

    card = (
        "configs:\n- {config_name: en, data_files: [{split: test, path: a.jsonl}, {split: train_sft, path: b.jsonl}]}"
    )
    card += "\n- {config_name: nl, data_files: a.jsonl}"
    (tmp_path / "README.md").write_text(f"---\n{card}\n---\n")
    (tmp_path / "a.jsonl").write_text(lines({"text": "a"}))
    (tmp_path / "b.jsonl").write_text(lines(*({"text": text} for text in "bcd")))
    local = {"someone/words": str(tmp_path)}
    load = partial(datasets.load_dataset, cache_dir=tmp_path / ".cache")
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *more, **options: load(local[name], *more, **options))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("workbench.text.documents.MAX_ROWS", 2)
    assert read_domains("someone/words:en") == [Domain("words:en", ["b", "c"])]
    assert read_domains(Path("someone/words:en:test"))[0].documents == ["a"]
    for name, words in {"words": r"\['en', 'nl'\]", "words:en:dev": "one of test, train_sft", "x": "no file"}.items():
        with pytest.raises(wb.WorkbenchError, match=words):
            read_domains(f"someone/{name}")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(wb.WorkbenchError, match="install the `datasets` extra"):
        read_domains("someone/words")


def test_a_misspelt_file_is_not_taken_for_text():
    with pytest.raises(wb.WorkbenchError, match="Cannot read"):
        read_domains("calibratoin.jsonl")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "sentence", ["For details see README.md", "See docs/index.md", "详情请见README.md", "https://example.org/a.json"]
)
def test_a_sentence_that_ends_in_a_file_name_is_text(sentence):
    assert read_domains(["First sentence.", sentence]) == [Domain("text", ["First sentence.", sentence])]


def test_a_misspelt_name_with_spaces_is_refused_in_a_folder_and_pointed_out_among_files(tmp_path):
    (tmp_path / "my notes.txt").write_text("words")
    with pytest.raises(wb.WorkbenchError, match="Cannot read"):
        read_domains(["First sentence.", str(tmp_path / "my ntoes.txt")])
    with pytest.warns(wb.WorkbenchWarning, match="no file 'my ntoes.txt'"):
        read_domains([tmp_path / "my notes.txt", "my ntoes.txt"])


def test_chats_go_through_the_chat_template(tokenizer, tmp_path):
    (tmp_path / "chat.jsonl").write_text(lines(*[{"messages": CHAT}] * 3))
    (row,) = cut_sequences(read_domains(tmp_path / "chat.jsonl"), tokenizer, 1, 32, 0).tokens
    assert tokenizer.decode(row).startswith("<s>user: Why?</s><s>assistant: Because.")


def test_a_very_long_document_is_tokenized_only_where_it_is_used(tokenizer):
    lengths = []

    class Counting:
        bos_token_id = tokenizer.bos_token_id

        def __call__(self, text, **options):
            lengths.append(len(text))
            return tokenizer(text, **options)

    sequences = cut_sequences(read_domains(tiny.TEXT * 500), Counting(), 10, 64, 0)
    assert sequences.tokens.shape == (10, 64)
    assert sum(lengths) < 5000


def test_splits_share_no_text_and_too_little_is_refused(tokenizer):
    domains = read_domains(" ".join(f"w{number}" for number in range(400)))
    splits = split_text(domains, tokenizer, 8, 64, 0)
    words = [word for part in splits.values() for row in part.tokens for word in tokenizer.decode(row).split()[1:-1]]
    assert len(set(words)) > 0.95 * len(words) > 150  # A few words are cut in two.
    with pytest.raises(wb.WorkbenchError, match=r"fills \d+ sequences of 512 tokens, and 16 are needed"):
        split_text(domains, tokenizer, 8, 512, 0)


def test_sequences_are_passed_over_by_a_predicate(tokenizer):
    domains = read_domains(tiny.TEXT * 5)
    first, *rest = cut_sequences(domains, tokenizer, 4, 32, 0).tokens.tolist()
    kept = cut_sequences(domains, tokenizer, 3, 32, 0, unseen=lambda one: one.tokens.tolist() != [first])
    assert kept.tokens.tolist() == rest
