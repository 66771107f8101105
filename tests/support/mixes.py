"""Recipes that use a target's whole menu, and a judge of compressed-tensors checkpoints."""

import itertools

import torch

import workbench as wb
from tests.support import real_loader, tiny
from workbench.checkpoint.opening import open_source
from workbench.recipe.fitting import fit
from workbench.targets import target_named
from workbench.targets.layer_map import LayerMap


def every_scheme(model, target, schemes=None, experts=None, capability=8.0):
    """Deals `schemes` out to the searched modules in turn. `experts` is one scheme for all of those."""
    layout, target = open_source(model).layout, target_named(target).with_capability(capability)
    deck = itertools.cycle(schemes or target.rules.menu(target.rules.widths, target.rules.group_sizes))
    requested = {}
    for layers in target.rules.decisions(layout).values():
        if target.rules.searches(layers[0]):
            scheme = (layers[0].container and experts) or next(deck)
            requested |= {layer.name: scheme for layer in layers}
    layer_map = LayerMap.explicit(layout, fit(requested, layout, target).assignment)
    return wb.Recipe(layer_map, target.name).changed(capability=capability)


@torch.no_grad()
def errors_in_transformers(source, checkpoint):
    """How far the loaded model's logits are from those of our weights, and from the source's."""
    import transformers

    sees = "vision_config" in tiny.config_of(checkpoint)
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model, complaints = auto.from_pretrained(checkpoint, device_map="cpu", output_loading_info=True)
    assert not any(complaints.values()), complaints
    model(input_ids=real_loader.TOKENS[:, :1])  # The first pass unpacks the weights, to bfloat16.
    logits = torch.nn.Module.float(model)(input_ids=real_loader.TOKENS).logits
    original, expected = real_loader.expected_logits(source, checkpoint)
    return [float((logits - other).norm() / other.norm()) for other in (expected, original)]
