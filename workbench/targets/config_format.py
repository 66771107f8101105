"""How a format states its per-layer map: reading, matching, writing and checking it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout
from workbench.schemes.scheme import Assignment, Scheme
from workbench.targets.findings import Finding
from workbench.targets.layer_map import LayerMap, Resolution, fused_entries
from workbench.targets.rules import SchemeRules
from workbench.util.files import write_json, write_text
from workbench.util.privacy import without_private

if TYPE_CHECKING:
    import numpy as np

Config = dict[str, Any] | str  # JSON, or the text of a file in another form.


class Importance(NamedTuple):
    """What an error in each input column costs in KL, and the text on which that was measured."""

    layout: Layout
    columns: Mapping[Layer, "np.ndarray"]
    domains: list[str]
    sequences: int
    length: int


class ConfigFormat(ABC):
    config_file = "config.json"  # Where a checkpoint states its map if config.json has no section for it.
    suffix = ".json"  # Of an exported config.
    imatrix_suffix = ""  # Of the file beside it, if the format's own tool rounds by an importance matrix.

    def __init__(self, rules: SchemeRules) -> None:
        self.rules = rules

    def parse(self, text: str) -> dict[str, Any] | None:
        """Parse a file for a format whose files are not JSON: what `recognises` and `read` take, if this is such a
        file.
        """
        return None

    def from_weights(self, place: Path) -> dict[str, Any] | None:
        """The same, for a format whose file of weights is its own map, if `place` is or holds such a file."""
        return None

    @abstractmethod
    def recognises(self, data: Mapping[str, Any]) -> bool:
        """Whether a JSON file, or the quantization section of one, is in this format."""

    @abstractmethod
    def read(self, data: Mapping[str, Any], origin: object) -> LayerMap:
        """Import a file that `recognises` accepts, keeping its keys as they are."""

    def completed(self, layer_map: LayerMap, tensors: Mapping[str, TensorInfo]) -> LayerMap:
        """A checkpoint's map, with what its loader infers from the tensors."""
        return layer_map

    @abstractmethod
    def resolve(self, layer_map: LayerMap, layout: Layout) -> Resolution:
        """Every layer's scheme, by the matching rules of this format's own tool."""

    @abstractmethod
    def export(self, layer_map: LayerMap) -> Config:
        """The config for a map that is explicit, or was read from this format."""

    def export_for(self, layout: Layout, assignment: Assignment) -> Config:
        """The config for one model."""
        return self.export(self.written_map(layout, assignment))

    def written_map(self, layout: Layout, assignment: Assignment, with_fused: bool = False) -> LayerMap:
        """`with_fused` also names q/k/v and gate/up as one module each, which is all that SGLang asks Llama's for.

        Only a checkpoint gets those keys: the tools that take an exported config know no such modules.
        """
        found = LayerMap.explicit(layout, assignment)
        fused = fused_entries(found.entries) if with_fused else {}
        return replace(found, entries={**found.entries, **self.fused_keys(fused)})

    def fused_keys(self, fused: Mapping[str, Scheme]) -> Mapping[str, Scheme]:
        return fused

    def imatrix_file(self, config: Path) -> Path | None:
        return config.with_name(config.stem + self.imatrix_suffix) if self.imatrix_suffix else None

    def write_imatrix(self, path: Path, importance: Importance) -> None:
        raise NotImplementedError

    def layout_in(self, layer_map: LayerMap) -> Layout | None:
        """Return the layers of the file that a map was read from, if that file holds the weights too."""
        return None

    def usage(self, file: str, imatrix: str | None = None) -> str | None:
        """What to run on an exported file, where that is not plain."""
        return None

    def config_files(self, layout: Layout, assignment: Assignment) -> dict[str, dict[str, Any]]:
        """The JSON files of a written checkpoint, config.json among them."""
        section = self.export(self.written_map(layout, assignment, with_fused=True))
        return {"config.json": plain_config(layout) | {"quantization_config": section}}

    def lookup(self, layer_map: LayerMap) -> Callable[[str], Scheme | None]:
        """The entry that an imported map has for a name, so that fused modules can be checked without a model."""
        return layer_map.entries.get

    @abstractmethod
    def config_findings(self, layer_map: LayerMap, layout: Layout | None) -> list[Finding]:
        """Schemes that do not run, and keys that the runtime reads otherwise than they were meant."""


def write_config(path: Path, config: Config) -> None:
    if isinstance(config, str):
        write_text(path, config)
    else:
        write_json(path, config)


def plain_config(layout: Layout) -> dict[str, Any]:
    """The source's config with the written dtype, and without local paths or an earlier quantization."""
    dtype = {"BF16": "bfloat16", "F16": "float16"}[layout.dtype]

    def cleaned(config: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in config.items() if key != "quantization_config"}
        return kept | {key: dtype for key in ("dtype", "torch_dtype") if key in kept}

    config = cleaned(without_private(layout.config))
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = cleaned(config["text_config"])
    return config if "torch_dtype" in config else config | {"dtype": dtype}


def quantization_section(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """People pass a whole config.json as often as its quantization section."""
    for config in (data, data.get("text_config")):
        if isinstance(config, Mapping) and isinstance(section := config.get("quantization_config"), Mapping):
            return section
    return data


def schemes_by_key(layer_map: LayerMap) -> dict[str, Scheme]:
    """The quantized entries, with the default among them."""
    return {key: s for key, s in {"the default": layer_map.default, **layer_map.entries}.items() if s.quantized}
