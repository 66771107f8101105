"""Whole conversations, from rows through the template into sequences."""

import json
from functools import partial

import pytest

import workbench as wb
from tests.support import tiny
from tests.support.chats import WITH_TOOLS
from tests.support.seeing import words
from workbench.text.documents import read_domains
from workbench.text.sequences import cut_sequences, split_text
from workbench.text.templates import Template
from workbench.text.turns import Chat

TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "find", "arguments": {"city": "Oslo"}}}


def chat_text(tokenizer, chat):
    return Template(tokenizer).render(chat if isinstance(chat, Chat) else Chat(chat), False).text


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


user, assistant, system = (partial(turn, role) for role in ("user", "assistant", "system"))
AGENT = [
    system("S"),
    user("Q"),
    assistant("", reasoning_content="R", tool_calls=[CALL]),
    turn("tool", '{"rain": true}'),
    assistant("A"),
]


@pytest.fixture(scope="module")
def templated():
    tokenizer = tiny.tokenizer()

    def with_template(template=tiny.CHAT_TEMPLATE):
        tokenizer.chat_template = template
        return tokenizer

    return with_template


def document(row):
    return read_domains([row])[0].documents[0]


def texts(tokenizer, row):
    return [rendering.text for _, rendering in Template(tokenizer).renderings(document(row))]


DIALECTS = {
    "openai": {
        "tools": [TOOL],
        "messages": [
            turn("developer", "S"),
            user([{"type": "text", "text": "Q"}]),
            assistant(
                None, reasoning="R", tool_calls=[{"function": {"name": "find", "arguments": '{"city": "Oslo"}'}}]
            ),
            turn("tool", {"rain": True}),
            assistant("A", tool_calls=None, refusal=None),
        ],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "S"}],
        "tools": [{"name": "find", "input_schema": {"type": "object"}}],
        "messages": [
            user("Q"),
            assistant(
                [{"type": "thinking", "thinking": "R"}, {"type": "tool_use", "name": "find", "input": {"city": "Oslo"}}]
            ),
            user([{"type": "tool_result", "content": [{"type": "text", "text": '{"rain": true}'}]}]),
            assistant("A"),
        ],
    },
    "sharegpt": {
        "System": "S",
        "tools": json.dumps([TOOL["function"] | {"description": None}]),
        "conversations": [
            {"from": "human", "value": "Q"},
            {"from": "function_call", "value": json.dumps(CALL["function"]), "thinking": "R"},
            {"from": "observation", "value": '{"rain": true}'},
            {"from": "gpt", "value": "A"},
        ],
    },
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialects_give_what_the_template_makes_of_the_whole_row(templated, dialect):
    tokenizer = templated(WITH_TOOLS)
    assert texts(tokenizer, DIALECTS[dialect]) == [tokenizer.apply_chat_template(AGENT, tools=[TOOL], tokenize=False)]


QA = [user("Q"), assistant("A")]
ROWS = {
    "preference": ({"prompt": "Q", "chosen": "A", "rejected": "no"}, QA, "`rejected`"),
    "whole preferences": ({"prompt": "Q", "chosen": QA, "rejected": [QA[0], assistant("no")]}, QA, "`rejected`"),
    "preferred turn": ({"conversations": QA[:1], "chosen": {"from": "gpt", "value": "A"}}, QA, None),
    "preferred text": ({"chosen": "Q A", "rejected": "Q no"}, "Q A", "`rejected`"),
    "worked solution": ({"problem": "Q", "solution": "A", "answer": "six", "level": "hard"}, QA, "`answer`"),
    "reading": (
        {"context": "C", "question": "Q", "answers": {"text": ["A"], "answer_start": [0]}},
        [user("Q\n\nC"), QA[1]],
        None,
    ),
    "unanswered": ({"context": "C", "question": "Q", "title": "Rain"}, "C\n\nQ", "`title`"),
    "program": ({"text": "Q", "code": "x = 1", "test_list": ["assert x"]}, [QA[0], assistant("x = 1")], "`test_list`"),
    "query": ({"query": "Q", "response": "A", "id": "q-1"}, QA, None),
    "history": ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, QA + QA, None),
    "reasoned": (
        {"question": "Q", "reasoning": "R", "answer": "A"},
        [QA[0], assistant("A", reasoning_content="R")],
        None,
    ),
    "longest text": ({"text": "Short", "body": "Much longer"}, "Much longer", "`text`"),
    "sound": ({"messages": [user([{"type": "audio", "audio": "a.wav"}, "Q"]), QA[1]]}, QA, "audio parts"),
}


@pytest.mark.parametrize("kind", ROWS)
def test_rows_keep_their_main_text_and_a_note_names_the_rest(kind, recwarn):
    row, expected, left_out = ROWS[kind]
    assert document(row) == expected
    notes = [str(note.message).partition(". ")[0] for note in recwarn]
    assert notes == ([f"Left out of the rows given: {left_out}"] if left_out else [])


def test_columns_keep_their_system_prompt(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"system": ["S"], "prompt": ["Q"], "response": ["A"]}))
    assert read_domains(tmp_path / "a.json")[0].documents == [[system("S"), *QA]]


def test_a_template_gets_the_form_that_it_reads(templated):
    parts = "{% for m in messages %}{% for p in m.content %}{{ p.text or p.thinking }};{% endfor %}{% endfor %}"
    assert chat_text(templated(parts), [system(""), QA[0], assistant("A", reasoning_content="R")]) == ";Q;R;A;"
    joined = "{% for c in messages[2].tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    assert chat_text(templated(joined), AGENT) == 'find{"city": "Oslo"}'
    assert chat_text(templated("{{ strftime_now('%Y') }} {{ messages[0].content }}"), QA) == "2025 Q"
    assert chat_text(templated(None), AGENT).split("\n\n")[:3] == ["S", "Q", "R"]


def test_reasoning_that_a_template_drops_from_earlier_turns_is_rendered_as_it_was_written(templated):
    chat = [system("S"), user("Q1"), assistant("A1", thinking="R1"), user("Q2"), assistant("A2", thinking="R2")]
    last_only = "{% for m in messages %}{{ m.reasoning_content if loop.last }} {{ m.content }};{% endfor %}"
    assert texts(templated(last_only), chat) == [" S; Q1; A1; Q2;R2 A2;", " S; Q1;R1 A1;"]
    never = "{% for m in messages %}{{ m.content.split('</think>')[-1] }};{% endfor %}"
    never += "{{ '<think>' if add_generation_prompt }}"
    assert texts(templated(never), [user("Q"), assistant("<think>R</think>A")]) == ["Q;A;", "Q;<think>R</think>A</s>"]


def test_what_a_template_leaves_out_or_rejects_is_named_with_its_row(templated, tmp_path):
    rows = [{"messages": QA}, {"messages": AGENT, "tools": [TOOL]}]
    (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.warns(wb.WorkbenchWarning, match="c.jsonl, row 2") as notes:
        cut_sequences(read_domains(tmp_path / "c.jsonl"), templated(), 9, 16, 0)
    assert {str(x.message).split("leaves out ")[1].split(",")[0] for x in notes} == {"tools", "tool calls", "reasoning"}
    strict = "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + tiny.CHAT_TEMPLATE
    with pytest.raises(wb.WorkbenchError, match=r"rejects .*c.jsonl, row 2 \(No system role\)"):
        cut_sequences(read_domains(tmp_path / "c.jsonl"), templated(strict), 9, 16, 0)


def test_a_tokenizer_that_renders_chats_in_code_keeps_its_markers(templated):
    tokenizer, marker = templated(None), tiny.VOCABULARY - 1

    class Coded:
        """As Mistral's: no text gives its markers, and a request may not end with a whole reply."""

        bos_token_id, eos_token_id, __call__ = 0, 1, staticmethod(tokenizer)

        def decode(self, tokens):
            return tokenizer.decode([token for token in tokens if token != marker])

        def apply_chat_template(self, turns, continue_final_message=False, **_):
            if turns[-1]["role"] == "assistant" and not continue_final_message:
                raise ValueError("Expected last role User or Tool")
            return [token for x in turns for token in (marker, *tokenizer(x["content"]).input_ids)]

    chats = [[user("Q"), assistant(letter)] for letter in "ABCDE"]
    (row,) = cut_sequences(read_domains(chats), Coded(), 1, 10, 0).tokens.tolist()
    assert (row[0::5], row[2::5], row[4::5]) == ([marker] * 2, [marker] * 2, [1, 1])


def test_sequences_come_from_all_of_a_long_chat(templated):
    tokenizer = templated()
    chat = [turn(("user", "assistant")[n % 2], f"#{n}# {words(12, n)}") for n in range(200)]
    text = " ".join(map(tokenizer.decode, cut_sequences(read_domains([chat]), tokenizer, 24, 64, 0).tokens))
    assert {int(number) // 50 for number in text.split("#") if number.isdecimal()} == {0, 1, 2, 3}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("shared", "own"), [(600, 30), (30, 5)])
def test_the_parts_share_nothing_under_a_shared_system_prompt(templated, shared, own):
    prompt = words(shared, 0)
    chats = [
        [system(f"For {n**3}: {prompt}"), user(words(own, n)), assistant(words(own, 1000 + n))] for n in range(1, 200)
    ]
    tokenizer = templated()
    splits = split_text(read_domains(chats), tokenizer, 16, 128, 0)
    runs = {
        split: {tuple(row[i : i + 48]) for row in sequences.tokens.tolist() for i in range(80)}
        for split, sequences in splits.items()
    }
    assert sum(map(len, runs.values())) == len(set.union(*runs.values()))
    assert "assistant:" in " ".join(map(tokenizer.decode, splits["test"].tokens))
    seen = " ".join(map(tokenizer.decode, splits["calibration"].tokens))
    assert any(prompt[start : start + 60] in seen for start in range(0, len(prompt) - 60, 30))


def test_text_that_repeats_is_noted_and_copies_are_refused(templated):
    alike = [[user(f"{words(40, 0)} {n}"), assistant("A")] for n in range(20)]
    with pytest.warns(wb.WorkbenchWarning, match="will flatter"):
        splits = split_text(read_domains(alike), templated(), 4, 128, 0)
    assert len({row.tobytes() for sequences in splits.values() for row in sequences.tokens}) == 12
    with pytest.raises(wb.WorkbenchError, match=r"fills \d different sequences of 128 tokens, and 12 are needed"):
        split_text(read_domains("#" * 9000), templated(), 4, 128, 0)
