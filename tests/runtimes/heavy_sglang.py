"""SGLang's own code finds each module's scheme in our configs. `make test-vllm` runs this.

Only its two readers of a config are run. Whatever they import from the rest of SGLang is a stand-in.
"""

import ast
import importlib.util
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest import mock

import pytest

import workbench as wb
from tests import ROOT
from tests.support import mixes, tiny
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets.vllm import modules

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
SOURCE = ROOT / ".venv-sglang" / "sglang" / "srt"
MODELS = {"llama": "llama", "qwen3": "qwen3", "qwen3_moe": "qwen3_moe", "gemma3_text": "gemma3_causal"}
SCHEMES = [Scheme(4, 32), Scheme(8, 64), FULL, Scheme(4, 64), Scheme(8, 32)]


class FusedMoE:
    pass


class ParallelLMHead:
    pass


class Linear:
    pass


class StandIns(MetaPathFinder, Loader):
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "sglang" else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        shards = assigned(SOURCE / "layers/quantization/utils.py", "_FALLBACK_FUSED_SHARDS")
        known = {"FusedMoE": FusedMoE, "ParallelLMHead": ParallelLMHead, "_FALLBACK_FUSED_SHARDS": shards}
        known |= {"QuantizationConfig": Config, "get_scalar_types": lambda: (None, None)}
        module.__getattr__ = lambda name: known.get(name, lambda *_: False)


class Config:
    @staticmethod
    def get_from_keys_or(config, keys, default=None):
        return next((config[key] for key in keys if key in config), default)

    get_from_keys = get_from_keys_or


def assigned(file, name):
    """The first value that a file gives this name, or else nothing."""
    for node in ast.walk(ast.parse(file.read_text())):
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        if any(getattr(target, "id", None) == name for target in targets):
            return ast.literal_eval(node.value)
    return {}


@pytest.fixture
def sglang():
    def load(file):
        spec = importlib.util.spec_from_file_location("reader", SOURCE / "layers/quantization" / file)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    with mock.patch.object(sys, "meta_path", [StandIns(), *sys.meta_path]):
        yield load
    for name in [name for name in sys.modules if name.partition(".")[0] == "sglang"]:
        del sys.modules[name]


def in_autoround(sglang, config, fused):
    reader = sglang("auto_round.py").AutoRoundConfig.from_config(config | {"packed_modules_mapping": fused})

    def find(module, layer):
        bits, group, _ = reader.get_layer_config(layer, module.name)
        return FULL if bits == 16 else Scheme(bits, group)

    return find


def in_compressed_tensors(sglang, config, fused):
    reader = sglang("compressed_tensors/utils.py")
    weights = {target: own["weights"] for own in config["config_groups"].values() for target in own["targets"]}

    def find(module, layer):
        name = module.members[0] if isinstance(layer, FusedMoE) else module.name
        if reader.should_ignore_layer(name, config["ignore"], fused):
            return FULL
        found = weights[reader.find_matched_target(name, layer, weights, fused)]
        return Scheme(found["num_bits"], found["group_size"])

    return find


READERS = {"autoround": in_autoround, "compressed-tensors": in_compressed_tensors}


def misread(sglang, family, target, config, layout, schemes):
    fused = assigned(SOURCE / "models" / f"{MODELS[family]}.py", "packed_modules_mapping")
    find = READERS[target](sglang, config, fused)
    for module in modules(layout):
        first = module.layers[0]
        layer = FusedMoE() if first.container else ParallelLMHead() if first.kind == "head" else Linear()
        if find(module, layer) != schemes.get(first.name, FULL):
            yield module.name


@pytest.mark.parametrize("target", READERS)
@pytest.mark.parametrize("family", MODELS)
def test_sglang_finds_the_scheme_of_every_module(sglang, models, tmp_path, family, target):
    model, layout = models(family), wb.inspect(models(family)).layout
    recipe = mixes.every_scheme(model, target, SCHEMES, experts=Scheme(4, 32))
    config = tiny.config_of(wb.quantize(model, recipe, tmp_path).path)["quantization_config"]
    assert not list(misread(sglang, family, target, config, layout, recipe.resolved(layout).schemes))


@pytest.mark.parametrize("target", READERS)
def test_sglang_finds_a_searched_head(sglang, sens, llama, tmp_path, target):
    found = wb.search(sens, "5.5bpw", target=target, rounding="rtn", trials=0)
    config = tiny.config_of(wb.quantize(llama, found.recipe, tmp_path).path)["quantization_config"]
    assert "lm_head" in found.assignment
    assert not list(misread(sglang, "llama", target, config, sens.layout, found.assignment))


def test_without_the_fused_names_it_would_not(sglang, llama):
    layout, recipe = wb.inspect(llama).layout, mixes.every_scheme(llama, "autoround", SCHEMES)
    schemes = recipe.resolved(layout).schemes
    assert list(misread(sglang, "llama", "autoround", recipe.export(), layout, schemes))
    config = recipe.export(target="compressed-tensors", model=llama)
    with pytest.raises(ValueError, match="Unable to find matching target"):
        list(misread(sglang, "llama", "compressed-tensors", config, layout, schemes))
