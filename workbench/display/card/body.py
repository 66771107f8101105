"""The card's words and images."""

import json
import shlex
from collections import Counter
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, NamedTuple

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.repository import RECIPE_FILE
from workbench.checkpoint.source import Lineage
from workbench.display import plots
from workbench.display.card import markdown
from workbench.display.card.downloads import Download, choosing, prompt_format
from workbench.display.card.markdown import text
from workbench.display.figures import LayerGrid, placed
from workbench.display.plots.canvas import light_png
from workbench.display.plots.charts import difference_height, domains_height
from workbench.display.plots.frontiers import HEIGHT, NAMED_HEIGHT
from workbench.display.plots.maps import map_height
from workbench.display.style import counted
from workbench.errors import WorkbenchError
from workbench.evaluation.comparison import Comparison, Entry
from workbench.evaluation.family import Family
from workbench.evaluation.measurement import behaviour_table
from workbench.evaluation.report import CHECKPOINT, OWN_TEXT, Report
from workbench.evaluation.stock import STOCK
from workbench.recipe.baselines import RULE_OF_THUMB
from workbench.recipe.provenance import BUILT_IN_TEXT, LOCAL_MODEL, Calibration, Provenance, described
from workbench.recipe.recipe import Recipe, serve_options, why_not_served
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import ALL, DEFAULT_BITS, DEFAULT_GROUP_SIZES, FULL, Assignment, Scheme, pin_words
from workbench.searching.objectives import OBJECTIVES
from workbench.sensitivity.metrics import DATA_FREE, KL, recorded_metric
from workbench.targets import model_file
from workbench.targets.gguf.names import MMPROJ, PART
from workbench.targets.gguf.sizes import NAMES
from workbench.targets.loading import IN_VLLM, VLLM
from workbench.util.console import Table, nats, size_text
from workbench.util.names import brief
from workbench.writer.cards import OWN_BEGINS, OWN_ENDS

# The card's section on the files of a comparison.

IMAGE_FOLDER = "workbench_card"
FAMILY, PEERS, PEER_GAPS = (f"{IMAGE_FOLDER}/{name}.png" for name in ("family", "comparison", "comparison-paired"))


def own_entry(comparison: Comparison, report: Report) -> Entry:
    """Return the entry of the very files that the report measured, or raise."""
    if not comparison.source_id.matches(report.source_id):
        raise WorkbenchError(
            f"The comparison is of other weights than those of {report.model}. Compare again, with that model."
        )
    # Version 1 has no hashes of files. It knew a checkpoint by its recipe, if that names the source's weights.
    recipe = report.recipe.identity if report.recipe.facts.fingerprint else ""
    for entry in comparison.entries:
        if entry.checkpoint_hash == report.checkpoint_hash or (not entry.checkpoint_hash and entry.recipe == recipe):
            return entry
    raise WorkbenchError(f"{report.checkpoint} is not in the comparison. Compare again, with it among the files.")


def about_peers(comparison: Comparison, report: Report) -> list[str]:
    ours = own_entry(comparison, report)
    parts = [
        "## Beside other quantizations",
        f"This checkpoint is **{text(ours.name)}**. "
        + text(" ".join([f"This is a separate measurement, on {comparison.measured_on}.", *comparison.caveats])),
        markdown.table(comparison.ranking_table(), bold=ours.name),
        *_if_any(comparison.behaviour_table()),
        f"![Size against KL, for each file that was compared]({PEERS})",
        *([f"![Each file's KL minus this checkpoint's]({PEER_GAPS})"] if comparison.entries[1:] else []),
        *([text(f"Not comparable: {', '.join(comparison.refused)}.")] if comparison.refused else []),
    ]
    if ours.worst:
        parts.append("The places where this checkpoint is furthest from the source:")
        parts.append(markdown.table(ours.worst_table()))
    if generations := comparison.generation_tables():
        parts += ["Greedy answers:", *(markdown.table(found, bold=ours.name) for found in generations)]
    return parts


# How to load a checkpoint in its target's runtime, and how to make it again.

HERE, SAVED_SOURCE = "path/to/this-model", "path/to/saved-source"
REHEARSED = (
    "This checkpoint itself was not run in vLLM. Tiny checkpoints in the same format were, in vLLM 0.33 on a CPU, with "
    "its GPU kernels replaced by stand-ins that do the same arithmetic."
)


def loading(report: Report, repo_id: str | None, download: Download | None = None) -> list[str]:
    recipe, place, found = report.recipe, repo_id or HERE, model_file(report.checkpoint)
    file, tag, _ = download or Download(found[1].name if found else "")
    from_hub = ["-hf", f"{place}:{tag}"] if tag else ["--hf-repo", place, "--hf-file", file]
    sees = any(layer.kind == "tower" for layer in report.layout.layers) and "vision_config" in report.layout.config
    fields = {
        "python": json.dumps(place),
        "shell": shlex.quote(place),
        "loader": "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM",
        "reader": "AutoProcessor" if sees else "AutoTokenizer",
        "read": "processor" if sees else "tokenizer",
        "options": serve_options(recipe, report.layout),
        "capability": str(recipe.capability),
        "file": shlex.quote(file),
        "from_hub": shlex.join(from_hub),
        "tag": shlex.quote(tag if tag in NAMES else file),  # Ollama knows llama.cpp's names, and those of files.
    }
    parts, target, layout = [], recipe.configured_target, recipe.as_written(report.layout)
    only_vllm = target.rules.why_only_vllm(recipe.resolved(layout).schemes, layout)
    if recipe.runtime == IN_VLLM and not only_vllm:
        only_vllm = "This checkpoint was written for vLLM alone."
    usage = target.loading.for_model(layout)
    for snippet in usage.snippets:
        sentence, language, source, on_hub = snippet
        if "Ollama" in sentence and PART.fullmatch(file):
            parts.append("Ollama takes no model in parts. Join them first, with `llama-gguf-split --merge`.")
            continue
        source = (repo_id and on_hub) or source
        shown = [sentence.format(**fields), markdown.code(source.format(**fields), language)]
        parts += _in_vllm(recipe, report.layout, shown) if snippet is VLLM else [only_vllm] if only_vllm else shown
    if (report.checkpoint / MMPROJ).is_file():
        parts.append(
            "For images, llama.cpp also needs the mmproj file. It fetches that from the Hub, or takes `--mmproj`."
        )
    return parts + ([usage.checked] if usage.checked and not only_vllm else [])


def _in_vllm(recipe: Recipe, source: Layout, shown: list[str]) -> list[str]:
    """The command, unless it is known to fail, and how far that knowledge goes."""
    if reason := why_not_served(recipe, source):
        return [markdown.text(f"Do not use this checkpoint with vLLM. {reason}")]
    rules, layout = recipe.configured_target.rules, recipe.as_written(source)
    caution = rules.why_not_on_other_counts(recipe.resolved(layout).schemes, layout, recipe.tensor_parallel)
    return [*shown, *([f"**Caution:** {caution}"] if caution else []), REHEARSED]


def reproducing(recipe: Recipe, model: str, file: str = RECIPE_FILE) -> list[str]:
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
        ("--recipe", file),
        *base,
        *(texts if scaled_inputs or rounding_named(recipe.rounding).needs_analysis else ()),
        ("--out", "rebuilt"),
    ]
    parts = [
        f"`{file}` in this folder names the scheme of every layer. To write the same checkpoint from it:",
        _command("quantize", source, rebuild),
    ]
    by_name = facts.objective in (None, *OBJECTIVES) and not facts.metric  # No command takes a function or a metric.
    as_searched = facts.predicted_kl is not None  # It goes when the weights, the target or any width changes.
    if (
        (facts.budget or facts.max_kl or facts.gpu_memory)
        and as_searched
        and calibration
        and by_name
        and not calibration.borrowed
    ):
        options = [*_search_options(recipe, calibration), *base, *texts, ("--out", "out")]
        parts += ["To repeat the analysis, the search and the evaluation:", _command("run", source, options)]
    if base:
        parts.append(
            "That 16-bit file is from llama.cpp's converter. `--llama-cpp DIR` in its place runs the converter."
        )
    if calibration and calibration.borrowed:
        parts.append("It was calibrated on the tokens of another analysis, whose file is to be given as `--text`.")
    elif texts:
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
        *([("--head" if recipe.head_option else "--no-head",)] if recipe.head_option is not None else []),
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


FRONTIER, GAINS, DOMAINS = (f"{IMAGE_FOLDER}/{name}.png" for name in ("frontier", "paired", "domains"))
_HOW_KL = (
    "The figure is KL(source ‖ checkpoint) between the two distributions of the next token, over "
    "the whole vocabulary, averaged over all tokens of the text. It is in nats, and lower is closer to the source. "
    "The workbench decoded the written files, and ran those weights in the source's architecture. "
    "Sizes are of the files of weights. Bits per weight include scales and zero points."
)
_PAIRED = (
    "The interval of a KL mostly shows how sequences of text differ, which is the same for all rows. The verdict "
    "rests on the differences in each sequence, so it can be clear where those intervals overlap."
)
_IMATRIX = ", with an imatrix that llama-imatrix took from the text that ours was calibrated on"
_NO_TASK = "No task was scored. KL shows how closely a quantization follows its source, not how good either is."


class Subject(NamedTuple):
    report: Report  # Of several GGUFs, the one that is recommended.
    family: Family | None
    comparison: Comparison | None
    held: Mapping[str, Download] = {}  # The members whose GGUFs `publish` puts into this repository.
    links: Mapping[str, str] = {}  # Where each member is.

    @property
    def detailed(self) -> dict[str, Report]:
        """The reports that the card gives in full, by the member's name if there are several."""
        if self.family and len(self.held) > 1:
            return {name: self.family.reports[name] for name in self.held}
        return {"": self.report}


def images(subject: Subject) -> dict[str, bytes]:
    report, family, comparison, held, _ = subject
    found = {}
    for name, own in subject.detailed.items():
        rows = len(LayerGrid.of_recipes(placed(own).layout, placed(own).assignment).roles)
        found[_widths_image(name)] = light_png(plots.bit_map, own, map_height(rows))
    if len(report.results) > 1 and len(held) < 2:
        found[FRONTIER] = light_png(plots.frontier, report, HEIGHT)
        found[GAINS] = light_png(plots.kl_difference, report, difference_height(report))
    if len(set(report.domains)) > 1 and len(held) < 2:
        found[DOMAINS] = light_png(plots.kl_by_domain, report, domains_height(report))
    if family and len(family.reports) > 1:
        found[FAMILY] = light_png(plots.frontier, family, NAMED_HEIGHT, highlight=family.name_of(report))
    if comparison:
        ours = own_entry(comparison, report).name
        found[PEERS] = light_png(plots.frontier, comparison, NAMED_HEIGHT, highlight=ours)
        if len(comparison.entries) > 1:
            found[PEER_GAPS] = light_png(plots.kl_difference, comparison, difference_height(comparison), against=ours)
    return found


def _widths_image(member: str) -> str:
    return f"{IMAGE_FOLDER}/widths{'-' * bool(member)}{member}.png"


def body(subject: Subject, base_model: str | None, repo_id: str | None, about_source: list[str]) -> str:
    report, family, comparison, held, links = subject
    family = family or Family(report.checkpoint, {CHECKPOINT: report})
    name, member = base_model or report.model, family.name_of(report) or ""
    link = f"[{text(name)}](https://huggingface.co/{base_model})" if base_model else text(name)
    title = name if name != LOCAL_MODEL else repo_id or f"A {report.layout.config.get('model_type')} model"
    advice = report.recipe.configured_target.rules.advice(set(placed(report).assignment.values()), report.layout)
    plot = [f"![Size against KL, for each file of the family]({FAMILY})"] if len(family.reports) > 1 else []
    parts = [
        *_opening(subject, text(title.rpartition("/")[2]), link),
        f"{OWN_BEGINS}\n{OWN_ENDS}",
        *choosing(family, member, links),
        "## Use",
        *([f"These commands run {text(member)}. For another file, put its name there."] if len(held) > 1 else []),
        *loading(report, repo_id, held.get(member)),
        *map(text, advice),
        *prompt_format(report.checkpoint),
        "## Size and quality",
        *(_of_several(subject, name, plot) if len(held) > 1 else _of_one(report, name, held.get(member), plot)),
        *(about_peers(comparison, report) if comparison else []),
        "## Source and licence",
        " ".join(about_source),
        f"Measured with mixed-precision-workbench {version('mixed-precision-workbench')}.",
    ]
    return "\n\n".join(parts) + "\n"


def _opening(subject: Subject, title: str, link: str) -> list[str]:
    report, (source, ours) = subject.report, subject.report.rows()[:2]
    names = []
    if any("-MP-" in own.file for own in subject.held.values()):
        names.append(
            "A name such as Q4_K_M gives a file's size, which is about that of llama.cpp's stock file of that name. "
            "MP says that the mix is not the stock one: each tensor's type was chosen for this model."
        )
    if len(subject.held) > 1:
        sizes = sorted(own.results[0].bytes for own in subject.detailed.values())
        return [
            f"# {title} in GGUF" if not title.upper().endswith("GGUF") else f"# {title}",
            f"{len(sizes)} quantizations of {link} for llama.cpp and Ollama, from {size_text(sizes[0])} to "
            f"{size_text(sizes[-1])}. At 16 bits it has {size_text(source['bytes'])}.",
            *names,
        ]
    return [
        f"# {title} at {ours['file_bpw']:.2f} bits per weight",
        f"A quantization of {link} in the {report.recipe.target} format: **{size_text(ours['bytes'])}**, "
        f"{ours['bytes'] / source['bytes']:.0%} of the 16-bit size. That is {ours['file_bpw']:.2f} bits per weight "
        f"over the whole file, and {ours['bpw']:.2f} over the layers that can be quantized. "
        f"On {text(report.measured_on)}, its KL divergence from the source is **{nats(ours['kl'])}** nats per token, "
        f"and it picks the same next token {ours['top1']:.1%} of the time."
        + (f" Generating a token reads {size_text(read)} of weights." if (read := ours["bytes_per_token"]) else ""),
        *names,
    ]


def _of_one(report: Report, model: str, download: Download | None, family_plot: list[str]) -> list[str]:
    """Return the evidence for a repository that holds one checkpoint."""
    has_baselines, detail = len(report.results) > 1, [_HOW_KL, _conditions(report)]
    if has_baselines:
        detail += [_about_baselines(report), _PAIRED, f"![Each baseline's KL minus this checkpoint's]({GAINS})"]
        detail.append(markdown.table(report.gain_table()))
    if len(set(report.domains)) > 1:
        detail += [f"![KL by kind of text]({DOMAINS})", markdown.table(report.domain_table())]
    return [
        *_figures(report),
        *([f"![Size against KL, for this checkpoint and its baselines]({FRONTIER})"] if has_baselines else []),
        *family_plot,
        *([] if report.tasks else [_NO_TASK]),
        *markdown.folded("How it was measured", detail),
        *markdown.folded("How it was made", _making(report, model, download, "")),
    ]


def _of_several(subject: Subject, model: str, family_plot: list[str]) -> list[str]:
    """Return the evidence for a repository of several GGUFs."""
    reports = dict(sorted(subject.detailed.items(), key=lambda item: item[1].results[0].bytes))
    parts = [f"All files were measured on the same {text(subject.report.measured_on)}.", *family_plot]
    if (stock := _stock_table(reports)).rows:
        parts += ["Each beside llama.cpp's stock file of the same name:", markdown.table(stock)]
    behaviours = {name: own.results[0].behaviour for name, own in reports.items()}
    parts += _if_any(behaviour_table({subject.report.source.name: subject.report.source.behaviour} | behaviours))
    parts += [] if subject.report.tasks else [_NO_TASK]
    parts += markdown.folded("How they were measured", [_HOW_KL, _conditions(subject.report), _PAIRED])
    for name, report in reports.items():
        tables = _if_any(report.gain_table(), report.domain_table())
        detail = [*_figures(report), *([_about_baselines(report)] if report.results[1:] else []), *tables]
        detail += _making(report, model, subject.held[name], name)
        parts += markdown.folded(f"{name}: its baselines, and how it was made", detail)
    return parts


def _if_any(*tables: Table) -> list[str]:
    return [markdown.table(own) for own in tables if own.rows]


def _stock_table(reports: Mapping[str, Report]) -> Table:
    rows, winners = [], {"better": "ours", "worse": "stock"}
    for name, report in reports.items():
        for stock in (own for own in report.results if own.name == f"{STOCK}{name}"):
            sizes = size_text(report.results[0].bytes), size_text(stock.bytes)
            figures = nats(report.kl), nats(report.interval(stock).mean), report.gain(stock).text("+")
            rows.append((name, *sizes, *figures, winners.get(report.verdict(stock), "too close to call")))
    header = ("file", "our size", "stock size", "our KL", "stock KL", "stock minus ours [95% interval]", "lower KL")
    return Table(header, rows, (0, 6))


def _figures(report: Report) -> list[str]:
    tasks = ["Task scores, from lm-eval:", markdown.table(report.task_table())] if report.tasks else []
    verdict = text(" ".join([report.conclusion, *report.wider_menu]))
    return [
        verdict,
        markdown.table(report.quality_table(), bold=CHECKPOINT),
        *_if_any(report.behaviour_table()),
        *tasks,
    ]


def _making(report: Report, model: str, download: Download | None, member: str) -> list[str]:
    assignment, recipe = placed(report).assignment, report.recipe
    made_here = report.rounding is not None  # Else another tool wrote the checkpoint, and we only measured it.
    return [
        _method(recipe, report.layout, assignment)
        if made_here
        else "Another tool wrote and rounded this checkpoint. It has these widths.",
        f"![The width of each layer, by role and block]({_widths_image(member)})",
        markdown.table(_schemes(report, assignment)),
        *(reproducing(recipe, model, (download or Download()).recipe) if made_here else []),
    ]


def _conditions(report: Report) -> str:
    words = [f"Measured on {report.measured_on}, in {len(report.domains)} sequences of {report.seq_len}."]
    if report.text == OWN_TEXT:
        words.append("KL on text unlike that can be several times as high.")
    words += report.caveats
    if report.conditions and report.conditions.checkpoint_dtype != report.conditions.precision:
        words.append(f"A runtime will compute in {report.conditions.checkpoint_dtype}, which adds a little KL.")
    words += filter(None, [report.recipe.configured_target.loading.uncounted])
    return text(" ".join(words))


def _about_baselines(report: Report) -> str:
    """All that differs between them and the checkpoint."""
    ours, facts, rounding = (
        report.results[0],
        report.recipe.facts,
        report.baseline_rounding,
    )
    words, which = [], "The baselines"
    if any(own.name.startswith(STOCK) for own in report.results):
        which = "The other baselines"
        words.append(f"The stock file is what llama-quantize makes{_IMATRIX * bool(facts.text_calibration)}.")
    if report.rounding == rounding:
        words.append(f"{which} use the same `{rounding}` rounding, and differ in their widths.")
    elif report.rounding:
        words.append(f"{which} differ in their widths, and have `{rounding}` rounding without the tuning.")
    else:
        words.append(f"{which} differ in their widths and in their rounding, which is plain `{rounding}`.")
    if ours.group_sizes is None:
        words.append("Their group sizes may differ too.")
    elif len(ours.group_sizes) > 1 or any(b.group_sizes != ours.group_sizes for b in report.results[1:]):
        words.append(f"Group sizes differ too: this checkpoint has {ours.groups}.")
    if facts.bits:
        words.append(f"The search chose among {', '.join(map(str, facts.bits))} bits.")
    if facts.pins:
        words.append("Pins on the blocks' layers do not apply to them.")
    if any(result.name == RULE_OF_THUMB for result in report.results):
        words.append("The rule-of-thumb mix widens layers in the order that llama.cpp's and mlx-lm's mixes favour.")
    return " ".join(words)


def _method(recipe: Recipe, layout: Layout, assignment: Assignment) -> str:
    facts, rounding, rules = recipe.facts, rounding_named(recipe.rounding), recipe.configured_target.rules
    lines = [f"- **Source:** {origin}"] if (origin := _origin(facts)) else []
    lines.append(f"- **Widths:** {_widths(facts)}")
    pins = facts.pins or {}
    for pin in sorted(set(pins.values()), key=str):
        pinned = brief((name for name, own in pins.items() if own == pin), 12)
        lines.append(f"- **Pinned at {text(pin_words(pin))}:** {text(pinned)}.")
    if any(x.is_input_embedding and x.name not in assignment and not rules.searches(x) for x in layout.layers):
        lines.append("- **Embedding:** left at 16 bits.")
    if recipe.layer_map.context.untied:
        lines.append("- **Head:** untied from the embedding, since the runtime quantizes the two only apart.")
    if blocks := recipe.layer_map.context.fp8_cache:
        lines.append(f"- **KV cache:** FP8 in blocks {', '.join(map(str, blocks))}, under the command above.")
    lines.append(f"- **Rounding:** `{rounding.name}`: {rounding.summary}.")
    lines.append(f"- **Calibration:** {_calibration(facts.text_calibration)}.")
    return "\n".join(lines)


def _origin(facts: Provenance) -> str | None:
    def at(name: str | None, revision: str | None) -> str:
        return text(f"{name} at commit {revision}" if revision else name)

    lineage = facts.lineage or Lineage()
    if lineage.form == "adapter":
        base = at(lineage.base_model, lineage.base_revision)
        adapter = f"the adapter {at(facts.model, lineage.revision)}" if lineage.revision else "a local adapter"
        return f"{adapter}, merged into {base}."
    if lineage.form == "memory":
        loaded = f", first loaded from {at(lineage.base_model, lineage.base_revision)}" if lineage.base_model else ""
        return f"a model in memory{loaded}."
    return f"{at(facts.model, lineage.revision)}." if lineage.revision else None


def _widths(facts: Provenance) -> str:
    if facts.budget_bytes is None:
        return f"the preset {text(facts.preset)}." if facts.preset else "given by a recipe, without a search."
    metric = recorded_metric(facts)
    basis = {
        KL: "cost in KL was predicted from one forward and backward pass",
        DATA_FREE: "cost in KL was estimated without data, from weight error and role priors",
    }.get(metric, f"cost was scored by {text(metric.label)}")
    words = (
        f"each layer's {basis}, and an exact knapsack chose among "
        f"{', '.join(map(str, facts.bits or ()))} bits within a budget of {facts.budget_bytes:,} bytes."
    )
    if facts.measured_prices:
        words += " The costs were first corrected by each option's rounding error on validation text."
    if facts.trials:
        words += f" Optuna then measured {counted(facts.trials, 'recipe')} on validation text, starting with that."
    if facts.objective:
        words += f" It minimised {text(facts.objective)}."
    if facts.winning_trial is not None:
        words += f" Trial {facts.winning_trial} won." if facts.winning_trial else " None beat the knapsack's own."
    if facts.searched_on:
        words += f" The search was made on {text(facts.searched_on)}, and replayed on this model."
    elif facts.predicted_kl is None and facts.schemes_hash is None:
        words += " The recipe or its settings have been changed since that search."
    return words


def _calibration(calibration: Calibration | None) -> str:
    if calibration is None:
        return "none"
    is_built_in = BUILT_IN_TEXT in (calibration.text, calibration.supplement)
    default = "the workbench's built-in text" if is_built_in else "text that the model wrote itself"
    default = "the text of another analysis" if calibration.borrowed else default
    origin = text(described(calibration.domains) or default)
    if calibration.own_samples:
        origin += f", and for the rounding {calibration.own_samples} more of {text(default)}"
    if None in (calibration.samples, calibration.seq_len, calibration.seed):
        return origin
    return f"{calibration.samples} sequences of {calibration.seq_len} tokens of {origin}, seed {calibration.seed}"


def _schemes(report: Report, assignment: Assignment) -> Table:
    layers, weights = Counter[Scheme](), Counter[Scheme]()
    for layer in report.layers:
        scheme = assignment.get(layer.name, FULL)
        layers[scheme] += 1
        weights[scheme] += layer.weights
    rows = [(s.label, f"{layers[s]:,}", f"{weights[s] / weights.total():.1%}") for s in sorted(layers)]
    return Table(("scheme (g: group size)", "layers", "share of weights"), rows)
