"""A target format, as the parts that do its jobs."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import Wording, WorkbenchError
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.targets.codec import Codec, TensorCodec
from workbench.targets.config_format import ConfigFormat
from workbench.targets.loading import (
    IN_VLLM,
    OLDEST,
    RUNTIMES,
    Capability,
    UsageSnippets,
    capability_from,
    runtime_from,
)
from workbench.targets.rules import SchemeRules
from workbench.util.console import size_text


@dataclass(frozen=True)
class Target:
    rules: SchemeRules
    config: ConfigFormat
    codec: Codec
    loading: UsageSnippets = UsageSnippets()  # noqa: RUF009 (a tuple)

    @classmethod
    def of(cls, rules: SchemeRules, config: type[ConfigFormat], codec: type[Codec], loading: UsageSnippets) -> "Target":
        config_format = config(rules)
        return cls(rules, config_format, codec(config_format), loading)

    @property
    def name(self) -> str:
        return self.rules.name

    @property
    def serves_vllm(self) -> bool:
        return IN_VLLM in self.rules.runtimes

    @property
    def takes_template(self) -> bool:
        """Whether its file holds the tokenizer and settings, so that sizes are exact only for a completed layout."""
        return type(self.codec).completed is not Codec.completed

    @property
    def decoder(self) -> TensorCodec:
        """The codec for reading a folder whose config.json names this format."""
        if not isinstance(self.codec, TensorCodec):
            raise WorkbenchError(f"A {self.name} checkpoint is one file, and has no config.json. Give that file.")
        return self.codec

    def with_act_bits(self, act_bits: int) -> "Target":
        """A copy that offers the schemes with inputs of this width."""
        if act_bits not in (16, *self.rules.input_widths):
            raise WorkbenchError(
                f"{self.name} has no {act_bits}-bit activations to ask for. "
                + Wording("{act_bits} is 16, 8 for compressed-tensors, or 4 for that and modelopt.")
            )
        return self._with(act_bits=act_bits)

    def with_custom(self, custom: Collection[Scheme], built_in: Collection[int] | None = None) -> "Target":
        """A copy that offers these schemes, and at their widths nothing else unless they are among `built_in`."""
        if custom and self.rules.written:
            raise WorkbenchError(
                f"{next(iter(custom)).label} is a custom scheme, which no runtime can load, so it cannot be written "
                f"as {self.name}. " + Wording("Search and measure it with {target:simulated}.")
            )
        alone = frozenset(s.bits for s in custom if built_in is not None and s.bits not in built_in)
        return self._with(custom=tuple(custom), custom_only=alone)

    def require_written(self) -> None:
        if not self.rules.written:
            raise not_written()

    def with_everything(self) -> "Target":
        """A copy that offers every grid that the runtime loads."""
        return self._with(everything=True)

    def with_capability(self, capability: Capability) -> "Target":
        """A copy whose rules leave out the GPUs that are older than this."""
        if (floor := capability_from(capability)) != OLDEST and not self.serves_vllm:
            raise WorkbenchError(
                Wording("{capability} names the oldest GPU for vLLM, ")
                + f"and the {self.name} target is for {self.loading.runtimes}. Leave it out."
            )
        return self._with(capability=floor)

    def for_runtime(self, runtime: str | None) -> "Target":
        """A copy whose files have to be right in this runtime alone, or with None in all that the target names."""
        if (runtime := runtime_from(runtime)) is None:
            return self
        if runtime not in self.rules.runtimes:
            raise WorkbenchError(
                f"The {self.name} target is for {self.loading.runtimes}, and not for {RUNTIMES[runtime]}. "
                + Wording("Leave out {runtime}, or use {target:autoround} or compressed-tensors.")
            )
        narrowed = self._with(runtime=runtime, fp8_cache=self.rules.fp8_cache and runtime == IN_VLLM)
        return replace(narrowed, loading=self.loading._replace(runtimes=RUNTIMES[runtime]))

    def without_calibration(self) -> "Target":
        """A copy that offers schemes with stored input scales only where `act_bits` asks for them."""
        return self._with(calibrates=False)

    def suited_to(self, schemes: Collection[Scheme]) -> "Target":
        """A copy that offers the custom ones of `schemes`, and the narrowest activations that any has.

        FP8 has its own activations whatever was asked.
        """
        widths = {scheme.act_bits for scheme in schemes if scheme.act_bits == 4 or scheme.integer_inputs}
        target = self.with_custom(sorted({*self.rules.custom, *(scheme for scheme in schemes if scheme.custom)}))
        return target.with_act_bits(min(widths & set(self.rules.input_widths), default=16))

    def _with(self, **settings: object) -> "Target":
        rules = copy.copy(self.rules)
        vars(rules).update(settings)
        return replace(self, rules=rules)


def not_written() -> WorkbenchError:
    return WorkbenchError(
        "The simulated target is never written, since no runtime loads it. Measure its recipes with `wb.evaluate` or "
        "`wb.compare`, or get the model from `wb.simulate`. " + Wording("To write a checkpoint, use another {target}.")
    )


# Exact sizes from shapes alone.


class Size(NamedTuple):
    bytes: int  # Of all files of tensors, headers included.
    bpw: float  # Over the searched or quantized layers, scales and zero points included.

    def __str__(self) -> str:
        return f"{size_text(self.bytes)}, {self.bpw:.3f} bits per weight"


@lru_cache(maxsize=8)
def _remembered(layout: Layout, codec: Codec) -> tuple[int, Callable[[Layer, Scheme], tuple[int, int]]]:
    """Shared by all sizers of a model, since every search, fit and click in the explorer makes one."""
    return codec.fixed_bytes(layout), cache(lambda layer, scheme: codec.layer_bytes(layer, scheme, layout))


class Sizer:
    def __init__(self, layout: Layout, target: Target) -> None:
        self.layout, self.target = layout, target
        self.fixed, self._layer_bytes = _remembered(layout, target.codec)

    def split(self, layers: Iterable[Layer], scheme: Scheme) -> tuple[int, int]:
        """Bytes of data and of header for these layers."""
        data = header = 0
        for layer, count in self.layout.tally(layers).items():
            own_data, own_header = self._layer_bytes(layer, scheme)
            data, header = data + count * own_data, header + count * own_header
        return data, header

    def bytes(self, layers: Iterable[Layer], scheme: Scheme) -> int:
        return sum(self.split(layers, scheme))

    def read_share(self, layer: Layer) -> float:
        """How much of a layer generating one token reads. Of an embedding it is one row, unless it is also the head."""
        if layer.kind == "expert":
            return self.layout.active_share
        if layer.kind == "embedding":
            return 1.0 if layer.is_input_embedding and self.layout.tied else 1 / layer.rows
        return 0.0 if layer.kind == "tower" or self.layout.is_extra(layer.name) else 1.0

    def read_per_token(self, assignment: Assignment) -> int:
        """Bytes of weights that generating one token for one sequence reads, which bounds its speed."""
        counts = self._counts(assignment).items()
        return round(sum(n * self.read_share(x) * self._layer_bytes(x, s)[0] for (x, s), n in counts))

    def _counts(self, assignment: Assignment) -> dict[tuple[Layer, Scheme], int]:
        names = self.layout.representatives
        counts = Counter(zip(names.values(), map(assignment.get, names), strict=True))
        found = Counter[tuple[Layer, Scheme]]()
        for (name, scheme), count in counts.items():
            found[self.layout.by_name[name], scheme or FULL] += count
        return found

    def size(self, assignment: Assignment) -> Size:
        total, counted, weights = self.fixed, 0, 0
        for (layer, scheme), count in self._counts(assignment).items():
            data, header = self._layer_bytes(layer, scheme)
            total += count * (data + header)
            if scheme.quantized or self.target.rules.searches(layer):
                counted, weights = counted + count * data, weights + count * layer.weights
        return Size(total, 8 * counted / max(weights, 1))
