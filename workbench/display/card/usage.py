"""How to load a checkpoint in its target's runtime, and how to make it again."""

import json
import shlex
from typing import Any

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.repository import RECIPE_FILE
from workbench.checkpoint.source import Lineage
from workbench.display.card import markdown
from workbench.evaluation.report import Report
from workbench.recipe.provenance import LOCAL_MODEL, Calibration
from workbench.recipe.recipe import Recipe
from workbench.recipe.serving import serve_options, why_not_served
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import ALL, DEFAULT_BITS, DEFAULT_GROUP_SIZES
from workbench.searching.objectives import OBJECTIVES
from workbench.targets.gguf.finding import find_gguf
from workbench.targets.loading import IN_VLLM, VLLM

HERE, SAVED_SOURCE = "path/to/this-model", "path/to/saved-source"
REHEARSED = (
    "This checkpoint itself was not run in vLLM. Its schemes were checked against rules that were tested on tiny "
    "models in the Python code of vLLM 0.33, on a CPU, with the GPU kernels replaced by stand-ins."
)


def loading(report: Report, repo_id: str | None) -> list[str]:
    recipe, place = report.recipe, repo_id or HERE
    sees = any(layer.kind == "tower" for layer in report.layout.layers) and "vision_config" in report.layout.config
    fields = {
        "python": json.dumps(place),
        "shell": shlex.quote(place),
        "loader": "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM",
        "reader": "AutoProcessor" if sees else "AutoTokenizer",
        "read": "processor" if sees else "tokenizer",
        "options": serve_options(recipe, report.layout),
        "capability": str(recipe.capability),
        "file": shlex.quote(gguf_file.name) if (gguf_file := find_gguf(report.checkpoint)) else "",
    }
    parts, target, layout = [], recipe.configured_target, recipe.as_written(report.layout)
    only_vllm = target.rules.why_only_vllm(recipe.resolved(layout).schemes, layout)
    if recipe.runtime == IN_VLLM and not only_vllm:
        only_vllm = "This checkpoint was written for vLLM alone."
    for snippet in target.loading.snippets:
        sentence, language, source, from_hub = snippet
        source = (repo_id and from_hub) or source
        shown = [sentence.format(**fields), markdown.code(source.format(**fields), language)]
        parts += _in_vllm(recipe, report.layout, shown) if snippet is VLLM else [only_vllm] if only_vllm else shown
    return parts + ([target.loading.checked] if target.loading.checked and not only_vllm else [])


def _in_vllm(recipe: Recipe, source: Layout, shown: list[str]) -> list[str]:
    """The command, unless it is known to fail, and how far that knowledge goes."""
    if reason := why_not_served(recipe, source):
        return [markdown.text(f"Do not use this checkpoint with vLLM. {reason}")]
    rules, layout = recipe.configured_target.rules, recipe.as_written(source)
    caution = rules.why_not_on_other_counts(recipe.resolved(layout).schemes, layout, recipe.tensor_parallel)
    return [*shown, *([f"**Caution:** {caution}"] if caution else []), REHEARSED]


def reproducing(recipe: Recipe, model: str) -> list[str]:
    facts, calibration = recipe.facts, recipe.facts.text_calibration
    source = f"./{model}" if model.startswith("-") else model
    lineage = facts.lineage or Lineage()
    if lineage.revision and model == facts.model:
        source += f"@{lineage.revision}"
    elif model == LOCAL_MODEL or (lineage.form == "memory" and "/" not in model):
        source = SAVED_SOURCE
    texts = [("--text", _text_option(calibration, name)) for name in calibration.domains] if calibration else []
    scaled_cache = bool(recipe.layer_map.context.fp8_cache) and recipe.configured_target.rules.cache_scales
    scaled_inputs = scaled_cache or any(scheme.calibrated for scheme in recipe.layer_map.entries.values())
    base = [("--gguf-base", "path/to/model-16bit.gguf")] if facts.gguf_base else []
    rebuild = [
        ("--recipe", RECIPE_FILE),
        *base,
        *(texts if scaled_inputs or rounding_named(recipe.rounding).needs_analysis else ()),
        ("--out", "rebuilt"),
    ]
    parts = [
        f"`{RECIPE_FILE}` in this folder names the scheme of every layer. To write the same checkpoint from it:",
        _command("quantize", source, rebuild),
    ]
    by_name = facts.objective in (None, *OBJECTIVES)  # A user's function is in no command.
    as_searched = facts.predicted_kl is not None  # It goes when the weights, the target or any width changes.
    if (facts.budget or facts.max_kl or facts.gpu_memory) and as_searched and calibration and by_name:
        options = [*_search_options(recipe, calibration), *base, *texts, ("--out", "out")]
        parts += ["To repeat the analysis, the search and the evaluation:", _command("run", source, options)]
    if texts:
        parts.append("Give `--text` the calibration files, which are not part of this repository.")
    return parts


def _text_option(calibration: Calibration, name: str) -> str:
    weight, path = (calibration.weights or {}).get(name), f"path/to/{name.replace(' ', '-')}"
    return path if weight is None else f"{name.replace(':', '-')}:{weight}={path}"


def _search_options(recipe: Recipe, calibration: Calibration) -> list[tuple[object, ...]]:
    facts = recipe.facts
    options: list[tuple[object, ...]] = [
        ("--max-kl", facts.max_kl) if facts.max_kl else ("--budget", None if facts.gpu_memory else facts.budget),
        ("--gpu-memory", facts.gpu_memory),
        ("--context", facts.context),
        ("--target", recipe.target),
        ("--bits", ALL if facts.all_schemes else ",".join(map(str, facts.bits or DEFAULT_BITS))),
        # With an equals sign, since -1 would be taken for an option.
        ("--group-sizes=" + ",".join(map(str, facts.group_sizes or DEFAULT_GROUP_SIZES)),),
        ("--rounding", recipe.rounding),
        ("--trials", facts.trials or int(bool(facts.measured_prices))),
        ("--objective", facts.objective),
        ("--samples", calibration.samples),
        ("--own-samples", calibration.own_samples),
        ("--seq-len", calibration.seq_len),
        ("--seed", calibration.seed),
        *(("--pin", f"{pattern}={bits}") for pattern, bits in (facts.pins or {}).items()),
        *([] if recipe.fuse else [("--no-fuse",)]),
        *([("--head",)] if facts.head else []),
        *([("--embedding",)] if facts.embedding else []),
        ("--act-bits", facts.act_bits),
        ("--tensor-parallel", recipe.tensor_parallel if recipe.tensor_parallel > 1 else None),
        ("--capability", facts.capability),
        ("--runtime", recipe.runtime),
    ]
    return [option for option in options if option[-1] is not None]


def _command(name: str, model: str, options: list[Any]) -> str:
    lines = [f"workbench {name} {shlex.quote(model)}"]
    for option in options:
        words = shlex.join(map(str, option))
        if len(lines[-1]) + len(words) > 80:
            lines.append(" ")
        lines[-1] += f" {words}"
    return markdown.code(" \\\n".join(lines), "bash")
