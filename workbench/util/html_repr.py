"""HtmlRepr display for results, without importing the display code until a notebook asks."""


class HtmlRepr:
    def _repr_html_(self) -> str:
        from workbench.display.html import render

        return render(self)


def html_document(result: object) -> str:
    """As a file of its own."""
    from workbench.display.html import render

    head = '<meta charset="utf-8"><meta name="color-scheme" content="light dark"><title>workbench</title>'
    body = f'<body style="font-family:sans-serif;margin:2em">{render(result)}</body>'
    return f'<!doctype html>\n<html lang="en">{head}{body}</html>\n'
