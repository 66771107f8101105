"""What `check` reports."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from workbench.checkpoint.header import DTYPES
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.util.names import brief


class Finding(NamedTuple):
    """Something that will fail, or run badly, in the target's runtime."""

    severity: str  # "error" or "warning"
    modules: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.severity}: {self.modules}: {self.problem} {self.remedy}".rstrip()


def findings_by(severity: str, reasons: Mapping[str, str | None], remedy: str) -> list[Finding]:
    """One finding for each distinct reason."""
    grouped: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        if reason:
            grouped.setdefault(reason, []).append(name)
    return [Finding(severity, brief(names), f"{reason}.", remedy) for reason, names in grouped.items()]


# Finding stored scales that are not finite. Only the scales are read, and without torch.

_SCALE = re.compile(r"[._](scales?|biases|scale_?2|scale_inv|input_amax)$")
# A value is NaN or infinite if it has all of these bits.
_NOT_FINITE = {"F32": 0x7F800000, "BF16": 0x7F80, "F16": 0x7C00, "F8_E4M3": 0x7F, "F8_E5M2": 0x7C, "F8_E8M0": 0xFF}
_CHUNK_BYTES = 2**24


def scale_findings(files: TensorFiles) -> list[Finding]:
    on_hub = files.unfetched  # A check downloads no weights.
    scales = [x for x in files.tensors.values() if x.dtype in _NOT_FINITE and _SCALE.search(x.name)]
    reasons = {x.name: _fault(files, x.name) for x in scales if x.file not in on_hub}
    findings = findings_by("error", reasons, "Download or write the checkpoint again.")
    if len(reasons) < len(scales):
        problem = "they are still on the Hub, so their values were not checked."
        findings.append(Finding("warning", "the scales", problem, "Download the checkpoint, and check its folder."))
    return findings


def _fault(files: TensorFiles, name: str) -> str | None:
    path, tensor = files.locate(name)
    bits, width = _NOT_FINITE[tensor.dtype], DTYPES[tensor.dtype][1]
    with path.open("rb") as stream:
        stream.seek(tensor.start)
        for start in range(0, tensor.nbytes, _CHUNK_BYTES):
            values = np.frombuffer(stream.read(min(_CHUNK_BYTES, tensor.nbytes - start)), f"<u{width}")
            if (values & bits == bits).any():
                return "some of these scales are NaN or infinite, and so the model's output will be"
            if name.endswith("_global_scale") and not values.all():
                return "this scale is zero, and the runtime divides by it"
    return None
