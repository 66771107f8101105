"""How results reach their notebook display, which lies above them and is imported only when it is asked for."""

from collections.abc import Callable
from typing import ClassVar


class HtmlRepr:
    renderer: ClassVar[Callable[[object], str]]  # The package sets it when it is imported.

    def _repr_html_(self) -> str:
        return HtmlRepr.renderer(self)


def html_document(result: object) -> str:
    """Return a result's display as a page of its own."""
    head = '<meta charset="utf-8"><meta name="color-scheme" content="light dark"><title>workbench</title>'
    body = f'<body style="font-family:sans-serif;margin:2em">{HtmlRepr.renderer(result)}</body>'
    return f'<!doctype html>\n<html lang="en">{head}{body}</html>\n'
