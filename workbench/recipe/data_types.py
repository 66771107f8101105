"""The values that `data_type` can have. A target converts one that it cannot hold, so a misspelt one must not pass."""

import difflib
import re

from workbench.errors import WorkbenchError
from workbench.schemes.block_types import TYPES
from workbench.targets.gguf.types import scheme_of
from workbench.targets.layer_map import LayerMap

_WRITTEN = ("int", "fp", "fp_static", "nv_fp", *TYPES)
# AutoRound and compressed-tensors join these words into the names of theirs, such as `int_sym_dq` and `mx_fp4`.
_NUMBER = r"(u?int|b?float|[bn]f|fp|nvfp|mxfp)\d*"
_VARIANT = r"mx|nv|block|static|a?sym|dq|opt|rtn|rceil|e\dm\d|v2|gptq|neuqi|gaudi3|with|global|unit|scale|gs|zp|to"
_JOINED = re.compile(rf"(({_VARIANT})_)*{_NUMBER}(_({_VARIANT}|{_NUMBER}))*")


def require_data_types(layer_map: LayerMap, origin: object) -> None:
    for name in sorted({scheme.data_type for scheme in (layer_map.default, *layer_map.entries.values())}):
        if not (_JOINED.fullmatch(name) or scheme_of(name)):
            nearest = difflib.get_close_matches(name, _WRITTEN, 1)
            raise WorkbenchError(
                f"{origin} has the unknown data_type {name!r}. Use {', '.join(_WRITTEN[:4])} or a GGUF type such as "
                f"q4_k.{f' Did you mean {nearest[0]}?' if nearest else ''}"
            )
