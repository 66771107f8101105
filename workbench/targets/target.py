"""A target format, as the parts that do its jobs."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace

from workbench.errors import WorkbenchError
from workbench.schemes.scheme import Scheme
from workbench.targets.capability import Capability, capability_from
from workbench.targets.codec import Codec, TensorCodec
from workbench.targets.config_format import ConfigFormat
from workbench.targets.loading import Loading
from workbench.targets.rules import SchemeRules


@dataclass(frozen=True)
class Target:
    rules: SchemeRules
    config: ConfigFormat
    codec: Codec
    loading: Loading = Loading()  # noqa: RUF009 (a tuple)

    @classmethod
    def of(cls, rules: SchemeRules, config: type[ConfigFormat], codec: type[Codec], loading: Loading) -> "Target":
        config_format = config(rules)
        return cls(rules, config_format, codec(config_format), loading)

    @property
    def name(self) -> str:
        return self.rules.name

    @property
    def decoder(self) -> TensorCodec:
        """For reading a folder whose config.json names this format."""
        if not isinstance(self.codec, TensorCodec):
            raise WorkbenchError(f"A {self.name} checkpoint is one file, and has no config.json. Give that file.")
        return self.codec

    def with_act_bits(self, act_bits: int) -> "Target":
        """A copy that offers the schemes with inputs of this width."""
        if act_bits != 16 and not (act_bits == 4 and self.rules.rounds_inputs):
            raise WorkbenchError(
                f"{self.name} has no {act_bits}-bit activations. "
                "--act-bits is 16, or 4 for the modelopt and compressed-tensors targets."
            )
        rules = copy.copy(self.rules)
        rules.act_bits = act_bits
        return replace(self, rules=rules)

    def with_capability(self, capability: Capability) -> "Target":
        """A copy whose rules leave out the GPUs that are older than this."""
        rules = copy.copy(self.rules)
        rules.capability = capability_from(capability)
        return replace(self, rules=rules)

    def without_calibration(self) -> "Target":
        """A copy that offers schemes with stored input scales only where `act_bits` asks for them."""
        rules = copy.copy(self.rules)
        rules.calibrates = False
        return replace(self, rules=rules)

    def suited_to(self, schemes: Iterable[Scheme]) -> "Target":
        """Offering 4-bit activations if any of `schemes` has them."""
        return self.with_act_bits(4 if self.rules.rounds_inputs and any(s.act_bits == 4 for s in schemes) else 16)
