"""Calibration text for a model that is too large to write its own. benchmarks/make_built_in_text.py made it."""

from pathlib import Path
from typing import Any

from workbench.text.documents import Domain, read_domains
from workbench.util.files import parse_json_values, read_text

_FILE = Path(__file__).with_name("built_in.jsonl")


def built_in_domains(tokenizer: Any) -> list[Domain]:
    """For a model without a chat template, a conversation is its turns in a row."""
    rows: dict[str, list[Any]] = {}
    for row in parse_json_values(read_text(_FILE), _FILE):
        domain = row.pop("domain")
        if "messages" in row and not getattr(tokenizer, "chat_template", None):
            row = {"text": "\n\n".join(turn["content"] for turn in row["messages"])}
        rows.setdefault(domain, []).append(row)
    return [domain._replace(built_in=True) for domain in read_domains(rows)]
