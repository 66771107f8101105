"""GGUF's map of types: a type file for `llama-quantize`, or the tensor table of a GGUF file."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.recognise import kind_of, role_of
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import FULL, TYPES, Assignment, Scheme
from workbench.targets.config_format import ConfigFormat, Importance, schemes_by_key
from workbench.targets.findings import Finding, findings_by
from workbench.targets.gguf.names import (
    BLOCK_NUMBER,
    HEAD,
    find_gguf,
    fused_name,
    gguf_name,
    scheme_of,
)
from workbench.targets.gguf.template import (
    layout_of_file,
    other_model,
    shapes_of_file,
    template_of,
)
from workbench.targets.layer_map import OWN_MATCHING, LayerMap, Patterns, Resolution, Unmatched
from workbench.util.names import brief, regex_matcher

if TYPE_CHECKING:
    pass


BASE_TYPE = "q8_0"  # With F16 as the base type, or with --pure, llama-quantize ignores the file.
TYPES_KEY = "tensor_types"  # Under which the text of a type file is handed to `read`.
_SHAPES_KEY = "gguf_shapes"
_ALL_OTHERS = ".*"
# By role, where the converter splits a layer into further tensors.
_SPLIT = {"kv_b": ("attn_kv_b", "attn_(kv|k|v)_b"), "shared_gate_up": ("ffn_gate_", "ffn_(gate|up)_")}


class GgufConfig(ConfigFormat):
    suffix = ".txt"
    imatrix_suffix = ".imatrix.gguf"

    def write_imatrix(self, path: Path, importance: Importance) -> None:
        from workbench.targets.gguf.imatrix import write_imatrix

        write_imatrix(path, importance)

    def layout_in(self, layer_map: LayerMap) -> Layout | None:
        return layout_of_file(layer_map.context.shapes)

    def usage(self, file: str, imatrix: str | None = None) -> str:
        options = ["--tensor-type-file", file, *(["--imatrix", imatrix] if imatrix else [])]
        command = shlex.join(["llama-quantize", *options, "model-16bit.gguf", "model-mixed.gguf", BASE_TYPE.upper()])
        return (
            "`workbench quantize` writes the GGUF file with less KL. To have llama.cpp round instead, convert the "
            f"model with its convert_hf_to_gguf.py, then run:\n  {command}"
        )

    def parse(self, text: str) -> dict[str, Any] | None:
        opening = text.split(maxsplit=1)
        return {TYPES_KEY: text} if opening and re.fullmatch(r"[^={\"][^=]*=\w+", opening[0]) else None

    def from_weights(self, place: Path) -> dict[str, Any] | None:
        if (path := find_gguf(place)) is None:
            return None
        from workbench.targets.gguf.files import GgufFiles

        files = GgufFiles(path)
        matrices = (tensor for tensor in files.listed.values() if tensor.type != "f32" and scheme_of(tensor.type))
        lines = [f"{_exactly(tensor.name)}={tensor.type}" for tensor in matrices]
        return {TYPES_KEY: "\n".join([*lines, f"{_ALL_OTHERS}=f16"]), _SHAPES_KEY: shapes_of_file(files)}

    def recognises(self, data: Mapping[str, Any]) -> bool:
        return isinstance(data.get(TYPES_KEY), str)

    def read(self, data: Mapping[str, Any], origin: object) -> LayerMap:
        """A type file does not say what its base type is. We take the one in our own command."""
        entries: dict[str, Scheme] = {}
        for item in data[TYPES_KEY].split():
            pattern, _, name = item.lower().partition("=")  # llama-quantize lowers the pattern too.
            if (scheme := scheme_of(name)) is None:
                known = ", ".join([*TYPES, "f16", "bf16"])
                raise WorkbenchError(f"{origin}: cannot read {item!r}. Write REGEX=TYPE, with {known}.")
            entries.setdefault(pattern, scheme)
        layer_map, shapes = LayerMap(TYPES[BASE_TYPE].scheme, entries, (), self.rules.name), data.get(_SHAPES_KEY)
        return layer_map.with_context(shapes=shapes) if isinstance(shapes, dict) else layer_map

    def resolve(self, layer_map: LayerMap, layout: Layout) -> Resolution:
        """Every key is an unanchored regex over GGUF's names, and the first match wins."""
        template, entries = template_of(layout), layer_map.entries
        patterns = Patterns(entries, regex_matcher)

        def key_of(tensor: str) -> str | None:
            # Whether a converter fused the experts, or split kv_b_proj, only the keys of its file can tell.
            others = (_exactly(name) for name in (fused_name(tensor), tensor.replace("_kv_b.", "_v_b.")))
            key = patterns.first_key(tensor)
            return key if key not in (None, _ALL_OTHERS) else next((other for other in others if other in entries), key)

        keys = {name: key_of(name) for name in template.first_layers if not template.tensors[name].wide}
        found = dict.fromkeys(layout.by_name, FULL)
        for layer, (part, *_) in template.parts.items():
            if part.tensor in keys:
                found[layer] = entries.get(keys[part.tensor] or "", layer_map.default)
        used = {*keys.values(), _ALL_OTHERS}
        used |= {key.replace("_v_b", "_k_b") for key in used if key}
        notes = []
        if layout.tied and _exactly(HEAD) in entries.keys() - used:
            used.add(_exactly(HEAD))
            notes.append(f"The head is tied to the embedding, so it takes that one's type, not that of {HEAD}.")
        if idle := [key for key in entries if key not in used]:
            notes.append(f"Patterns that decide no tensor are ignored: {brief(idle)}.")
        return Resolution(found, Unmatched(notes, other_model(layer_map.context.shapes, layout)))

    def export(self, layer_map: LayerMap) -> str:
        """One anchored pattern a tensor, so that the base type decides nothing."""
        entries = _by_tensor(layer_map) if layer_map.matching == OWN_MATCHING else layer_map.entries
        return "".join(f"{key}={scheme.data_type if scheme.quantized else 'f16'}\n" for key, scheme in entries.items())

    def config_files(self, layout: Layout, assignment: Assignment) -> dict[str, dict[str, Any]]:
        return {}

    def config_findings(self, layer_map: LayerMap, layout: Layout | None) -> list[Finding]:
        schemes = schemes_by_key(layer_map)
        unknown = {key: f"{s.label} is no GGUF type" for key, s in schemes.items() if scheme_of(s.data_type) != s}
        return findings_by("error", unknown, "Convert it with `workbench export --model`.")


def _exactly(tensor: str) -> str:
    return f"^{re.escape(tensor)}$"


def _by_tensor(layer_map: LayerMap) -> dict[str, Scheme]:
    modules, entries = layer_map.by_module(), dict[str, Scheme]()
    numbers = (BLOCK_NUMBER.search(module) for module in modules if module.startswith(layer_map.prefixes))
    blocks = 1 + max((int(number[1]) for number in numbers if number), default=-1)
    unnamed = {}
    for module, scheme in modules.items():
        name = gguf_name(module, layer_map.context.model_type, blocks)
        pattern = _exactly(name or "").replace(*_SPLIT.get(role_of(module), ("", "")))
        if name and entries.setdefault(pattern, scheme) == scheme:
            continue
        if kind_of(module, in_block=True) != "router":
            unnamed[module] = scheme
    if quantized := [module for module, scheme in unnamed.items() if scheme.quantized]:
        raise WorkbenchError(
            f"The GGUF names of {brief(quantized)} are not known, so no type file can name them. "
            "Write the file with `workbench quantize --gguf-base`."
        )
    # Whatever else the converter writes, such as a multi-token predictor, was counted at 16 bits.
    return entries | ({_ALL_OTHERS: FULL} if unnamed else {})
