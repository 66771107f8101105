"""The sweep's outcomes as the table in docs/models.md."""

import re
from collections import Counter

from tests.sweep.sweeping import TARGETS

START, END = "<!-- The sweep writes from here. -->", "<!-- The sweep writes up to here. -->"
# Words of a refusal, and its short form. The first that matches is used.
REASONS = {
    "is an encoder": "no causal model",
    "cannot convert .* is not supported": "not in llama.cpp",
    "The converter in ": "the converter fails",
    "llama.cpp cannot load": "llama.cpp cannot load the converter's file",
    "llama.cpp's converter": "the converter's file is not the model's",
    "llama.cpp would not run": "llama.cpp runs it otherwise",
    "MLX's names": "not known",
    "mlx-lm|mlx-vlm": "MLX runs it otherwise",
    "on text alone": "needs more than text",
    "one at a time": "blocks cannot be measured",
    "cannot measure them": "experts cannot be measured",
    r"only as 16-bit stacks|has removed them|not replace \w+Experts|no place for an": "experts are not replaced",
    "dtype of a buffer": "fails when run",
    "weighs the outputs": "experts are run wrongly",
    "no layer can be packed": "Linears are not replaced",
    "cannot convert|would not load": "a tensor would not load",
    "patches its attention": "attention is run wrongly",
    "no decoder blocks|hold no Linear": "no list of blocks",
    "has no tensor": "a parameter has no tensor",
}


def cell(outcome):
    if "kl" in outcome:
        needed = ["`--runtime transformers`"] * bool(outcome["runtime"]) + ["`--text`"] * (not outcome["writes"])
        needed += ["`--llama-cpp`"] * outcome["converted"]
        return f"works: with {' and '.join(needed)}" if needed else "works"
    if "fault" in outcome:
        return "**fault**"
    return next(
        (f"refused: {short}" for words, short in REASONS.items() if re.search(words, outcome["refused"])), "refused"
    )


def agreement(outcomes, targets, words):
    written = (own[target] for own in outcomes.values() for target in targets if "kl" in own[target])
    gaps = sorted(abs(own["loader_kl"] / own["kl"] - 1) for own in written)
    return f"Over {len(gaps)} {words} by {100 * gaps[len(gaps) // 2]:.1g}% at the median and by {gaps[-1]:.1%} at most."


def rendered(outcomes):
    built = {name: outcome for name, outcome in sorted(outcomes.items()) if "unbuilt" not in outcome}
    rows = {}
    for name, outcome in built.items():
        rows.setdefault(tuple(cell(outcome[target]) for target in TARGETS), []).append(f"`{name}`")
    counts = [Counter(cell(outcome[target]).partition(":")[0] for outcome in built.values()) for target in TARGETS]
    totals = (f"{own['works']} work, {own['refused']} refused, {own['**fault**']} faults" for own in counts)
    lines = [["`model_type`", *(f"`{target}`" for target in TARGETS)], ["---"] * (len(TARGETS) + 1)]
    lines += [[f"All {len(built)}", *totals]]
    lines += [[", ".join(rows[cells]), *cells] for cells in sorted(rows, key=lambda c: ([x != "works" for x in c], c))]
    served = Counter(own.get("vllm") for outcome in built.values() for own in outcome.values())
    unbuilt = [f"`{name}`" for name in sorted(outcomes.keys() - built.keys())]
    return "\n".join(
        [
            *(f"| {' | '.join(line)} |" for line in lines),
            "",
            agreement(built, TARGETS[:-1], "checkpoints our KL differs from the loader's"),
            agreement(built, TARGETS[-1:], "GGUF files it differs from llama.cpp's"),
            "",
            f"vLLM has code of its own for {served.total() - served[None]} of those that need no `--runtime`. It gives "
            f"our logits for {served['right']}, fills every parameter that it fills from the source for "
            f"{served['loads']} more, and stops with an error on {served['raises']}.",
            "",
            f"These {len(unbuilt)} types are untried, as the sweep has no small model of them: {', '.join(unbuilt)}.",
        ]
    )


def write(page, outcomes):
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    page.write_text(f"{before}{START}\n\n{rendered(outcomes)}\n\n{END}{rest.partition(END)[2]}", encoding="utf-8")
