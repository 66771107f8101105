"""A tensor-type file for llama.cpp's `llama-quantize`, which does the rounding and writes the weights."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.checkpoint.layout import Absmax, Layer, Layout
from workbench.checkpoint.recognise import is_tower, kind_of, role_of
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets.codec import ByteCosts
from workbench.targets.config_format import ConfigFormat, schemes_by_key
from workbench.targets.findings import Finding, findings_by
from workbench.targets.layer_map import OWN_MATCHING, LayerMap, Patterns, Resolution, Unmatched
from workbench.targets.rules import SchemeRules
from workbench.targets.target import Target
from workbench.util.names import brief, regex_matcher

if TYPE_CHECKING:
    from workbench.schemes.grids import Grid


class BlockType(NamedTuple):
    scheme: Scheme  # With the size of the sub-blocks that have their own scale.
    weights: int  # In a block.
    bytes: int


TYPES = {
    name: BlockType(Scheme(int(name[1]), group, name, symmetric), weights, size)
    for name, group, symmetric, weights, size in (
        ("q2_k", 16, False, 256, 84),
        ("q3_k", 16, True, 256, 110),
        ("q4_k", 32, False, 256, 144),
        ("q4_0", 32, True, 32, 18),
        ("q4_1", 32, False, 32, 20),
        ("q5_k", 32, False, 256, 176),
        ("q5_0", 32, True, 32, 22),
        ("q5_1", 32, False, 32, 24),
        ("q6_k", 16, True, 256, 210),
        ("q8_0", 32, True, 32, 34),
    )
}
BASE_TYPE = "q8_0"  # With F16 as the base type, or with --pure, llama-quantize ignores the file.
TYPES_KEY = "tensor_types"  # Under which `parse` hands the text of a type file to `read`.

_BY_ROLE = {
    **{role: f"attn_{role}" for role in ("q", "k", "v", "qkv", "q_a", "q_b")},
    **{"o": "attn_output", "kv_a": "attn_kv_a_mqa", "kv_b": "attn_kv_b", "gate_up": "ffn_up"},
    **{role: f"ffn_{role}" for role in ("gate", "up", "down")},
    **{f"expert_{role}": f"ffn_{role}_exps" for role in ("gate", "up", "down")},
    **{f"shared_{role}": f"ffn_{role}_shexp" for role in ("gate", "up", "down")},
}
_LINEAR_ATTENTION = {
    **{"in_proj_qkv": "attn_qkv", "in_proj_z": "attn_gate", "out_proj": "ssm_out"},
    **{"in_proj_a": "ssm_alpha", "in_proj_b": "ssm_beta"},
}
_OUTSIDE = {"embedding": "token_embd", "head": "output"}
_BLOCK_NUMBER = re.compile(r"\.(\d+)\.")
# The header's share, which a layout cannot give exactly. A token has its text, its type and about one merge.
_TENSOR_BYTES, _TOKEN_BYTES, _SETTINGS_BYTES = 64, 40, 4096


def gguf_name(module: str) -> str | None:
    """None for a module that llama-quantize leaves alone, or whose name we do not know."""
    block = _BLOCK_NUMBER.search(module)
    kind = kind_of(module, in_block=block is not None)
    if block is None or kind not in ("linear", "expert"):
        return f"{_OUTSIDE[kind]}.weight" if kind in _OUTSIDE else None
    parent, leaf = module.split(".")[-2:]
    name = _LINEAR_ATTENTION.get(leaf) if parent == "linear_attn" else _BY_ROLE.get(role_of(module))
    return name and f"blk.{block[1]}.{name}.weight"


class GgufRules(SchemeRules):
    name = "gguf"
    widths = (2, 3, 4, 5, 6, 8)
    group_sizes = (16, 32)
    fuses = False
    default_bits = (3, 4, 5, 6, 8, 16)

    def schemes(self, bits: int, group_sizes: Sequence[int]) -> list[Scheme]:
        """Each type has its own block size, so `group_sizes` has no say."""
        return [block.scheme for block in TYPES.values() if block.scheme.bits == bits]

    def searches(self, layer: Layer) -> bool:
        return layer.in_decoder or layer.role in _OUTSIDE

    def why_model_unsupported(self, layout: Layout) -> str | None:
        unknown = [layer.name for layer in layout.layers if self.searches(layer) and not gguf_name(layer.name)]
        if unknown:
            return f"The GGUF names of {brief(unknown)} are not known. Use another target."
        return super().why_model_unsupported(layout)

    def why_not_written(self, layer: Layer, scheme: Scheme) -> str | None:
        if not self.searches(layer):
            return "llama-quantize takes only the text decoder's Linears and embeddings"
        if layer.role == "kv_b":
            return "the converter splits and transposes kv_b_proj"
        return None

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        block = TYPES.get(scheme.data_type)
        if block and layer.columns % block.weights:
            return f"width {layer.columns} is no multiple of the {block.weights} weights in a {scheme.data_type} block"
        return None

    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        """For pricing. It leaves out how k-quants search for their scales and then round them."""
        from workbench.schemes.grids import AffineGrid, SymmetricGrid

        return SymmetricGrid(scheme) if scheme.sym else AffineGrid(scheme)


class GgufConfig(ConfigFormat):
    def usage(self, file: str) -> str:
        command = f"llama-quantize --tensor-type-file {shlex.quote(file)} model-16bit.gguf model-mixed.gguf"
        return f"Convert the model with llama.cpp's convert_hf_to_gguf.py, then run:\n  {command} {BASE_TYPE.upper()}"

    def parse(self, text: str) -> dict[str, Any] | None:
        opening = text.split(maxsplit=1)
        return {TYPES_KEY: text} if opening and re.fullmatch(r"[^={\"][^=]*=\w+", opening[0]) else None

    def recognises(self, data: Mapping[str, Any]) -> bool:
        return isinstance(data.get(TYPES_KEY), str)

    def read(self, data: Mapping[str, Any], origin: object) -> LayerMap:
        """A type file does not say what its base type is. We take the one in our own command."""
        known = {name: block.scheme for name, block in TYPES.items()} | {"f16": FULL, "bf16": FULL}
        entries: dict[str, Scheme] = {}
        for item in data[TYPES_KEY].split():
            pattern, _, name = item.lower().partition("=")  # llama-quantize lowers the pattern too.
            if name not in known:
                raise WorkbenchError(f"{origin}: cannot read {item!r}. Write REGEX=TYPE, with {', '.join(known)}.")
            entries.setdefault(pattern, known[name])
        return LayerMap(TYPES[BASE_TYPE].scheme, entries, (), self.rules.name)

    def resolve(self, layer_map: LayerMap, layout: Layout) -> Resolution:
        """Every key is an unanchored regex over GGUF's names, and the first match wins."""
        patterns = Patterns(layer_map.entries, regex_matcher)
        names = {layer.name: gguf_name(layer.name) for layer in layout.layers if self.rules.searches(layer)}
        keys = {name: patterns.first_key(name) for name in set(names.values()) if name}
        used = set(keys.values())
        idle = [key for key in layer_map.entries if key not in used]
        schemes = {name: layer_map.entries[key] if key else layer_map.default for name, key in keys.items()}
        found = {layer.name: schemes.get(names.get(layer.name) or "", FULL) for layer in layout.layers}
        notes = [f"Patterns that decide no tensor are ignored: {brief(idle)}."] if idle else []
        return Resolution(found, Unmatched(notes))

    def export(self, layer_map: LayerMap) -> str:
        """One anchored pattern a tensor, so that the base type decides nothing."""
        entries = dict(layer_map.entries)
        if layer_map.matching == OWN_MATCHING:
            names = {gguf_name(module): scheme for module, scheme in layer_map.by_module().items()}
            # The converter splits kv_b_proj into two more tensors.
            entries = {f"^{re.escape(n)}$".replace("attn_kv_b", "attn_(kv|k|v)_b"): s for n, s in names.items() if n}
        return "".join(f"{key}={scheme.data_type if scheme.quantized else 'f16'}\n" for key, scheme in entries.items())

    def config_findings(self, layer_map: LayerMap, layout: Layout | None) -> list[Finding]:
        unheld = {
            key: f"{s.label} is no GGUF type" for key, s in schemes_by_key(layer_map).items() if not self.rules.holds(s)
        }
        return findings_by("error", unheld, "Convert it with `workbench export --model`.")


class GgufSizes(ByteCosts):
    def layer_bytes(self, layer: Layer, scheme: Scheme, layout: Layout) -> tuple[int, int]:
        if layer.kind in ("tower", "extra"):  # Towers go to a file of their own.
            return 0, 0
        if layer.kind == "router":
            data = 4 * layer.weights
        elif scheme.quantized:
            data = layer.weights // TYPES[scheme.data_type].weights * TYPES[scheme.data_type].bytes
        else:
            data = 2 * layer.weights
        return data, 0 if layer.expert else _TENSOR_BYTES

    def fixed_bytes(self, layout: Layout) -> int:
        """Norms and biases are float32 here, and the tokenizer is inside the file."""
        kept = [t for t in layout.others if not is_tower(t.name) and not layout.is_extra(layout.full_name(t.name))]
        tokens = max((layer.rows for layer in layout.layers if layer.kind == "embedding"), default=0)
        tensors = sum(tensor._replace(dtype="F32").nbytes + _TENSOR_BYTES for tensor in kept)
        return tensors + _TOKEN_BYTES * tokens + _SETTINGS_BYTES


GGUF = Target(GgufRules(), GgufConfig(GgufRules()), GgufSizes())
