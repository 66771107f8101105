"""Reading users' text and cutting it into windows."""

import json

import pytest

import workbench as wb
from tests import tiny
from workbench.checkpoint.source import Source
from workbench.running.skeleton import load_tokenizer
from workbench.text.documents import read_domains
from workbench.text.windows import cut_windows, split_text

PLAIN = ["één; twee", "三, 四"]
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]


def lines(*rows):
    return "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\n"


@pytest.fixture(scope="module")
def tokenizer(llama):
    return load_tokenizer(Source(llama), False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("file", "content", "documents"),
    [
        ("a.txt", "één\ntwee", ["één\ntwee"]),
        ("a.json", json.dumps(PLAIN, indent=1), PLAIN),
        ("a.jsonl", lines({"text": PLAIN[0]}, {"id": 1, "text": ""}, {"text": PLAIN[1]}), PLAIN),
        ("a.jsonl", lines({"messages": CHAT}), [CHAT]),
        ("a.jsonl", lines({"instruction": "Why?", "input": "", "output": "Because."}), [CHAT]),
        ("a.json", lines([{"conversations": [{"from": "human", "value": "Why?"}]}]), [CHAT[:1]]),
        ("a.csv", f'id,text\n1,{PLAIN[0]}\n\n2,"{PLAIN[1]}"\n', PLAIN),
        ("a.csv", f'Text;id\n"{PLAIN[0]}";1\n{PLAIN[1]};2\n', PLAIN),
    ],
)
def test_forms_of_text(tmp_path, encoding, file, content, documents):
    (tmp_path / file).write_text(content, encoding=encoding, newline="\r\n")
    assert read_domains(tmp_path / file) == [("a", documents)]


def test_strings_folders_and_parquet(tmp_path):
    import pandas as pd

    pd.DataFrame({"text": PLAIN}).to_parquet(tmp_path / "rows.parquet")
    assert read_domains(["some words", str(tmp_path)]) == [("text", ["some words"]), (tmp_path.name, PLAIN)]


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"caf\xe9 au lait", "Save it as UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": }\n', "line 2"),
        ("a.jsonl", b'{"words": "a"}', "only the fields words"),
        ("a.csv", b"a,b\n1,2", "no column of text"),
    ],
)
def test_unusable_text_is_refused(tmp_path, file, content, words):
    (tmp_path / file).write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=words):
        read_domains(tmp_path / file)


def test_a_misspelt_file_is_not_taken_for_text():
    with pytest.raises(wb.WorkbenchError, match="Cannot read"):
        read_domains("calibratoin.jsonl")


def test_chats_go_through_the_chat_template(tokenizer, tmp_path):
    (tmp_path / "chat.jsonl").write_text(lines(*[{"messages": CHAT}] * 3))
    (row,) = cut_windows(read_domains(tmp_path / "chat.jsonl"), tokenizer, 1, 32, 0).tokens
    assert tokenizer.decode(row).startswith("<s>user: Why?</s><s>assistant: Because.")


def test_a_very_long_document_is_tokenized_only_where_it_is_used(tokenizer):
    """Pitfall 21."""
    lengths = []

    class Counting:
        bos_token_id = tokenizer.bos_token_id

        def __call__(self, text, **options):
            lengths.append(len(text))
            return tokenizer(text, **options)

    windows = cut_windows(read_domains(tiny.TEXT * 500), Counting(), 10, 64, 0)
    assert windows.tokens.shape == (10, 64)
    assert sum(lengths) < 5000


def test_splits_share_no_text_and_too_little_is_refused(tokenizer):
    domains = read_domains(" ".join(f"w{number}" for number in range(400)))
    splits = split_text(domains, tokenizer, 8, 64, 0)
    words = [word for part in splits.values() for row in part.tokens for word in tokenizer.decode(row).split()[1:-1]]
    assert len(set(words)) > 0.95 * len(words) > 150  # A few words are cut in two.
    with pytest.raises(wb.WorkbenchError, match=r"fills \d+ windows of 512 tokens, and 16 are needed"):
        split_text(domains, tokenizer, 8, 512, 0)
