"""Small HTML parts. Every value passes through `text`, unless it is already `Html`."""

import base64
import html
import re
from collections.abc import Sequence

from workbench.util.console import Table

MAX_ROWS = 40
_EXPONENT = re.compile(r"\b\d(\.\d+)?e-\d\d\b")  # Browsers would break the line at its minus sign.
_SHORT = 28  # Characters of a cell that is never broken, so that the long ones give way.

# Colours come from the page's own text colour, so that any theme suits.
STYLE = """<style>
.wb{--wb-rule:rgba(128,128,128,.28);font-size:13px;line-height:1.45;max-width:980px}
.wb .wb-title{font-size:15px;overflow-wrap:anywhere}
.wb .wb-note{opacity:.75;margin:2px 0}
.wb .wb-figures{display:flex;flex-wrap:wrap;gap:4px 28px;margin:6px 0}
.wb .wb-figures b{display:block;font-size:18px;font-weight:600;line-height:1.25;font-variant-numeric:tabular-nums}
.wb .wb-figures small{font-size:12px;opacity:.75}
.wb.wb table{border-collapse:collapse;margin:6px 0;font-size:12px;table-layout:auto;font-variant-numeric:tabular-nums}
.wb.wb.wb tr{background:none}
.wb.wb td,.wb.wb th{padding:3px 14px 3px 0;text-align:right;border-bottom:1px solid var(--wb-rule);max-width:none}
.wb.wb .wb-left{text-align:left;overflow-wrap:anywhere}
.wb.wb .wb-short{white-space:nowrap}
.wb.wb .wb-map td{width:24px;height:17px;padding:0;border:1px solid var(--jp-layout-color0,transparent)}
.wb.wb .wb-map th{padding:0 6px 0 0;border:0;font-weight:400;white-space:nowrap}
.wb .wb-card{max-width:720px;margin-top:8px;padding:4px 20px 12px;border:1px solid var(--wb-rule);border-radius:6px}
.wb .wb-card table{margin-bottom:14px}
.wb.wb.wb .wb-card pre{margin:0 0 12px;padding:8px 10px;overflow-x:auto;background:rgba(128,128,128,.12)}
.wb.wb.wb .wb-card pre code{background:none}
.wb img{max-width:100%}
.wb summary{cursor:pointer;padding:2px 0}
</style>"""


class Html(str):
    """Markup that is already safe."""


def text(value: object) -> Html:
    if isinstance(value, Html):
        return value
    if isinstance(value, Table):
        return table(value)
    # MathJax pairs delimiters only within one run of text, and not every front end heeds the ignore classes.
    escaped = html.escape(str(value))
    escaped = escaped.replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")
    return Html(_EXPONENT.sub(r'<span style="white-space:nowrap">\g<0></span>', escaped))


def tag(name: str, *children: object, **attributes: object) -> Html:
    shown = "".join(f' {key.rstrip("_")}="{html.escape(str(value))}"' for key, value in attributes.items() if value)
    return Html(f"<{name}{shown}>" + ("" if name == "img" else f"{''.join(map(text, children))}</{name}>"))


def page(title: str, *parts: object) -> Html:
    heading = tag("div", tag("strong", title), class_="wb-title")
    return Html(STYLE + tag("div", heading, *parts, class_="wb tex2jax_ignore mathjax_ignore"))


def note(words: object) -> Html:
    return tag("div", words, class_="wb-note")


def figures(*pairs: tuple[object, str]) -> Html:
    """Headline numbers, each with its unit or meaning."""
    items = (tag("div", tag("b", value), " ", tag("small", meaning)) for value, meaning in pairs)
    return tag("div", *items, class_="wb-figures")


def table(found: Table, most: int | None = MAX_ROWS) -> Html:
    """Render the first `most` rows of a table. One without rows gives nothing."""

    def line(kind: str, cells: Sequence[object]) -> Html:
        return tag("tr", *(tag(kind, cell, class_=styles(kind, i, cell)) for i, cell in enumerate(cells)))

    def styles(kind: str, column: int, cell: object) -> str:
        short = len(str(cell)) <= (_SHORT if kind == "td" else _SHORT // 3)
        return " ".join(["wb-left"] * (column in found.words) + ["wb-short"] * short)

    if not found.rows:
        return Html()
    shown = found.rows[:most]
    head, body = tag("thead", line("th", found.header)), tag("tbody", *(line("td", row) for row in shown))
    return Html(
        tag("table", head, body) + (note(f"and {more:,} more") if (more := len(found.rows) - len(shown)) else "")
    )


def image(png: bytes, meaning: str) -> Html:
    return tag("img", src=f"data:image/png;base64,{base64.b64encode(png).decode()}", alt=meaning, width=720)


def folded(summary: str, *parts: object) -> Html:
    return tag("details", tag("summary", summary), *parts) if any(parts) else Html()
