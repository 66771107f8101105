"""How to load a checkpoint in its target's runtime, and how to make it again."""

import json
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from workbench.display.card import markdown
from workbench.display.wording import is_data_free
from workbench.evaluation.report import Report
from workbench.recipe.recipe import RECIPE_FILE, Recipe
from workbench.schemes.scheme import DEFAULT_BITS, DEFAULT_GROUP_SIZES

HERE = "path/to/this-model"


class Runtime(NamedTuple):
    library: str | None  # The Hub's `library_name`.
    tag: str
    steps: tuple[tuple[str, str, str], ...]  # A sentence, a language, and code that holds {shell} or {python}.


_TRANSFORMERS = """from transformers import {loader}, AutoTokenizer

model = {loader}.from_pretrained({python}, device_map="auto")
tokenizer = AutoTokenizer.from_pretrained({python})"""
_MLX = """from mlx_lm import generate, load

model, tokenizer = load({python})
print(generate(model, tokenizer, prompt="Hello"))"""
_VLLM = ("With vLLM:", "bash", "vllm serve {shell}{parallel}")

RUNTIMES = {
    "autoround": Runtime(
        "transformers",
        "auto-round",
        (("With transformers, after `pip install auto-round accelerate`:", "python", _TRANSFORMERS), _VLLM),
    ),
    "compressed-tensors": Runtime(
        "transformers",
        "compressed-tensors",
        (_VLLM, ("With transformers, after `pip install compressed-tensors accelerate`:", "python", _TRANSFORMERS)),
    ),
    "mlx": Runtime("mlx", "mlx", (("With MLX, after `pip install mlx-lm`:", "python", _MLX),)),
    "modelopt": Runtime(None, "modelopt", (_VLLM,)),
}


def loading(report: Report, repo_id: str | None) -> list[str]:
    recipe, place = report.recipe, repo_id or HERE
    sees = any(layer.kind == "tower" for layer in report.layout.layers) and "vision_config" in report.layout.config
    fields = {
        "python": json.dumps(place),
        "shell": shlex.quote(place),
        "loader": "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM",
        "parallel": f" --tensor-parallel-size {recipe.tensor_parallel}" if recipe.tensor_parallel > 1 else "",
    }
    parts = []
    for step in RUNTIMES[recipe.target].steps:
        sentence, language, source = step
        if step is _VLLM and not recipe.fuse:
            parts.append("vLLM may refuse this checkpoint: the members of its fused modules were allowed to differ.")
        else:
            parts += [sentence, markdown.code(source.format(**fields), language)]
    return parts


def reproducing(recipe: Recipe, model: str) -> list[str]:
    facts = recipe.provenance
    source = f"./{model}" if model.startswith("-") else model
    calibration = {} if is_data_free(recipe) else facts.get("calibration") or {}
    names = calibration.get("text", "own")
    texts = [] if names == "own" else [("--text", f"path/to/{name}") for name in names]
    rebuild = [("--recipe", RECIPE_FILE), *(texts if recipe.rounding != "rtn" else ()), ("--out", "rebuilt")]
    parts = [
        f"`{RECIPE_FILE}` in this folder names the scheme of every layer. To write the same checkpoint from it:",
        _command("quantize", source, rebuild),
    ]
    if ("budget" in facts or "max_kl" in facts) and "searched_on" not in facts and calibration:
        options = [*_search_options(recipe, calibration), *texts, ("--out", "out")]
        parts += ["To repeat the analysis, the search and the evaluation:", _command("run", source, options)]
    if texts:
        parts.append("Give `--text` the calibration files, which are not part of this repository.")
    return parts


def _search_options(recipe: Recipe, calibration: Mapping[str, Any]) -> list[tuple[object, ...]]:
    facts = recipe.provenance
    options: list[tuple[object, ...]] = [
        ("--max-kl", facts["max_kl"]) if "max_kl" in facts else ("--budget", facts["budget"]),
        ("--target", recipe.target),
        ("--bits", ",".join(map(str, facts.get("bits", DEFAULT_BITS)))),
        # With an equals sign, since -1 would be taken for an option.
        ("--group-sizes=" + ",".join(map(str, facts.get("group_sizes", DEFAULT_GROUP_SIZES))),),
        ("--rounding", recipe.rounding),
        ("--trials", facts.get("trials", 0)),
        *((f"--{key.replace('_', '-')}", calibration[key]) for key in ("samples", "seq_len", "seed")),
        *(("--pin", f"{pattern}={bits}") for pattern, bits in facts.get("pins", {}).items()),
    ]
    options += [("--no-fuse",)] * (not recipe.fuse) + [("--head",)] * bool(facts.get("head"))
    options += [("--act-bits", facts["act_bits"])] if "act_bits" in facts else []
    return options + [("--tensor-parallel", recipe.tensor_parallel)] * (recipe.tensor_parallel > 1)


def _command(name: str, model: str, options: list[Any]) -> str:
    lines = [f"workbench {name} {shlex.quote(model)}"]
    for option in options:
        words = shlex.join(map(str, option))
        if len(lines[-1]) + len(words) > 80:
            lines.append(" ")
        lines[-1] += f" {words}"
    return markdown.code(" \\\n".join(lines), "bash")
