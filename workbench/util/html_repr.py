"""HtmlRepr display for results, without importing the display code until a notebook asks."""


class HtmlRepr:
    def _repr_html_(self) -> str:
        from workbench.display.html import render

        return render(self)
