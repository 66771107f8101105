"""Recipes that use a target's whole menu, without an analysis."""

import itertools

import workbench as wb
from workbench.recipe.fitting import fit
from workbench.targets import target_named
from workbench.targets.layer_map import LayerMap


def every_scheme(model, target, schemes=None, experts=None):
    """Deals `schemes` out to the searched modules in turn. `experts` is one scheme for all of those."""
    layout, target = wb.inspect(model).layout, target_named(target)
    deck = itertools.cycle(schemes or target.menu(target.widths, target.group_sizes))
    wishes = {}
    for layers in target.decisions(layout).values():
        if target.searches(layers[0]):
            scheme = (layers[0].container and experts) or next(deck)
            wishes |= {layer.name: scheme for layer in layers}
    return wb.Recipe(LayerMap.explicit(layout, fit(wishes, layout, target).assignment), target.name)
