"""Our checkpoints, and deliberately wrong ones, in vLLM's own Python code. `make test-vllm` runs this.

GPU kernels are replaced by the stand-ins of tests/rehearsal.
"""

import functools
import itertools
import random
from dataclasses import replace

import pytest

import workbench as wb
from tests.support import tiny, vllm_cases, vllm_loader
from tests.support.vllm_cases import AR, CT, EDGES, EMBEDDED, LOADED, MO, ONLY_TRANSFORMERS, RUN, WRONG
from workbench.recipe.fitting import fit
from workbench.recipe.recipe import serve_options
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets import target_named
from workbench.targets.layer_map import LayerMap

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

CAPABILITIES, GPUS, TARGETS = (8.0, 9.0, 10.0), (1, 2), (AR, CT, MO)
MIXED = {f"{family} as {target}": (family, target) for family in RUN | LOADED for target in TARGETS}
SEARCHED = {f"a search for {target}": target for target in TARGETS}
# ModelOpt's config for one algorithm lists exclusions, where that for a mix lists layers.
_PRESETS = [*itertools.product(("w4a16", "w4a16_mixed"), ["llava"], TARGETS)]
_PRESETS += [("w4a16", family, MO) for family in ("deepseek_v4", "falcon_h1", "granitemoehybrid", "jamba")]
# The whole menu of compressed-tensors is for vLLM alone, so these are what is written for both runtimes.
_PRESETS += [("w8a16", family, CT) for family in ("mixtral", "minimax_m2", "phimoe", "deepseek_v4")]
PRESETS = {" ".join(words): words for words in _PRESETS}
NOT_FOR_VLLM = [name for name, pair in MIXED.items() if pair in ONLY_TRANSFORMERS]
UNTIED = {f"{family} untied": family for family in EMBEDDED}
CACHED = {f"an FP8 cache in {f} as {t}": (f, t) for f, t in (*(("llama", t) for t in TARGETS), ("llava", CT))}
UNSKIPPED = "an FP8 cache served without our line"
OURS = [*(name for name in MIXED if name not in NOT_FOR_VLLM), *SEARCHED, *PRESETS, *UNTIED, *CACHED]


def whole_menu(source, target, gpus, runtime=None):
    """Asks for all of a target's schemes in turn, for the head too. Fitting has to make that load."""
    layout, target = wb.inspect(source).layout, target_named(target).with_everything()
    menu = target.rules.menu(target.rules.widths, target.rules.group_sizes)[::-1]
    random.Random(f"{layout.model_type} {gpus}").shuffle(menu if target.name == CT else [])  # Too long to deal whole.
    deck = itertools.cycle(menu)
    requested = {}
    for layers in target.rules.decisions(layout).values():
        if layers[0].in_decoder or layers[0].kind == "head":
            requested |= dict.fromkeys((layer.name for layer in layers), next(deck))
    assignment = fit(requested, layout, target, tensor_parallel=gpus, repair=runtime == "transformers").assignment
    runtime = runtime or ("vllm" if target.name == CT else None)  # transformers would misread the experts.
    return wb.Recipe(LayerMap.explicit(layout, assignment), target.name, tensor_parallel=gpus, runtime=runtime)


def all_jobs(folder):
    """Yields each case's name and job."""
    places = (folder / str(number) for number in itertools.count())
    source_of = functools.cache(lambda family, shapes=(): vllm_cases.build(family, next(places), **dict(shapes)))
    analysis_of = functools.cache(lambda source: wb.analyze(source, tiny.TEXT, samples=4, seq_len=32))

    def expected(family, source, checkpoint):
        return vllm_loader.save_expected(source, checkpoint, next(places)) if family in RUN else None

    for gpus in GPUS:
        recipes = {
            name: (f, whole_menu(source_of(f), target, gpus, "transformers" if name in NOT_FOR_VLLM else None))
            for name, (f, target) in MIXED.items()
        }
        for name, target in SEARCHED.items():
            found = wb.search(
                analysis_of(source_of("deepseek_v3")), "7bpw", None, target, trials=0, tensor_parallel=gpus
            )
            recipes[name] = "deepseek_v3", found.recipe
        for name, (preset, family, target) in PRESETS.items():
            recipes[name] = family, wb.Recipe.load(preset).changed(target=target, tensor_parallel=gpus)
        for name, (family, recipe) in recipes.items():
            source = source_of(family)
            checkpoint = vllm_cases.written(source, recipe, next(places), analysis_of)
            yield name, vllm_loader.Job(checkpoint, gpus, expected(family, source, checkpoint))
        tables = itertools.cycle((Scheme(4, 32), Scheme(8, -1), Scheme(2, 64)))
        for (name, family), table in zip(UNTIED.items(), tables, strict=False):
            source = source_of(family, (("tie_word_embeddings", True),))
            schemes = {"model.embed_tokens": table, "lm_head": Scheme(6, 64, sym=False)}
            recipe = wb.Recipe(LayerMap(FULL, schemes).with_context(untied=True), CT, tensor_parallel=gpus)
            recipe = recipe.changed(runtime="vllm")
            checkpoint = vllm_cases.written(source, recipe, next(places), analysis_of)
            yield name, vllm_loader.Job(checkpoint, gpus, vllm_loader.save_expected(source, checkpoint, next(places)))
        for name, (family, target) in CACHED.items():
            source = source_of(family)
            recipe = whole_menu(source, target, gpus)
            recipe = replace(recipe, layer_map=recipe.layer_map.with_context(fp8_cache=[1]))
            checkpoint = vllm_cases.written(source, recipe, next(places), analysis_of)
            options = serve_options(recipe, wb.inspect(source).layout)
            yield name, vllm_loader.Job(checkpoint, gpus, expected(family, source, checkpoint), options=options)
            if (family, target, gpus) == ("llama", CT, 1):
                yield UNSKIPPED, vllm_loader.Job(checkpoint, gpus, expected(family, source, checkpoint))
    for name, case in (WRONG | EDGES).items():
        source = source_of(case.family, case.shapes)
        checkpoint = case.write(source, next(places), analysis_of)
        meant = expected(case.family, source, checkpoint)
        if case.edit:
            case.spoil(checkpoint)
        yield from ((name, vllm_loader.Job(checkpoint, gpus, meant)) for gpus in GPUS)


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory):
    """For a case's name and number of GPUs: its checkpoint, and what went wrong at each capability."""
    folder = tmp_path_factory.mktemp("vllm")
    names, jobs = zip(*all_jobs(folder), strict=True)
    reports = vllm_loader.rehearse(jobs, CAPABILITIES, folder)
    return {
        (name, job.gpus): (job.checkpoint, {c: vllm_loader.fault(job, reports[c][number]) for c in CAPABILITIES})
        for number, (name, job) in enumerate(zip(names, jobs, strict=True))
    }


@pytest.mark.parametrize("gpus", GPUS)
@pytest.mark.parametrize("name", OURS)
def test_what_we_write_is_right_on_every_gpu(rehearsed, name, gpus):
    checkpoint, faults = rehearsed[name, gpus]
    assert faults == dict.fromkeys(CAPABILITIES)
    assert any(tensor.dtype.itemsize != 2 and tensor.ndim == 2 for tensor in tiny.tensors_of(checkpoint).values())


@pytest.mark.parametrize("name", NOT_FOR_VLLM)
def test_what_vllm_gets_wrong_is_written_only_for_transformers(rehearsed, tmp_path, name):
    (checkpoint, faults), (family, target) = rehearsed[name, 1], MIXED[name]
    assert all(faults.values())
    verdicts = [wb.check(checkpoint, runtime=runtime).ok for runtime in (None, "vllm", "transformers")]
    assert verdicts == [False, False, True]
    with pytest.raises(wb.WorkbenchError, match="would be wrong in vLLM"):
        wb.quantize(vllm_cases.build(family, tmp_path / "source"), "w4a16", tmp_path / "out", target=target)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_file_fails_and_check_names_the_cause(rehearsed, name):
    checkpoint, faults = rehearsed[name, 1]
    assert any(faults.values())
    assert WRONG[name].problem in " ".join(f.problem for f in wb.check(checkpoint).findings if f.severity == "error")


@pytest.mark.parametrize("gpus", GPUS)
@pytest.mark.parametrize("name", [*OURS, *WRONG, *EDGES])
def test_check_agrees_with_the_rehearsal(rehearsed, name, gpus):
    checkpoint, faults = rehearsed[name, gpus]
    for floor in CAPABILITIES:
        found = wb.check(checkpoint, tensor_parallel=gpus, capability=floor, runtime="vllm")
        assert found.ok != any(fault for capability, fault in faults.items() if capability >= floor), (found, faults)


def test_the_two_cases_that_look_wrong_do_run(rehearsed):
    _, halved = rehearsed["128 x 192 experts as autoround 4-bit g64", 2]
    _, padded = rehearsed["128 x 96 experts as compressed-tensors 4-bit per row", 1]
    assert not any((*halved.values(), padded[8.0], padded[10.0]))


def test_without_the_serve_line_no_block_has_an_fp8_cache(rehearsed):
    _, faults = rehearsed[UNSKIPPED, 1]
    assert faults == dict.fromkeys(CAPABILITIES, "wrong cache in blocks [1]")  # The one that the line makes FP8.
