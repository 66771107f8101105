"""A target format, as the parts that do its jobs."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace

from workbench.errors import WorkbenchError
from workbench.schemes.scheme import Scheme
from workbench.targets.capability import OLDEST, Capability, capability_from
from workbench.targets.codec import Codec, TensorCodec
from workbench.targets.config_format import ConfigFormat
from workbench.targets.loading import IN_VLLM, RUNTIMES, Loading, runtime_from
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
    def serves_vllm(self) -> bool:
        return IN_VLLM in self.rules.runtimes

    @property
    def decoder(self) -> TensorCodec:
        """For reading a folder whose config.json names this format."""
        if not isinstance(self.codec, TensorCodec):
            raise WorkbenchError(f"A {self.name} checkpoint is one file, and has no config.json. Give that file.")
        return self.codec

    def with_act_bits(self, act_bits: int) -> "Target":
        """A copy that offers the schemes with inputs of this width."""
        if act_bits not in (16, *self.rules.input_widths):
            raise WorkbenchError(
                f"{self.name} has no {act_bits}-bit activations to ask for. "
                "--act-bits is 16, 8 for compressed-tensors, or 4 for that and modelopt."
            )
        return self._with(act_bits=act_bits)

    def with_everything(self) -> "Target":
        """A copy that offers every grid that the runtime loads."""
        return self._with(everything=True)

    def with_capability(self, capability: Capability) -> "Target":
        """A copy whose rules leave out the GPUs that are older than this."""
        if (floor := capability_from(capability)) != OLDEST and not self.serves_vllm:
            raise WorkbenchError(
                f"--capability names the oldest GPU for vLLM, and the {self.name} target is for "
                f"{self.loading.runtimes}. Leave it out."
            )
        return self._with(capability=floor)

    def for_runtime(self, runtime: str | None) -> "Target":
        """A copy whose files have to be right in this runtime alone, or with None in all that the target names."""
        if (runtime := runtime_from(runtime)) is None:
            return self
        if runtime not in self.rules.runtimes:
            raise WorkbenchError(
                f"The {self.name} target is for {self.loading.runtimes}, and not for {RUNTIMES[runtime]}. "
                "Leave out --runtime, or use --target autoround or compressed-tensors."
            )
        narrowed = self._with(runtime=runtime, fp8_cache=self.rules.fp8_cache and runtime == IN_VLLM)
        return replace(narrowed, loading=self.loading._replace(runtimes=RUNTIMES[runtime]))

    def without_calibration(self) -> "Target":
        """A copy that offers schemes with stored input scales only where `act_bits` asks for them."""
        return self._with(calibrates=False)

    def suited_to(self, schemes: Iterable[Scheme]) -> "Target":
        """Offering the narrowest activations that any of `schemes` has. FP8 has its own whatever was asked."""
        widths = {scheme.act_bits for scheme in schemes if scheme.act_bits == 4 or scheme.integer_inputs}
        return self.with_act_bits(min(widths & set(self.rules.input_widths), default=16))

    def _with(self, **settings: object) -> "Target":
        rules = copy.copy(self.rules)
        vars(rules).update(settings)
        return replace(self, rules=rules)
