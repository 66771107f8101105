"""What holds for all inputs. The property of packing is in test_schemes."""

import itertools
import json
from decimal import Decimal

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import workbench as wb
from tests.support import tiny
from workbench.checkpoint.header import DTYPES, read_header
from workbench.recipe.fitting import fit
from workbench.schemes.roundings import ROUNDINGS
from workbench.schemes.scheme import FULL
from workbench.targets import TARGETS
from workbench.targets.layer_map import LayerMap
from workbench.text.documents import read_domains
from workbench.util.console import parse_budget
from workbench.util.files import decode_text
from workbench.util.names import path_matcher, ranges

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
WORDS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\x1a\ufeff"), min_size=1)
WORDS = WORDS.filter(str.strip)
SCHEMES = st.sampled_from(
    [FULL, *(s for t in TARGETS.values() for s in t.rules.menu(t.rules.widths, t.rules.group_sizes))]
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@seeded
@given(
    st.integers(1, 99_999),
    st.sampled_from([("kB", 10**3), ("mb", 10**6), ("GB", 10**9), ("GiB", 2**30), ("T", 10**12)]),
    st.sampled_from(".,"),
    st.sampled_from(["", " "]),
)
def test_a_budget_is_exact_in_any_spelling(hundredths, unit, point, gap):
    number = str(Decimal(hundredths) / 100).replace(".", point)
    assert parse_budget(number + gap + unit[0]) == (hundredths * unit[1] // 100, "bytes")


@settings(seeded, max_examples=20)
@given(st.sampled_from(["autoround", "mlx", "compressed-tensors", "modelopt"]), st.floats(0, 1), st.booleans())
def test_written_bytes_are_the_predicted_ones_and_within_the_budget(sens, folder, target, share, fuse):
    sizes = wb.inspect(sens.location, target=target).sizes
    budget = int(sizes[4].bytes + share * (sizes[16].bytes - sizes[4].bytes))
    found = wb.search(sens, budget, target=target, fuse=fuse, rounding="rtn", trials=0)
    assert (
        tiny.written_bytes(wb.quantize(sens.location, found.recipe, folder / "out").path) == found.size.bytes <= budget
    )


@seeded
@given(
    st.builds(LayerMap, SCHEMES, st.dictionaries(WORDS, SCHEMES, max_size=5)),
    st.sampled_from(list(TARGETS)),
    st.sampled_from(list(ROUNDINGS)),
    st.booleans(),
    st.integers(1, 8),
)
def test_a_saved_recipe_loads_as_itself(folder, layer_map, target, rounding, fuse, gpus):
    recipe = wb.Recipe(layer_map, target, rounding, fuse, gpus, {"note": "é"})
    loaded = wb.Recipe.load(recipe.save(folder / "recipe.json"))
    assert loaded == recipe
    assert list(loaded.layer_map.entries) == list(layer_map.entries)  # The first match wins.


@pytest.mark.parametrize("name", TARGETS)
@settings(seeded, max_examples=12)
@given(family=st.sampled_from(["deep", "tied", "qwen3_moe"]), chance=st.randoms(use_true_random=True))
def test_an_exported_mix_is_read_back_as_the_same_mix(models, name, family, chance):
    layout, target = wb.inspect(models(family)).layout, TARGETS[name]
    runtime = "vllm" if name == "compressed-tensors" else None  # Only there may the blocks' experts differ.
    menu, requested = [*target.rules.menu(target.rules.widths, target.rules.group_sizes), FULL], {}
    for layers in target.rules.decisions(layout).values():
        if target.rules.searches(layers[0]):
            requested |= dict.fromkeys((layer.name for layer in layers), chance.choice(menu))
    mix = fit(requested, layout, target.for_runtime(runtime), repair=True).assignment
    config = wb.Recipe(LayerMap.explicit(layout, mix), name, runtime=runtime).export(model=models(family))
    read = wb.Recipe.load({"tensor_types": config} if isinstance(config, str) else config)
    assert read.fitted(layout).assignment == mix


@seeded
@given(st.sets(st.tuples(st.integers(0, 12), st.integers(0, 3))))
def test_printed_ranges_match_their_names_and_no_others(chosen):
    names = {pair: "layers.{}.experts.{}.up".format(*pair) for pair in itertools.product(range(13), range(4))}
    matchers = [path_matcher(pattern) for pattern in ranges(names[pair] for pair in sorted(chosen))]
    assert {pair for pair, name in names.items() if any(matches(name) for matches in matchers)} == chosen


@seeded
@given(st.lists(st.tuples(st.sampled_from(list(DTYPES)), st.lists(st.integers(0, 4), max_size=3)), max_size=5))
def test_headers_are_read_as_safetensors_wrote_them(folder, kinds):
    tensors = {
        f"é.{number}": torch.full(shape, number + 1).to(getattr(torch, DTYPES[dtype][0]))
        for number, (dtype, shape) in enumerate(kinds)
    }
    save_file(tensors, folder / "a.safetensors")
    data, found = (folder / "a.safetensors").read_bytes(), read_header(folder, "a.safetensors")
    assert {info.name: info.shape for info in found} == {name: tensor.shape for name, tensor in tensors.items()}
    for info in found:
        assert list(data[info.start :][: info.nbytes]) == tensors[info.name].flatten().view(torch.uint8).tolist()


@seeded
@given(WORDS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n", "\r"]))
def test_text_is_the_same_in_any_encoding(text, encoding, line_end):
    assert decode_text(text.replace("\n", line_end).encode(encoding), "") == text


@seeded
@given(st.lists(WORDS, min_size=1, max_size=4), st.sampled_from(",;\t|"), st.permutations(["id", "text"]))
def test_tables_are_read_as_pandas_wrote_them(folder, texts, separator, columns):
    import pandas as pd

    frame = pd.DataFrame({"id": range(len(texts)), "text": texts})[columns]
    frame.to_csv(folder / "a.csv", sep=separator)
    frame.to_json(folder / "a.json")
    frame.to_json(folder / "a.jsonl", orient="records", lines=True, force_ascii=False)
    (folder / "list.json").write_text(json.dumps(texts))
    for file in ("a.csv", "a.json", "a.jsonl", "list.json"):
        assert read_domains(folder / file)[0].documents == texts
