"""The card as a notebook shows it: rendered, with its pictures inside."""

import base64
from collections.abc import Mapping, Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token

from workbench.display.markup import Html, tag, text


def preview(card: str, pictures: Mapping[str, bytes]) -> Html:
    """`card` is the Markdown without its metadata."""

    def words(_: object, tokens: Sequence[Token], at: int, *__: object) -> str:
        return text(tokens[at].content)

    def image(_: object, tokens: Sequence[Token], at: int, *__: object) -> str:
        data = base64.b64encode(pictures[str(tokens[at].attrs["src"])]).decode()
        return tag("img", src=f"data:image/png;base64,{data}", alt=tokens[at].content, width=720)

    renderer = MarkdownIt("commonmark", {"html": False}).enable("table")
    renderer.add_render_rule("text", words)
    renderer.add_render_rule("image", image)
    return tag("div", Html(renderer.render(card)), class_="wb-card")
