"""Markdown in which users' text stays text."""

import re
from collections.abc import Mapping, Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token

from workbench.display import markup
from workbench.display.markup import Html, image, tag
from workbench.util.console import Table


def text(value: object) -> str:
    """Character references, since not every renderer heeds a backslash before `$` or `<`."""
    line = " ".join(str(value).split())
    # An underscore inside a word, as in q_proj, is no emphasis.
    return re.sub(r"[\\`*\[\]<>&|$~#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", lambda found: f"&#{ord(found[0])};", line)


def code(source: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", source))])
    return f"{fence}{language}\n{source}\n{fence}"


def folded(summary: str, parts: Sequence[str]) -> list[str]:
    """Return the parts as detail that opens on a click."""
    return [f"<details>\n<summary>{text(summary)}</summary>", *parts, "</details>"]


def table(found: Table, bold: str | None = None, links: Mapping[str, str] | None = None) -> str:
    """Render a table. The row that begins with `bold` stands out.

    `links` are addresses for first cells, and must need no escaping.
    """

    def cell(value: str) -> str:
        # Our own intervals keep their brackets, so that the file reads well as plain text.
        return value if re.fullmatch(r"[\w .%+-]+ \[[\w .,%+-]+\]", value) and "_" not in value else text(value)

    lines = [
        [cell(name) for name in found.header],
        [":--" if i in found.words else "--:" for i in range(len(found.header))],
    ]
    for name, *rest in ([*map(str, row)] for row in found.rows):
        cells = [f"[{text(name)}]({links[name]})" if links and name in links else cell(name), *map(cell, rest)]
        lines.append([f"**{own}**" if own and name == bold else own for own in cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def preview(card: str, images: Mapping[str, bytes]) -> Html:
    """Render a card's Markdown, without its metadata, for a notebook. The images are embedded."""

    def words(_: object, tokens: Sequence[Token], at: int, *__: object) -> str:
        return markup.text(tokens[at].content)

    def embedded(_: object, tokens: Sequence[Token], at: int, *__: object) -> str:
        return image(images[str(tokens[at].attrs["src"])], tokens[at].content)

    def fold(_: object, tokens: Sequence[Token], at: int, *__: object) -> str:
        """All HTML blocks are our own folds and comments, since `text` lets no `<` through."""
        return tokens[at].content if re.match("</?details>", tokens[at].content) else ""

    renderer = MarkdownIt("commonmark").enable("table").disable("html_inline")
    renderer.add_render_rule("html_block", fold)
    renderer.add_render_rule("text", words)
    renderer.add_render_rule("image", embedded)
    return tag("div", Html(renderer.render(card)), class_="wb-card")
