"""Bringing an analysis up to the menu of a search."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import WorkbenchError, warn
from workbench.model.model import Model
from workbench.schemes.roundings import GPTQ, RTN, rounding_named
from workbench.schemes.scheme import Assignment, Scheme
from workbench.searching.space import Space
from workbench.sensitivity.table import Sensitivity
from workbench.targets import target_named

DEFAULT_ROUNDING = GPTQ.name


def rounding_for(asked: str | None, sensitivity: Sensitivity) -> str:
    """The rounding whose costs the search goes by."""
    rounding = rounding_named(asked or DEFAULT_ROUNDING)
    if sensitivity.statistics.data_free:
        if asked and rounding.needs_analysis:
            raise WorkbenchError("A data-free analysis serves the rtn rounding only. Analyze with text.")
        return rounding.name if asked else RTN.name
    return rounding.name


def sized_layout(model: Model | None, sensitivity: Sensitivity, target: str, base: Path | None) -> Layout:
    """The analysed layers, with what makes the target's sizes exact. Without that they are estimated, with a note."""
    chosen, cause, sensitivity = target_named(target), "The model is not at hand.", sensitivity.as_analysed
    if not chosen.codec.needs_origin:
        return sensitivity.layout
    try:
        if model:
            sensitivity.require_model(model)
            return model.layout_for(chosen, base, sensitivity.layout)
    except WorkbenchError as error:
        if base:
            raise
        cause = str(error)
    warn(f"The size of the {chosen.name} file is an estimate, which the written one may exceed. {cause}")
    return sensitivity.layout


def unpriced(sensitivity: Sensitivity, options: Mapping[Layer, Sequence[Scheme]]) -> list[Scheme]:
    """The schemes for which a layer's weights or inputs have no score yet."""
    missing = {scheme for schemes in sensitivity.unscored(options).values() for scheme in schemes}
    return sorted(missing | {scheme for scheme in _schemes_of(options) if sensitivity.lacks_inputs([scheme])})


def priced(model: Model, sensitivity: Sensitivity, space: Space, also: Assignment | None = None) -> Sensitivity:
    """With every option of `space`, and `also`, scored from the weights.

    If the user gave no model and the analysed one is not at hand, they are left to be estimated.
    """
    options, sensitivity = space.options(), sensitivity.matching(space.layout)
    for name, scheme in (also or {}).items():
        layer = space.layout.by_name[name]
        options[layer] = sorted({*options.get(layer, ()), scheme})
    if not (missing := unpriced(sensitivity, options)):
        return sensitivity
    try:
        sensitivity.require_model(model)
    except WorkbenchError as error:
        if not model.reference.implied:
            raise
        labels = ", ".join(scheme.label for scheme in missing)
        warn(f"The costs of {labels} are estimated from other schemes, as the weights are not at hand. {error}")
        return sensitivity

    from workbench.sensitivity.activations import price_inputs

    model = model.matching(space.layout)
    return price_inputs(model, sensitivity, _schemes_of(options)).scored(model, space.target, options)


def with_cache_prices(model: Model, sensitivity: Sensitivity) -> Sensitivity:
    """This takes one pass of the model."""
    if sensitivity.kv_cache:
        return sensitivity

    from workbench.sensitivity.cache_prices import price_cache

    sensitivity.require_model(model)
    return price_cache(model, sensitivity)


def _schemes_of(options: Mapping[Layer, Sequence[Scheme]]) -> set[Scheme]:
    lists = {id(schemes): schemes for schemes in options.values()}  # Tens of thousands of experts share a few.
    return {scheme for schemes in lists.values() for scheme in schemes}
