"""What a card tells first: which file to take, the memory that it needs, and how to prompt it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from workbench.checkpoint.attention import cache_bytes
from workbench.checkpoint.repository import RECIPE_FILE
from workbench.display.card import markdown
from workbench.display.card.markdown import text
from workbench.errors import WorkbenchError
from workbench.evaluation.family import Family
from workbench.evaluation.report import Report
from workbench.model.machine import DEFAULT_CONTEXT
from workbench.targets.gguf.files import read_header
from workbench.targets.gguf.names import MMPROJ, find_gguf
from workbench.targets.gguf.tokenizing import Vocabulary
from workbench.text.templates import Template
from workbench.text.turns import Chat
from workbench.util.console import Table, nats, size_text
from workbench.util.files import read_json_object

CLOSE_KL = 0.03  # About what Q4_K_M, the usual choice, has on models of 8 billion weights.


class Download(NamedTuple):
    """The names of a checkpoint's files in a repository."""

    file: str = ""  # The GGUF file, or its first part.
    tag: str | None = None  # What selects it in `-hf REPO:TAG`.
    recipe: str = RECIPE_FILE


def recommended(reports: Mapping[str, Report]) -> str:
    """Return the smallest that is close to the source, or else the closest."""
    if close := [name for name, report in reports.items() if report.kl <= CLOSE_KL]:
        return min(close, key=lambda name: reports[name].results[0].bytes)
    return min(reports, key=lambda name: reports[name].kl)


def choosing(family: Family, own: str, links: Mapping[str, str]) -> list[str]:
    """`own` is the member that the card is about. The advice is among those of its format."""
    report, rows, has_several = family.reports[own], [], len(family.reports) > 1
    alike = {name: x for name, x in family.reports.items() if x.recipe.target == report.recipe.target}
    has_formats = len(alike) < len(family.reports)
    context = min(DEFAULT_CONTEXT, report.layout.count("max_position_embeddings") or DEFAULT_CONTEXT)
    for row in family.rows():
        member = family.reports[row["name"]]
        projector = sum(file.stat().st_size for file in member.checkpoint.glob(MMPROJ))
        memory = row["bytes"] + projector + sum(cache_bytes(member.layout, context))
        runtimes = [family.runtimes_of(row["name"])] * has_formats
        figures = size_text(row["bytes"]), size_text(memory), nats(row["kl"]), f"{row['top1']:.1%}"
        rows.append((row["name"], *runtimes, *figures, *[row["advice"]] * has_several))
    header = ("file", *["for"] * has_formats, "size", "memory", "KL", "same top token", *["what you get"] * has_several)
    words = [place for place, name in enumerate(header) if name in ("file", "for", "what you get")]
    parts = ["## Which file should I pick?" if has_several else "## Size and memory"]
    if len(alike) > 1:
        best = recommended(alike)
        reason = (
            f"the smallest with a KL under {CLOSE_KL}" if alike[best].kl <= CLOSE_KL else "the closest to the source"
        )
        parts.append(
            f"Start with **{text(best)}**{' in this format' * has_formats}: it is {reason}. If it leaves no room for "
            "your context, take the largest file that does."
        )
    return [
        *parts,
        markdown.table(Table(header, rows, words), bold=own if has_several else None, links=links),
        "KL is the measured distance from the source, and lower is closer. Memory is worked out as the weights and a "
        f"16-bit KV cache of {context:,} tokens; the runtime's own buffers come on top.",
    ]


def prompt_format(checkpoint: Path) -> list[str]:
    """Return the section that shows what the checkpoint's chat template makes of a question."""
    if not (stored := _StoredTemplate.of(checkpoint)).chat_template:
        return ["## Prompt format", "It comes with no chat template, so give it plain text to continue."]
    turns = [{"role": "system", "content": "{system_prompt}"}, {"role": "user", "content": "{prompt}"}]
    words = "The runtimes above apply the model's own chat template."
    for chat in (turns, turns[1:]):  # Some templates take no system prompt.
        with suppress(WorkbenchError):
            shown = Template(stored).render(Chat(chat), reply_next=True).text
            return ["## Prompt format", f"{words} It gives:", markdown.code(shown.rstrip("\n"), "text")]
    return ["## Prompt format", words]


class _StoredTemplate(NamedTuple):
    """As much of a tokenizer as a `Template` needs, read without running any code of the model's."""

    chat_template: str
    tokens: Mapping[str, str]  # Such as bos_token.

    @classmethod
    def of(cls, checkpoint: Path) -> "_StoredTemplate":
        if file := find_gguf(checkpoint):
            words = Vocabulary.of(read_header(file).fields)
            return cls(words.chat_template, {f"{role}_token": words.tokens[n] for role, n in words.stated_ids.items()})
        files = (checkpoint / name for name in ("chat_template.json", "tokenizer_config.json"))
        settings = {key: value for file in files if file.is_file() for key, value in read_json_object(file).items()}
        if (file := checkpoint / "chat_template.jinja").is_file():
            settings["chat_template"] = file.read_text(encoding="utf-8", errors="replace")
        if isinstance(template := settings.get("chat_template") or "", list):
            template = next((own["template"] for own in template if own["name"] == "default"), "")
        tokens = {key: own for key, own in settings.items() if key.endswith("_token") and own}
        return cls(template, {key: own["content"] if isinstance(own, dict) else own for key, own in tokens.items()})

    def apply_chat_template(self, turns: list[Any], tokenize: bool, **options: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        rendered, _ = render_jinja_template([turns], **{**self.tokens, "chat_template": self.chat_template, **options})
        return str(rendered[0])
