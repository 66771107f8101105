"""Each row of the "To add" table in docs/architecture.md, tried: nothing else has to change."""

import json
from dataclasses import dataclass
from functools import cached_property

import pytest
import torch

import workbench as wb
from tests.support import tiny
from workbench.checkpoint import families
from workbench.checkpoint.decoding import copied_run, info_of
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.repository import Repository
from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.source import Lineage, WeightSource
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.model import model as model_module
from workbench.schemes.grids import Grid, Quantized, Scales, pack, unpack
from workbench.schemes.nearest import rtn
from workbench.schemes.roundings import ROUNDINGS, Rounding
from workbench.schemes.scheme import FULL, Scheme
from workbench.searching import studies
from workbench.searching.space import Constraints
from workbench.targets import TARGETS
from workbench.targets.codec import TensorCodec
from workbench.targets.config_format import ConfigFormat, quantization_section
from workbench.targets.container import Container, FileLayout, TensorSpec
from workbench.targets.layer_map import LayerMap, Resolution, Unmatched
from workbench.targets.loading import Snippet, UsageSnippets
from workbench.targets.rules import SchemeRules
from workbench.targets.target import Target

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

SMALL = {"text": tiny.TEXT, "samples": 4, "seq_len": 32}
FILE, ENTRY = "weights.flat", 192


@dataclass(frozen=True)
class MidriseGrid(Grid):
    """Levels at the half-integers, so that none is zero."""

    @property
    def top(self):
        return 2 ** (self.scheme.bits - 1) - 0.5

    def fit(self, low, high):
        return Scales(self.storable(torch.maximum(high, -low) / self.top))

    def storable(self, scale):
        return scale.clamp(min=1e-8)

    def round(self, values):
        return values.floor_().add_(0.5).clamp_(-self.top, self.top)

    def codes(self, levels):
        return (levels + self.top).to(torch.uint8)

    def levels(self, codes):
        return codes.float() - self.top


class FlatFiles(TensorFiles):
    files = (FILE,)

    @cached_property
    def tensors(self):
        with self.repository.fetch(FILE).open("rb") as stream:
            entries = [json.loads(stream.read(ENTRY)) for _ in range(int(stream.read(8)))]
        return {name: TensorInfo(name, dtype, tuple(shape), FILE, start) for name, dtype, shape, start in entries}


class Flat(Container):
    """One file: a count, a table of entries of one length, and the tensors, each followed by padding."""

    def entry_bytes(self, spec):
        return ENTRY + -spec.nbytes % 1000

    def frame_bytes(self, layout, others):
        return 8

    def lay_out(self, layout, specs):
        specs, tensors = [spec for _, spec in specs], {}
        end = 8 + ENTRY * len(specs)
        for spec in specs:
            tensors[spec.name] = TensorInfo(spec.name, spec.dtype, spec.shape, FILE, end)
            end += spec.nbytes + self.entry_bytes(spec) - ENTRY
        table = "".join(json.dumps([t.name, t.dtype, t.shape, t.start]).ljust(ENTRY) for t in tensors.values())
        return FileLayout({FILE: f"{len(specs):8}{table}".encode()}, tensors, {FILE: end})

    def is_in(self, repository):
        return FILE in repository.files

    def open(self, repository, unindexed=()):
        return FlatFiles(repository)


class ToyRules(SchemeRules):
    name, widths, group_sizes = "toy", (4, 8), (32,)

    def why_not_runnable(self, layer, scheme, layout, tensor_parallel):
        return "its width is no multiple of 32" if layer.columns % 32 else None

    def grid(self, layer, scheme, layout, absmax):
        return MidriseGrid(scheme)


class ToyConfig(ConfigFormat):
    def recognises(self, data):
        return "toy_bits" in quantization_section(data)

    def read(self, data, origin):
        widths = quantization_section(data)["toy_bits"]
        return LayerMap(FULL, {name: Scheme(bits, 32) for name, bits in widths.items()}, (), "toy")

    def resolve(self, layer_map, layout):
        return Resolution({name: layer_map.entries.get(name, FULL) for name in layout.by_name}, Unmatched())

    def export(self, layer_map):
        return {"toy_bits": {name: scheme.bits for name, scheme in layer_map.entries.items() if scheme.quantized}}

    def config_findings(self, layer_map, layout):
        return []


class ToyCodec(TensorCodec):
    container = Flat()

    def quantized_specs(self, layer, scheme, layout):
        codes = TensorSpec(f"{layer.name}.codes", "U8", (layer.rows, layer.columns * scheme.bits // 8))
        return [codes, TensorSpec(f"{layer.name}.steps", "F32", (layer.rows, layer.columns // 32))]

    def encode(self, quantized, layer, layout, input_scale):
        return [pack(quantized.codes, quantized.grid.scheme.bits), quantized.scales.scale[..., 0]]

    def decode(self, tensors, scheme):
        return Quantized(MidriseGrid(scheme), unpack(tensors[0], scheme.bits), Scales(tensors[1][..., None])).values()

    def unpacked(self, config, tensors):
        plain, schemes = [t for name, t in tensors.items() if not name.endswith((".codes", ".steps"))], {}
        for module in (name.removesuffix(".steps") for name in tensors if name.endswith(".steps")):
            rows, groups = tensors[f"{module}.steps"].shape
            plain.append(TensorInfo(f"{module}.weight", "BF16", (rows, 32 * groups)))
            schemes[module] = Scheme(tensors[f"{module}.codes"].shape[1] // (4 * groups), 32)
        return plain, schemes


def test_a_target_with_a_grid_and_a_container_of_its_own(llama, sens, tmp_path, monkeypatch):
    loading = UsageSnippets("toy", ("toy",), (Snippet("With Toy:", "bash", "toy serve {shell}"),))
    monkeypatch.setitem(TARGETS, "toy", Target.of(ToyRules(), ToyConfig, ToyCodec, loading))
    report = wb.run(llama, "6.5bpw", out=tmp_path / "run", target="toy", trials=2, **SMALL)
    facts = report.recipe.provenance
    assert (report.checkpoint / FILE).stat().st_size == facts["bytes"] <= facts["budget_bytes"]
    assert not list(report.checkpoint.glob("*.safetensors"))
    assert "toy serve path/to/this-model" in (report.checkpoint / "README.md").read_text()
    assert wb.check(report.checkpoint).with_shapes
    assert wb.check(report.checkpoint).ok
    assert wb.explore(sens, "6.5bpw", target="toy").widget.children
    kl = {}
    for rounding in ROUNDINGS:
        written = wb.quantize(llama, report.recipe, tmp_path / rounding, rounding=rounding, sensitivity=sens)
        kl[rounding] = wb.evaluate(llama, written, sensitivity=sens, baselines=False).kl
    assert kl["gptq"] < kl["weighted"] < kl["rtn"]


class Shrunk(Rounding):
    name, summary, typical_kl_ratio = "shrunk", "weights are shrunk by a tenth first", 2.0

    def round(self, weight, grid, importance):
        return rtn(0.9 * weight, grid)


def test_a_rounding(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(ROUNDINGS, "shrunk", Shrunk())
    shrunk, plain = (wb.run(llama, "6bpw", out=tmp_path / r, rounding=r, trials=1, **SMALL) for r in ("shrunk", "rtn"))
    assert shrunk.kl > 2 * plain.kl
    assert "`shrunk`: weights are shrunk" in (shrunk.checkpoint / "README.md").read_text()
    assert wb.explore(tmp_path / "shrunk").recipe.rounding == "shrunk"


class DictSource(WeightSource):
    name, location, lineage = "a dict", "", Lineage()

    def __init__(self, tensors, config, files, cache):
        super().__init__(cache)
        self._tensors, self._config, self._files = tensors, config, files

    config = property(lambda self: self._config)
    side_files = property(lambda self: self._files)
    tensors = property(lambda self: {name: info_of(name, tensor) for name, tensor in self._tensors.items()})

    def read(self, name, start, shape, pinned=False):
        return copied_run(self._tensors[name], start, shape, pinned)


def test_a_source_of_weights(llama, tmp_path, monkeypatch):
    expected = wb.run(llama, "6bpw", out=tmp_path / "folder", trials=1, **SMALL)
    files = SideFiles.of(Repository(llama))
    monkeypatch.setattr(
        model_module,
        "open_source",
        lambda given, runtime: DictSource(given, tiny.config_of(llama), files, runtime.cache),
    )
    assert wb.run(tiny.tensors_of(llama), "6bpw", out=tmp_path / "dict", trials=1, **SMALL).kl == expected.kl


def test_a_familys_names(llama, tmp_path, monkeypatch):
    def rename(tensors):
        for name in [name for name in tensors if "gate_proj" in name or "up_proj" in name]:
            tensors[name.replace("gate_proj", "left").replace("up_proj", "right")] = tensors.pop(name)

    model = tiny.altered(llama, tmp_path / "model", rename, model_type="something_new")
    monkeypatch.setitem(families.ROLES, "left", "gate")
    monkeypatch.setattr(families, "FUSED", [*families.FUSED, ("both", ("left", "right"))])
    found = wb.search(wb.analyze(model, data_free=True), "6bpw", pins={"layers.0.mlp.left": 8})
    assert found.recipe.layer_map.entries["model.layers.0.mlp.right"].bits == 8
    assert "gate" in set(wb.inspect(model).to_frame()["role"])


def test_a_search_constraint_renames_only_the_studies_that_set_it(sens, monkeypatch):
    @dataclass(frozen=True)
    class Later(Constraints):
        embedding: bool = False

    released = studies.problem_of(sens, Constraints(), "gptq")
    monkeypatch.setattr(studies, "Constraints", Later)
    assert (
        studies.problem_of(sens, Later(), "gptq") == released != studies.problem_of(sens, Later(embedding=True), "gptq")
    )
