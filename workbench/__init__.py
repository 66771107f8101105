"""Measure, search, write and prove mixed-precision quantizations of language models.

The names below are the public interface. Each is imported on first use, so that `import workbench` is instant.
"""

from importlib import import_module
from typing import Any

from workbench.util.console import HtmlRepr as _HtmlRepr

_HOMES = {
    "inspect": "searching.inspection",
    "analyze": "sensitivity.analysis",
    "search": "searching.search",
    "frontier": "searching.frontier",
    "simulate": "evaluation.simulation",
    "quantize": "writer.quantization",
    "evaluate": "evaluation.evaluate",
    "compare": "evaluation.compare",
    "check": "evaluation.checking",
    "run": "pipeline",
    "explore": "display.explorer.opening",
    "model_card": "display.card.writing",
    "publish": "publishing",
    "Sensitivity": "sensitivity.table",
    "CustomScheme": "schemes.custom",
    "Recipe": "recipe.recipe",
    "Report": "evaluation.report",
    "Family": "evaluation.family",
    "Comparison": "evaluation.comparison",
    "WorkbenchError": "errors",
    "WorkbenchWarning": "errors",
}
_MODULES = {"plots": "display.plots"}
__all__ = [*_HOMES, *_MODULES]


def _render(result: object) -> str:
    from workbench.display.html import render

    return render(result)


_HtmlRepr.renderer = _render


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"workbench.{_MODULES[name]}")
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(f"workbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
