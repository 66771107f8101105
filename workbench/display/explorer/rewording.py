"""Messages that were written for the command line, in the explorer's own terms."""

import re

from workbench.util.console import size_text

_CONTROLS = {
    "bits": "Widths",
    "group-sizes": "Groups",
    "target": "Target",
    "rounding": "Rounding",
    "act-bits": "Inputs",
    "embedding": "“Embedding and head”",
}
_ARGUMENTS = (
    "head",
    "capability",
    "runtime",
    "tensor-parallel",
    "gguf-base",
    "model",
    "device",
    "max-memory",
    "trust-remote-code",
)
_FLAG = re.compile(rf"(?<![^\s(`])--(bits all|{'|'.join([*_CONTROLS, *_ARGUMENTS])})(?![\w-])")
_LISTED = re.compile(r"(--(?:target|bits) [\w-]+) (?=--(?:bits|embedding))")
_BYTES = re.compile(r"(?<![\w,.])(\d{1,3}(?:,\d{3})+) bytes")


def reworded(text: str) -> str:
    if text.startswith("vllm serve"):  # Its flags are vLLM's.
        return text

    def named(flag: re.Match[str]) -> str:
        return "all widths" if flag[1] == "bits all" else _CONTROLS.get(flag[1], f"{flag[1].replace('-', '_')}=")

    return _BYTES.sub(
        lambda found: size_text(int(found[1].replace(",", ""))), _FLAG.sub(named, _LISTED.sub(r"\1, ", text))
    )
