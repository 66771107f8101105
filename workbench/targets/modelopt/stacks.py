"""Inkling's routed experts. vLLM reads them only as they are published: in two stacks, with gate and up by turns."""

from collections.abc import Mapping, Sequence

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.recognise import MAX_EXPERTS
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import Scheme
from workbench.targets import vllm
from workbench.targets.container import TensorSpec

# In place of an input scale, a stack holds the largest input: the scale times the largest values of E4M3 and E2M1.
LARGEST_INPUT = 448 * 6
_PROJECTIONS = {"w13_weight": ("gate_proj", "up_proj"), "w2_weight": ("down_proj",)}
_ENDINGS = tuple(f".experts.{leaf}" for leaf in _PROJECTIONS)
_SUFFIXES = {"weight": "", "weight_scale": ".scale", "weight_scale_2": ".scale2", "input_scale": ".input_amax"}


def is_stacked(layer: Layer) -> bool:
    return layer.stack_row is not None and layer.tensor.endswith(_ENDINGS)


def name_of(layer: Layer, leaf: str) -> str:
    """The tensor that holds what a plain Linear has under `leaf`."""
    return layer.tensor + _SUFFIXES[leaf] if is_stacked(layer) else f"{layer.name}.{leaf}"


def stacked(specs: Sequence[TensorSpec], layer: Layer, layout: Layout) -> list[TensorSpec]:
    """The places in the stacks for the specs of a plain Linear."""
    assert layer.container is not None
    projections = _PROJECTIONS[layer.tensor.rpartition(".")[2]]
    return [
        spec._replace(
            name=name_of(layer, spec.name.rpartition(".")[2]),
            shape=spec.shape or (1,),
            slot=layer.expert or 0,
            slots=(layout.fused[layer.container][-1].expert or 0) + 1,
            turn=projections.index(layer.name.rpartition(".")[2]),
            turns=len(projections),
        )
        for spec in specs
    ]


def is_part(name: str) -> bool:
    """Whether a tensor is a stack's scale, or its note of the shape."""
    return name.rpartition(".")[0].endswith(_ENDINGS)


def is_packed(tensor: TensorInfo) -> bool:
    return tensor.name.endswith(_ENDINGS) and tensor.dtype == "U8" and len(tensor.shape) == 3


def unpacked(stack: TensorInfo, tensors: Mapping[str, TensorInfo]) -> tuple[TensorInfo, dict[str, Scheme]]:
    """The 16-bit stack, and the scheme of each layer in it."""
    experts, rows, pairs = stack.shape
    if experts > MAX_EXPERTS or stack.name + _SUFFIXES["weight_scale_2"] not in tensors:
        raise WorkbenchError(f"{stack.name} has too many experts, or lacks its scale2. Write it again.")
    scales = tensors.get(stack.name + _SUFFIXES["weight_scale"])
    scheme = Scheme(4, vllm.stored_group(2 * pairs, scales and scales._replace(shape=scales.shape[1:]), stack.name))
    container, _, leaf = stack.name.rpartition(".")
    names = (f"{container}.{expert}.{projection}" for expert in range(experts) for projection in _PROJECTIONS[leaf])
    return TensorInfo(stack.name, "BF16", (experts, rows, 2 * pairs)), dict.fromkeys(names, scheme)
