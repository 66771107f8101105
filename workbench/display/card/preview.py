"""The card as a notebook shows it: rendered, with its pictures inside."""

from collections.abc import Mapping, Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token

from workbench.display.markup import Html, image, tag, text


def preview(card: str, pictures: Mapping[str, bytes]) -> Html:
    """`card` is the Markdown without its metadata."""

    def words(_: object, tokens: Sequence[Token], at: int, *__: object) -> str:
        return text(tokens[at].content)

    def picture(_: object, tokens: Sequence[Token], at: int, *__: object) -> str:
        return image(pictures[str(tokens[at].attrs["src"])], tokens[at].content)

    renderer = MarkdownIt("commonmark", {"html": False}).enable("table")
    renderer.add_render_rule("text", words)
    renderer.add_render_rule("image", picture)
    return tag("div", Html(renderer.render(card)), class_="wb-card")
