"""What a checkpoint holds and how small it can get, from its config and headers alone."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.opening import ModelLike, open_source
from workbench.checkpoint.placement import why_unchecked
from workbench.model.forecast import JobForecast, forecast_job
from workbench.model.machine import DEFAULT_CONTEXT, Machine
from workbench.model.memory import USUAL_LENGTH, require_counts
from workbench.recipe.fitting import fit, why_refused
from workbench.runtime.settings import Runtime
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets import target_named
from workbench.targets.loading import OLDEST, Capability
from workbench.targets.rules import require_tensor_parallel
from workbench.targets.target import Size, Sizer, Target
from workbench.util.console import HtmlRepr, Table, paragraphs, size_text
from workbench.util.names import brief, ranges
from workbench.util.options import with_shared_options

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Inspection(HtmlRepr):
    layout: Layout
    target: str
    rows: list[dict[str, Any]]  # One for each run of like layers.
    sizes: dict[int, Size]  # With every searched layer at one width, in the coarsest groups that fit.
    weight_budget: int | None  # Bytes that the given GPUs have for weights.
    job: JobForecast
    refusal: str | None = None  # Why `search`, `quantize` and `run` will not write this model with these options.

    @property
    def untouched(self) -> dict[str, int]:
        """The bytes of each run of like tensors that is no layer and takes at least a hundredth of the model."""
        alike: dict[str, list[TensorInfo]] = {}
        for tensor in self.layout.others:
            alike.setdefault(_pattern(tensor.name), []).append(tensor)
        sizes = {", ".join(ranges(t.name for t in own)): sum(t.nbytes for t in own) for own in alike.values()}
        return {names: size for names, size in sizes.items() if size >= self.sizes[16].bytes / 100}

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.rows)

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.layout.name,
            "model_type": self.layout.model_type,
            "target": self.target,
            "blocks": self.layout.blocks,
            "tied": self.layout.tied,
            "layers": self.rows,
            "sizes": {str(bits): size._asdict() for bits, size in self.sizes.items()},
            "dropped": dict(self.layout.dropped),
            "untouched": self.untouched,
            "unchecked": why_unchecked(self.layout),
            "refusal": self.refusal,
            "weight_budget": self.weight_budget,
            "job": self.job.to_json(),
        }

    def layer_table(self) -> Table:
        rows = [
            (
                *(row["layers"], row["role"], f"{row['rows']} x {row['columns']}", size_text(row["bytes"])),
                row["fused"] or "",
                ", ".join("row" if size == -1 else str(size) for size in row["group_sizes"])
                or f"16-bit: {row['reason']}",
            )
            for row in self.rows
        ]
        return Table(("layers", "role", "out x in", "at 16 bits", "fused in", "group sizes"), rows, (0, 1, 4, 5))

    def size_table(self) -> Table:
        rows = [(f"{bits}-bit", f"{size.bytes:,}", f"{size.bpw:.3f}") for bits, size in self.sizes.items()]
        return Table((f"uniform, for {self.target}", "bytes", "bits per weight"), rows)

    def untouched_table(self) -> Table:
        rows = [(names, size_text(size)) for names, size in self.untouched.items()]
        return Table(("large tensors that no target quantizes", "size"), rows)

    def __repr__(self) -> str:
        layout, tied = self.layout, ", head tied to the embedding" if self.layout.tied else ""
        return paragraphs(
            f"{layout.name}: {layout.model_type}, {layout.blocks} blocks, {len(layout.layers)} layers{tied}",
            self.layer_table(),
            self.size_table(),
            str(self.job),
            f"After the KV cache and the runtime's own needs: --budget {self.weight_budget}"
            if self.weight_budget
            else "",
            self.untouched_table(),
            why_unchecked(layout),
            f"Not written, as loaders rebuild or share them: {brief(layout.dropped)}" if layout.dropped else "",
            self.refusal,
        )


@with_shared_options
def inspect(
    model: ModelLike,
    *,
    tokenizer: Any = None,
    target: str = "autoround",
    tensor_parallel: int = 1,
    capability: Capability = OLDEST,
    runtime: str | None = None,
    gpu_memory: str | int | None = None,
    context: int = DEFAULT_CONTEXT,
    samples: int | None = None,
    seq_len: int = USUAL_LENGTH,
    max_memory: str | int | None = None,
    device: str = "auto",
) -> Inspection:
    """List layers, fused groups, legal group sizes, exact sizes and the forecast for a run, from headers alone.

    Args:
        gpu_memory: The memory of one card, in bytes or such as "24GB". With it, the result has a budget for weights.
        context: Tokens of KV cache that this budget leaves room for.
        device: The device to forecast a run for. With `max_memory`, "cuda" need not be present.

    Returns:
        An inspection, with `.to_frame()`, `.sizes` by width, `.job` (the forecast), and `.weight_budget` in bytes.

    Raises:
        WorkbenchError: If the model is damaged or already packed to integers, or the KV cache leaves no room.

    Example:
        >>> sizes = wb.inspect(model, target="mlx").sizes
        >>> sizes[4].bytes < sizes[8].bytes < sizes[16].bytes
        True
    """
    require_tensor_parallel(tensor_parallel)
    chosen = target_named(target).with_capability(capability).for_runtime(runtime)
    layout = open_source(model).layout
    sizer = Sizer(layout, chosen)
    alike: dict[tuple[object, ...], list[Layer]] = {}
    for layer in layout.layers:
        alike.setdefault((_pattern(layer.name), layer.role, layer.rows, layer.columns), []).append(layer)
    rows = [_row(layers, sizer, tensor_parallel) for layers in alike.values()]
    sizes = {bits: _uniform_size(layout, chosen, bits, tensor_parallel) for bits in chosen.rules.widths}
    machine = Machine.of(gpu_memory, None if context == DEFAULT_CONTEXT else context, tensor_parallel)
    budget = machine.weight_budget(layout) if machine else None
    if machine and machine.weight_budget(layout) <= 0:
        raise machine.too_small(layout, min(size.bytes for size in sizes.values()))
    require_counts(layout, 2 if samples is None else samples, 8 if seq_len == USUAL_LENGTH else seq_len, 0)
    job = forecast_job(layout, Runtime.of(device, max_memory).planned_hardware(), samples, seq_len)
    sizes[16] = sizer.size({})
    return Inspection(layout, chosen.name, rows, sizes, budget, job, why_refused(chosen, layout))


def _pattern(name: str) -> str:
    return ".".join("" if part.isdecimal() else part for part in name.split("."))


def _row(layers: list[Layer], sizer: Sizer, tensor_parallel: int) -> dict[str, Any]:
    layer, target = layers[0], sizer.target
    menu = target.rules.menu(target.rules.widths, target.rules.group_sizes)
    reasons = {scheme: target.rules.why_unsupported(layer, scheme, sizer.layout, tensor_parallel) for scheme in menu}
    legal = list(dict.fromkeys(scheme.group_size for scheme in menu if reasons[scheme] is None))
    return {
        "layers": ", ".join(ranges(member.name for member in layers)),
        "count": len(layers),
        "role": layer.role,
        "rows": layer.rows,
        "columns": layer.columns,
        "bytes": sizer.split(layers, FULL)[0],
        "fused": layer.fused and layer.fused.rpartition(".")[2],
        "searched": _is_searched(layer, sizer.layout, target, tensor_parallel),
        "group_sizes": legal,
        "reason": None if legal else reasons[menu[0]],
    }


def _is_searched(layer: Layer, layout: Layout, target: Target, tensor_parallel: int) -> bool:
    rules = target.rules
    if layer.kind == "head" and rules.searches_head(
        layout, rules.menu(rules.default_bits, rules.group_sizes), tensor_parallel
    ):
        return True
    return rules.searches(layer)


def _uniform_size(layout: Layout, target: Target, bits: int, tensor_parallel: int) -> Size:
    scheme: Scheme = max(target.rules.menu([bits], target.rules.group_sizes), key=lambda scheme: scheme.group_size)
    requested = {layer.name: scheme for layer in layout.layers if _is_searched(layer, layout, target, tensor_parallel)}
    return fit(requested, layout, target, tensor_parallel=tensor_parallel).size
