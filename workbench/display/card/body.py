"""The card's words and pictures."""

from collections import Counter
from importlib.metadata import version
from typing import NamedTuple

from workbench.checkpoint.source import Lineage
from workbench.display import plots, tables
from workbench.display.card import markdown, usage
from workbench.display.card.beside import FAMILY, PEER_GAPS, PEERS, PICTURE_FOLDER, about_family, about_peers, own_entry
from workbench.display.card.markdown import text
from workbench.display.figures import placed
from workbench.display.layer_grid import LayerGrid
from workbench.display.plots.canvas import light_png
from workbench.display.plots.frontiers import HEIGHT, NAMED_HEIGHT
from workbench.display.plots.maps import map_height
from workbench.display.plots.measured import difference_height, domains_height
from workbench.display.wording import counted, nats
from workbench.evaluation.comparison import Comparison
from workbench.evaluation.family import Family
from workbench.evaluation.report import CHECKPOINT, OWN_TEXT, Report
from workbench.recipe.baselines import RULE_OF_THUMB
from workbench.recipe.provenance import BUILT_IN_TEXT, LOCAL_MODEL, Calibration, Provenance, described
from workbench.recipe.recipe import Recipe
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.util.console import size_text
from workbench.util.names import brief

FRONTIER, GAINS, DOMAINS, WIDTHS = (f"{PICTURE_FOLDER}/{x}.png" for x in ("frontier", "paired", "domains", "widths"))
_HOW_KL = (
    "The figure is KL(source ‖ checkpoint) between the two distributions of the next token, over "
    "the whole vocabulary, averaged over all tokens of the text. It is in nats, and lower is closer to the source. "
    "The workbench decoded the written files, and ran those weights in the source's architecture."
)


class Subject(NamedTuple):
    report: Report
    family: Family | None
    comparison: Comparison | None


def pictures(subject: Subject) -> dict[str, bytes]:
    report, family, comparison = subject
    rows = len(LayerGrid.of_recipes(placed(report).layout, placed(report).assignment).roles)
    found = {WIDTHS: light_png(plots.bit_map, report, map_height(rows))}
    if len(report.results) > 1:
        found[FRONTIER] = light_png(plots.frontier, report, HEIGHT)
        found[GAINS] = light_png(plots.kl_difference, report, difference_height(report))
    if len(set(report.domains)) > 1:
        found[DOMAINS] = light_png(plots.kl_by_domain, report, domains_height(report))
    if family:
        found[FAMILY] = light_png(plots.frontier, family, NAMED_HEIGHT, highlight=family.name_of(report))
    if comparison:
        ours = own_entry(comparison, report).name
        found[PEERS] = light_png(plots.frontier, comparison, NAMED_HEIGHT, highlight=ours)
        if len(comparison.entries) > 1:
            found[PEER_GAPS] = light_png(plots.kl_difference, comparison, difference_height(comparison), against=ours)
    return found


def body(subject: Subject, base_model: str | None, repo_id: str | None, about_source: list[str]) -> str:
    report, family, comparison = subject
    assignment, recipe = placed(report).assignment, report.recipe
    source, ours = report.rows()[:2]
    name = base_model or report.model
    link = f"[{text(name)}](https://huggingface.co/{base_model})" if base_model else text(name)
    title = name if name != LOCAL_MODEL else repo_id or f"A {report.layout.config.get('model_type')} model"
    made_here = report.rounding is not None  # Else another tool wrote the checkpoint, and we only measured it.
    parts = [
        f"# {text(title.rpartition('/')[2])} at {ours['file_bpw']:.2f} bits per weight",
        f"A quantization of {link} in the {recipe.target} format: **{size_text(ours['bytes'])}**, "
        f"{ours['bytes'] / source['bytes']:.0%} of the 16-bit size. That is {ours['file_bpw']:.2f} bits per weight "
        f"over the whole file, and {ours['bpw']:.2f} over the layers that can be quantized. "
        f"On {text(report.measured_on)}, its KL divergence from the source is **{nats(ours['kl'])}** nats per token, "
        f"and it picks the same next token {ours['top1']:.1%} of the time."
        + (f" Generating a token reads {size_text(read)} of weights." if (read := ours["bytes_per_token"]) else ""),
        text(tables.verdict(report)),
        *(about_family(family, report) if family else []),
        "## Size and quality",
        *_quality(report),
        *(about_peers(comparison, report) if comparison else []),
        "## Use",
        *usage.loading(report, repo_id),
        *map(text, recipe.configured_target.rules.advice(set(assignment.values()), report.layout)),
        "## Method",
        _method(recipe) if made_here else "Another tool wrote and rounded this checkpoint. It has these widths.",
        f"![The width of each layer, by role and block]({WIDTHS})",
        markdown.table(_schemes(report, assignment)),
        *(["## Reproduce", *usage.reproducing(recipe, name)] if made_here else []),
        "## Source and licence",
        " ".join(about_source),
        f"Measured with mixed-precision-workbench {version('mixed-precision-workbench')}.",
    ]
    return "\n\n".join(parts) + "\n"


def _quality(report: Report) -> list[str]:
    parts = [
        markdown.table(tables.quality_table(report), bold=CHECKPOINT),
        f"{_HOW_KL} Sizes are of the files of weights. Bits per weight include scales and zero points.",
        _conditions(report),
    ]
    if len(report.results) > 1:
        parts += [f"![Size against KL, for this checkpoint and its baselines]({FRONTIER})", _about_baselines(report)]
        parts.append(
            "The intervals above mostly show how windows of text differ, which is the same for all rows. The verdict "
            "rests on the differences in each window, so it can be clear where those intervals overlap."
        )
        parts += [f"![Each baseline's KL minus this checkpoint's]({GAINS})", markdown.table(tables.gain_table(report))]
    if len(set(report.domains)) > 1:
        parts.append(f"![KL by kind of text]({DOMAINS})")
        parts.append(markdown.table(tables.domain_table(report)))
    if (tasks := tables.task_table(report)).rows:
        parts += ["Task scores, from lm-eval:", markdown.table(tasks, words=2)]
    else:
        parts.append("No task was scored. KL shows how closely this model follows its source, not how good either is.")
    return parts


def _conditions(report: Report) -> str:
    words = [f"Measured on {report.measured_on}, in {len(report.domains)} windows of {report.seq_len}."]
    if report.text == OWN_TEXT:
        words.append("KL on other text, such as another language, can be several times as high.")
    words += report.caveats
    if report.conditions and report.conditions.checkpoint_dtype != report.conditions.precision:
        words.append(f"A runtime will use {report.conditions.checkpoint_dtype}, whose own rounding is not counted.")
    words += filter(None, [report.recipe.configured_target.loading.uncounted])
    return text(" ".join(words))


def _about_baselines(report: Report) -> str:
    """All that differs between them and the checkpoint."""
    ours, facts, rounding = report.results[0], report.recipe.facts, report.recipe.rounding
    if report.rounding:
        words = [f"The baselines use the same `{rounding}` rounding, and differ in their widths."]
    else:
        words = [f"The baselines differ in their widths and in their rounding, which is plain `{rounding}`."]
    if ours.group_sizes is None:
        words.append("Their group sizes may differ too.")
    elif len(ours.group_sizes) > 1 or any(b.group_sizes != ours.group_sizes for b in report.results[1:]):
        words.append(f"Group sizes differ too: this checkpoint has {tables.groups(ours)}.")
    if facts.bits:
        words.append(f"The search chose among {', '.join(map(str, facts.bits))} bits; a baseline may have any width.")
    if facts.pins:
        words.append("Pins on the blocks' layers do not apply to them.")
    if any(result.name == RULE_OF_THUMB for result in report.results):
        words.append("The rule-of-thumb mix widens layers in the order that llama.cpp's and mlx-lm's mixes favour.")
    return " ".join(words)


def _method(recipe: Recipe) -> str:
    facts, rounding = recipe.facts, rounding_named(recipe.rounding)
    lines = [f"- **Source:** {origin}"] if (origin := _origin(facts)) else []
    lines.append(f"- **Widths:** {_widths(facts)}")
    pins = facts.pins or {}
    for bits in sorted(set(pins.values())):
        pinned = brief((name for name, own in pins.items() if own == bits), 12)
        lines.append(f"- **Pinned at {text(bits)} bits:** {text(pinned)}.")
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
    basis = "predicted from one forward and backward pass"
    basis = "estimated without data, from weight error and role priors" if facts.data_free else basis
    words = (
        f"each layer's cost in KL was {basis}, and an exact knapsack spent "
        f"{facts.budget_bytes:,} bytes on widths of {', '.join(map(str, facts.bits or ()))} bits."
    )
    if facts.measured_prices:
        words += " The costs were first corrected by each option's rounding error on validation text."
    if facts.trials:
        words += f" Optuna then measured {counted(facts.trials, 'recipe')} on validation text."
    if facts.objective:
        words += f" It minimised {text(facts.objective)}."
    if facts.winning_trial is not None:
        words += f" Trial {facts.winning_trial} won." if facts.winning_trial else " None beat the knapsack's own."
    if facts.searched_on:
        words += f" The search was made on {text(facts.searched_on)}, and replayed on this model."
    elif facts.predicted_kl is None:
        words += " The recipe or its settings have been changed since that search."
    return words


def _calibration(calibration: Calibration | None) -> str:
    if calibration is None:
        return "none"
    is_built_in = BUILT_IN_TEXT in (calibration.text, calibration.supplement)
    default = "the workbench's built-in text" if is_built_in else "text that the model wrote itself"
    origin = text(described(calibration.domains) or default)
    if calibration.own_samples:
        origin += f", and for the rounding {calibration.own_samples} more of {text(default)}"
    if None in (calibration.samples, calibration.seq_len, calibration.seed):
        return origin
    return f"{calibration.samples} windows of {calibration.seq_len} tokens of {origin}, seed {calibration.seed}"


def _schemes(report: Report, assignment: Assignment) -> tables.Table:
    layers, weights = Counter[Scheme](), Counter[Scheme]()
    for layer in report.layers:
        scheme = assignment.get(layer.name, FULL)
        layers[scheme] += 1
        weights[scheme] += layer.weights
    rows = [(s.label, f"{layers[s]:,}", f"{weights[s] / weights.total():.1%}") for s in sorted(layers)]
    return tables.Table(("scheme (g: group size)", "layers", "share of weights"), rows)
