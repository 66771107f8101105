"""Fixed rules that need no measurement."""

from workbench.schemes.scheme import Scheme
from workbench.targets.layer_map import LayerMap

PRESETS = {
    "w4a16": LayerMap(Scheme(4, 128)),
    "w8a16": LayerMap(Scheme(8, 128)),
    # AutoRound's rule: routed experts at 4 bits, other Linears at 8. A dense model comes out all 8-bit.
    "w4a16_mixed": LayerMap(Scheme(8, 128), {"experts.*": Scheme(4, 128)}),
}
