"""What a search may choose, and the size of each choice. Shapes are all that this needs."""

import copy
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from workbench.checkpoint.layout import Layer, Layout, as_written
from workbench.errors import Wording, WorkbenchError, warn
from workbench.recipe.fitting import nearest_legal, require_right, require_supported, split_error, why_group_unsupported
from workbench.schemes.custom import split_menu
from workbench.schemes.scheme import ALL, DEFAULT_GROUP_SIZES, FULL, Pin, Scheme, pin_words
from workbench.sensitivity.metrics import KL, Metric
from workbench.targets import target_named
from workbench.targets.gguf.sizes import PLAIN, size_named, stock_bytes
from workbench.targets.layer_map import selected
from workbench.targets.loading import OLDEST, capability_from, runtime_from
from workbench.targets.rules import require_tensor_parallel
from workbench.targets.target import Size, Sizer, Target
from workbench.util.console import parse_budget, size_text
from workbench.util.names import brief, no_match_error

Choice = Sequence[int]  # An option's index for each decision.
_LOW_BUDGET = "4bpw"


@dataclass(frozen=True)
class Constraints:
    """What the user allows a search. A new field needs a default that searches as before: see `problem_of`."""

    target: str = "autoround"
    bits: Sequence[int] | str | None = None  # The built-in widths, or ALL. None: the target's usual ones.
    group_sizes: Sequence[int] | None = None  # None: the usual ones, or with all schemes all of the target's.
    pins: Mapping[str, Pin] = field(default_factory=dict)  # Where patterns overlap, the later wins.
    fuse: bool = True
    tensor_parallel: int = 1
    head: bool | None = None  # None: where every runtime of the target loads it packed.
    act_bits: int = 16
    capability: float = OLDEST
    embedding: bool = False
    fp8_cache: tuple[int, ...] = ()  # These blocks' KV cache is in FP8, at a cost in KL that no choice changes.
    runtime: str | None = None  # None: all of the target's.
    custom: tuple[Scheme, ...] = ()  # The user's own schemes, which were given among the widths.

    def changed(self, given: Mapping[str, Any]) -> "Constraints":
        """Return a copy with the constraints among a public function's arguments. One that is None changes nothing."""
        readers: dict[str, Any] = {"capability": capability_from, "runtime": runtime_from}
        own = {name: given[name] for name in self.__dataclass_fields__ if given.get(name) is not None}
        if not isinstance(own.get("bits", ""), str):
            own["bits"], own["custom"] = split_menu(own["bits"])
        elif "bits" in own:
            own["custom"] = ()
        return replace(self, **own | {name: read(own[name]) for name, read in readers.items() if name in own})

    @staticmethod
    def idle_under(target: Target) -> dict[str, Any]:
        """Return the defaults of the fields that this target has no use for."""
        rules = target.rules
        idle = {"runtime": not rules.runtimes, "capability": not target.serves_vllm}
        idle["group_sizes"] = not rules.chooses_groups
        return {name: getattr(Constraints, name) for name, is_idle in idle.items() if is_idle}


class LayerGroup(NamedTuple):
    """Layers that must share a scheme."""

    name: str
    layers: list[Layer]
    schemes: list[Scheme]
    sizes: np.ndarray  # Bytes, headers included.
    data_sizes: np.ndarray
    pin: Pin | None

    @property
    def pinned(self) -> bool:
        return self.pin is not None

    @property
    def role(self) -> str:
        first = self.layers[0]
        if first.container:
            return "experts" if self.name == first.container else first.role
        return "+".join(layer.role for layer in self.layers)


class Space:
    def __init__(self, layout: Layout, constraints: Constraints, metric: Metric = KL) -> None:
        """Only our own `metric` can score rounded inputs and the KV cache."""
        if constraints.act_bits < 16 and not metric.is_probe:
            raise WorkbenchError(
                f"{constraints.act_bits}-bit activations need calibration text, and cannot be scored by the metric "
                f"{metric.name}. " + Wording("Use a plain analysis of text, or drop {act_bits}.")
            )
        require_tensor_parallel(constraints.tensor_parallel)
        if isinstance(constraints.bits, str) and constraints.bits != ALL:
            raise WorkbenchError(f"Cannot read the widths {constraints.bits!r}. Give a list such as [4, 8], or 'all'.")
        self.source, self.constraints, self.metric = layout, constraints, metric
        target = (
            target_named(constraints.target).with_capability(constraints.capability).for_runtime(constraints.runtime)
        )
        target = target if metric.is_probe else target.without_calibration()
        if constraints.custom:
            target = target.with_custom(constraints.custom, [int(bits) for bits in constraints.bits or ()])
        target = target.with_everything() if constraints.bits == ALL else target
        self.target, rules = target.with_act_bits(constraints.act_bits), target.rules
        usual = rules.group_sizes if rules.everything else DEFAULT_GROUP_SIZES
        self.group_sizes = usual if constraints.group_sizes is None else constraints.group_sizes
        require_supported(self.target, layout, constraints.fuse)
        layout = self.layout = as_written(layout, constraints.embedding and rules.unties(layout), constraints.fp8_cache)
        self.sizer = Sizer(layout, self.target)
        self.notes: list[str] = []
        self.bits = self._usable_bits()
        self._check_group_sizes()
        self._check_ends()
        if constraints.head is None:
            menu = self.target.rules.menu(self.bits, self.group_sizes)
            head = rules.searches_head(self.source, menu, constraints.tensor_parallel)
            self.constraints = constraints = replace(constraints, head=head)
        self._narrowed: dict[tuple[str, str], list[LayerGroup]] = {}
        self._lost: dict[tuple[str, str], list[str]] = {}
        pins = self._pinned_layers()
        self.decisions: list[LayerGroup] = []
        self.fixed_bytes, unmeasured = self.sizer.fixed, dict[int, list[str]]()
        for name, layers in self.target.rules.choices(layout, constraints.fuse, pins).items():
            own = {pins[layer.name] for layer in layers if layer.name in pins}
            if self._searches(layers[0]) or own - {16}:
                self.decisions.append(self._decision(name, layers, own, pins, self.bits))
            elif not own and (width := self._unmeasured_width(layers)):
                self.decisions.append(self._decision(name, layers, own, pins, [width]))
                unmeasured.setdefault(width, []).append(name)
            else:
                self.fixed_bytes += self.sizer.bytes(layers, FULL)
        for width, names in unmeasured.items():
            self.notes.append(f"No text reaches {brief(names)}, so they get {width} bits unless they are pinned.")
        for (reason, outcome), decisions in self._narrowed.items():
            size = size_text(sum(int(decision.sizes.min()) for decision in decisions))
            self.notes.append(f"{brief(d.name for d in decisions)}: " + reason + f", so {outcome} (at least {size}).")
        for (reason, lost), names in self._lost.items():
            self.notes.append(f"{brief(names)}: " + reason + f", so {lost} bits are not offered.")
        self.weights = sum(layer.weights for decision in self.decisions for layer in decision.layers)
        # A scheme that a runtime would misread is offered only where its width has no other: the narrowest shows it.
        require_right(self.target, layout, self.assignment([0] * len(self.decisions)))

    @property
    def built_in_bits(self) -> list[int]:
        """The menu's widths without those at which it has only custom schemes."""
        return [bits for bits in self.bits if bits not in self.target.rules.custom_only]

    @property
    def sizes(self) -> list[np.ndarray]:
        return [decision.sizes for decision in self.decisions]

    @property
    def smallest(self) -> Size:
        return self.size([int(sizes.argmin()) for sizes in self.sizes])

    @property
    def largest(self) -> Size:
        return self.size([int(sizes.argmax()) for sizes in self.sizes])

    def restricted(self, options: Mapping[Layer, Collection[Scheme]]) -> "Space":
        """A copy that offers only those of its schemes that are in `options`."""
        space = copy.copy(self)
        space.decisions = []
        for decision in self.decisions:
            kept = [i for i, scheme in enumerate(decision.schemes) if scheme in options[decision.layers[0]]]
            schemes, sizes, data = [decision.schemes[i] for i in kept], decision.sizes[kept], decision.data_sizes[kept]
            space.decisions.append(decision._replace(schemes=schemes, sizes=sizes, data_sizes=data))
        return space

    def reaching(self, budget: str | float | None) -> "Space":
        """Return the space in which to spend a budget. A low one adds the lowest widths to a default menu."""
        lower = self.target.rules.low_bits if self.constraints.bits is None else ()
        if not lower or budget is None:
            return self
        is_low = self.asked_bytes(budget) < max(self.smallest.bytes, self.asked_bytes(_LOW_BUDGET))
        return self._with_bits(lower) if is_low else self

    def _with_bits(self, more: Sequence[int]) -> "Space":
        return Space(self.source, replace(self.constraints, bits=sorted([*more, *self.built_in_bits])), self.metric)

    def with_cache(self, blocks: Collection[int]) -> "Space":
        """A copy in which these blocks have an FP8 cache, whose scales take a few bytes."""
        space, fp8 = copy.copy(self), tuple(sorted(blocks))
        space.constraints = replace(self.constraints, fp8_cache=fp8)
        space.layout = as_written(self.source, self.layout.untied, fp8)
        space.sizer = Sizer(space.layout, self.target)
        space.fixed_bytes += space.sizer.fixed - self.sizer.fixed
        return space

    def read_per_token(self, choice: Choice) -> int:
        return self.sizer.read_per_token(self.assignment(choice))

    def size(self, choice: Choice) -> Size:
        chosen = list(zip(self.decisions, choice, strict=True))
        total = self.fixed_bytes + sum(int(decision.sizes[option]) for decision, option in chosen)
        data = sum(int(decision.data_sizes[option]) for decision, option in chosen)
        return Size(total, 8 * data / max(self.weights, 1))

    def assignment(self, choice: Choice) -> dict[str, Scheme]:
        chosen = ((d.layers, d.schemes[option]) for d, option in zip(self.decisions, choice, strict=True))
        return {layer.name: scheme for layers, scheme in chosen if scheme.quantized for layer in layers}

    def options(self) -> dict[Layer, list[Scheme]]:
        return {layer: decision.schemes for decision in self.decisions for layer in decision.layers}

    def asked_bytes(self, budget: str | float) -> int:
        if name := size_named(budget):
            # Plain Q8_0 has one size, which our header and the layers that we keep at 16 bits may make the larger.
            return self.largest.bytes if name == PLAIN and self.bits == [8] else stock_bytes(self.source, name)
        amount, unit = parse_budget(budget)
        limit = int(amount * Sizer(self.source, self.target).size({}).bytes if unit == "share" else amount)
        if unit == "bpw":
            headers = sum(int((decision.sizes - decision.data_sizes).min()) for decision in self.decisions)
            limit = self.fixed_bytes + headers + int(amount * self.weights / 8)
            for end in (self.smallest, self.largest):
                limit = max(limit, end.bytes) if amount >= end.bpw - 1e-9 else limit
        return limit

    def budget_bytes(self, budget: str | float, *, quiet: bool = False) -> int:
        """The limit on written bytes. One that is too small is refused; one too large becomes the largest size."""
        limit = self.asked_bytes(budget)
        ends = (f"{end.bytes:,} bytes ({end.bpw:.3f} bits per weight)" for end in (self.smallest, self.largest))
        reach = "These widths and pins reach from {} to {}.".format(*ends)
        if limit < self.smallest.bytes:
            raise WorkbenchError(f"The budget {budget} is below the smallest size. {reach} " + self._way_down(budget))
        if limit > self.largest.bytes and not quiet:
            warn(f"The budget {budget} is above the largest size, so that is what you get. {reach}")
        return min(limit, self.largest.bytes)

    def _way_down(self, budget: str | float) -> str:
        """Say which widths would reach a budget that is too small."""
        lower, least = [bits for bits in self.target.rules.widths if bits < self.bits[0]], self.smallest.bytes
        for count in range(1, len(lower) + 1):
            with suppress(WorkbenchError):  # A runtime may misread such a mix.
                wider = self._with_bits(lower[-count:])
                if (least := wider.smallest.bytes) <= wider.asked_bytes(budget):
                    added, widths = " and ".join(map(str, lower[-count:])), ",".join(map(str, wider.built_in_bits))
                    return Wording(f"Raise it, or add {added} bits: {{bits:{widths}}}.")
        release = " or release pins" if self.constraints.pins else ""
        return f"Raise it{release}: no widths of {self.target.name} reach under {least:,} bytes."

    def _usable_bits(self) -> list[int]:
        target, constraints = self.target, self.constraints
        offered = f"{target.name} has {', '.join(map(str, (*target.rules.widths, 16)))}"
        asked = target.rules.default_bits if constraints.bits is None else constraints.bits
        asked = (*target.rules.widths, 16) if isinstance(asked, str) else asked
        asked = [*asked, *(scheme.bits for scheme in constraints.custom)]
        usable = sorted({bits for bits in asked if bits in (*target.rules.widths, 16)})
        if not set(usable) - {16}:
            raise WorkbenchError(f"None of the widths {list(asked)} is usable: {offered}. " + Wording("Change {bits}."))
        if left_out := sorted(set(asked) - set(usable)):
            self.notes.append(f"The widths {left_out} are left out: {offered}.")
        return usable

    def _check_group_sizes(self) -> None:
        rules, asked = self.target.rules, set(self.group_sizes)
        sizes = f"{rules.name} has the group sizes {', '.join(map(str, rules.group_sizes))}"
        if not rules.chooses_groups:
            if not any(asked >= set(own) for own in (DEFAULT_GROUP_SIZES, set(rules.group_sizes) - {-1})):
                raise WorkbenchError(
                    f"Each scheme of {rules.name} has its own block size. " + Wording("Leave out {group_sizes}.")
                )
        elif not rules.menu(self.bits, self.group_sizes):
            raise WorkbenchError(sizes + Wording(". Change {group_sizes}."))
        elif left_out := sorted(asked - set(rules.group_sizes)):
            self.notes.append(f"The group sizes {left_out} are left out: {sizes}.")

    def _check_ends(self) -> None:
        """The embedding and the head."""
        rules, layout, asked = self.target.rules, self.layout, self.constraints
        if any(map(rules.searches, layout.layers[:1])):
            return
        kept = rules.why_embedding_kept(layout) if asked.embedding else None
        if kept and layout.tied:
            other = "mlx or gguf" if target_named("compressed-tensors").rules.why_embedding_kept(layout) else None
            raise WorkbenchError(
                f"For {rules.name} the tied embedding and head stay at 16 bits: {kept}. "
                + Wording(f"Drop {{embedding}}, or use {{target}} {other or 'compressed-tensors, mlx or gguf'}.")
            )
        if asked.head and layout.tied:
            remedy = Wording("Drop {head}, or untie it with {embedding}." if rules.unties(layout) else "Drop {head}.")
            raise WorkbenchError(f"The head is tied to the embedding, which {rules.name} keeps. " + remedy)
        if kept:
            self.notes.append(f"The head is searched, and the embedding is not: {kept}.")

    def _searches(self, layer: Layer) -> bool:
        rules, asked = self.target.rules, self.constraints
        if layer.is_input_embedding and asked.embedding and not rules.why_embedding_kept(self.layout):
            return True
        return rules.searches(layer) or (layer.kind == "head" and (asked.head or asked.embedding))

    def _pinned_layers(self) -> dict[str, Pin]:
        pins, rules = dict[str, Pin](), self.target.rules
        for pattern, given in self.constraints.pins.items():
            if (pin := given.lower() if isinstance(given, str) else given) not in rules.pins:
                types = f", or one of the types {', '.join(rules.types)}" if rules.types else ""
                asked, widths = f"{given!r}{' bits' * (not isinstance(given, str))}", ", ".join(map(str, rules.widths))
                raise WorkbenchError(f"Cannot pin {pattern} at {asked}. Use {widths} or 16{types}.")
            exact = self.layout.by_name.get(pattern)
            layers = [exact] if exact else selected(pattern, self.layout)
            if not layers and pattern == "lm_head" and self.layout.tied:
                layers = [layer for layer in self.layout.layers if layer.is_input_embedding]
            if not layers:
                raise no_match_error(pattern, self.layout.by_name)
            if any(layer.kind == "extra" for layer in layers):  # A predictor's block, which has a router too.
                layers = [layer for layer in layers if layer.kind != "router" or self._can_quantize(layer)]
            pins |= dict.fromkeys((layer.name for layer in layers), pin)
        return pins

    def _can_quantize(self, layer: Layer) -> bool:
        return self._legal([layer], self.target.rules.widths) != [FULL]

    def _unmeasured_width(self, layers: list[Layer]) -> int | None:
        width = self.target.rules.unmeasured_width(layers[0], self.bits, self.layout)
        return width if width and self._legal(layers, [width]) != [FULL] else None

    def _decision(
        self, name: str, layers: list[Layer], own: set[Pin], pins: Mapping[str, Pin], bits: Sequence[int]
    ) -> LayerGroup:
        """`own` are the pins of these layers. Without any, they are offered `bits`."""
        if len(own) > 1:
            top = max(own, key=lambda pin: self.sizer.bytes(layers, self._pinned(layers, pin)[-1]))
            alone = sum(self.sizer.bytes([x], self._pinned([x], pins.get(x.name, top))[-1]) for x in layers)
            extra = self.sizer.bytes(layers, self._pinned(layers, top)[-1]) - alone
            raise split_error([name], extra, f"pin them all at {top}")
        pin, rules = next(iter(own), None), self.target.rules
        schemes = self._legal(layers, bits) if pin is None else self._pinned(layers, pin)
        schemes = rules.offered(layers, schemes, self.layout)
        if isinstance(pin, str):
            asked = [rules.types[pin]]
        else:
            asked = rules.menu(bits if pin is None else [pin], self.group_sizes)
        reason = None
        if asked and not set(asked) & set(schemes):
            reason = why_group_unsupported(self.target, layers, asked[0], self.layout, self.constraints.tensor_parallel)
        if reason and pin is not None and schemes == [FULL]:
            raise WorkbenchError(f"Cannot pin {name} at {pin_words(pin)}: " + reason + ". Remove the pin.")
        split = np.array([self.sizer.split(layers, scheme) for scheme in schemes], dtype=np.int64)
        decision = LayerGroup(name, layers, schemes, split.sum(1), split[:, 0], pin)
        if reason:
            outcome = "it stays at 16 bits" if schemes == [FULL] else f"it can take {schemes[0].label} instead"
            self._narrowed.setdefault((reason, outcome), []).append(decision)
        else:
            self._note_lost_widths(decision, asked)
        return decision

    def _note_lost_widths(self, decision: LayerGroup, asked: Sequence[Scheme]) -> None:
        kept, gpus = {scheme.bits for scheme in decision.schemes}, self.constraints.tensor_parallel
        lost: dict[str, list[str]] = {}
        for bits, scheme in {scheme.bits: scheme for scheme in asked if scheme.bits not in kept}.items():
            reason = why_group_unsupported(self.target, decision.layers, scheme, self.layout, gpus)
            lost.setdefault(reason or "", []).append(str(bits))
        for reason, widths in lost.items():
            self._lost.setdefault((reason, ", ".join(widths)), []).append(decision.name)

    def _pinned(self, layers: list[Layer], pin: Pin) -> list[Scheme]:
        if not isinstance(pin, str):
            return self._legal(layers, [pin])
        wanted = self.target.rules.types[pin]
        return [nearest_legal(self.target, layers, wanted, self.layout, self.constraints.tensor_parallel)]

    def _legal(self, layers: list[Layer], bits: Sequence[int]) -> list[Scheme]:
        """The asked-for schemes that fit; for a width at which none does, the nearest that does."""
        target, layout, tensor_parallel = self.target, self.layout, self.constraints.tensor_parallel
        shapes = list(layout.tally(layers))
        schemes = [FULL] if 16 in bits else []
        for width in bits:
            if asked := target.rules.menu([width], self.group_sizes):
                fitting = [s for s in asked if not why_group_unsupported(target, shapes, s, layout, tensor_parallel)]
                schemes += fitting or [nearest_legal(target, shapes, asked[0], layout, tensor_parallel)]
        return sorted(set(schemes))
