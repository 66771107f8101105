"""What a checkpoint holds, how small it can get and what `run` would do with it, from config and headers alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.opening import ModelLike
from workbench.checkpoint.placement import why_unchecked
from workbench.errors import TransientError, WorkbenchError, collected_notes, warn
from workbench.model.forecast import JobForecast, forecast_job
from workbench.model.machine import DEFAULT_CONTEXT, Machine
from workbench.model.memory import USUAL_LENGTH, require_counts
from workbench.model.model import Model, opened
from workbench.recipe.fitting import fit
from workbench.runtime.settings import Runtime
from workbench.schemes.custom import Bits
from workbench.schemes.scheme import FULL, Scheme
from workbench.searching.members import DiskNeeds, disk_needs, expected_bytes, forecast_words, member_options, search_on
from workbench.searching.options import SearchOptions
from workbench.searching.procedure import Search
from workbench.targets import target_named
from workbench.targets.gguf.template import NeedsConverter
from workbench.targets.loading import OLDEST, Capability
from workbench.targets.rules import require_tensor_parallel
from workbench.targets.target import Size, Sizer, Target
from workbench.util.console import HtmlRepr, Table, paragraphs, size_text
from workbench.util.files import PathLike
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
    checkpoints: Mapping[str, int] = field(default_factory=dict)  # The bytes that each budget comes to.
    disk: DiskNeeds | None = None

    @property
    def forecast(self) -> str:
        """Empty for a run that would be refused."""
        if not self.disk:
            return ""
        unknown = "" if self.checkpoints else " The checkpoint comes on top: give --budget to count it."
        return forecast_words(self.job, self.disk, len(self.checkpoints)) + unknown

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
            "checkpoints": dict(self.checkpoints),
            "disk_bytes": self.disk and self.disk._asdict(),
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

    def checkpoint_table(self) -> Table:
        return Table(("checkpoint", "bytes at most"), [(name, f"{size:,}") for name, size in self.checkpoints.items()])

    def untouched_table(self) -> Table:
        rows = [(names, size_text(size)) for names, size in self.untouched.items()]
        return Table(("large tensors that no target quantizes", "size"), rows)

    def __repr__(self) -> str:
        layout, tied = self.layout, ", head tied to the embedding" if self.layout.tied else ""
        return paragraphs(
            f"{layout.name}: {layout.model_type}, {layout.blocks} blocks, {len(layout.layers)} layers{tied}",
            self.layer_table(),
            self.size_table(),
            self.checkpoint_table(),
            self.forecast,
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
    budget: str | float | Sequence[str | float] | None = None,
    target: str | None = None,
    bits: Bits | None = None,
    tensor_parallel: int = 1,
    capability: Capability = OLDEST,
    runtime: str | None = None,
    gpu_memory: str | int | None = None,
    context: int = DEFAULT_CONTEXT,
    samples: int | None = None,
    seq_len: int = USUAL_LENGTH,
    gguf_base: PathLike | None = None,
    llama_cpp: PathLike | None = None,
    max_memory: str | int | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Inspection:
    """List layers, fused groups, legal group sizes, exact sizes and the forecast for a run, from headers alone.

    Args:
        budget: Any budget or list of budgets that `run` takes.
        gpu_memory: The memory of one card, in bytes or such as "24GB". With it, the result has a budget for weights.
        context: Tokens of KV cache that this budget leaves room for.
        device: The device to forecast a run for. With `max_memory`, "cuda" need not be present.

    Returns:
        An inspection, with `.to_frame()`, `.sizes` by width, `.job` (the forecast), and `.weight_budget` in bytes.
        `.checkpoints` has the bytes of each budget, and `.disk` all that the run needs. If `run` would refuse these
        options, `.refusal` has its words.

    Raises:
        WorkbenchError: If the model is damaged or already packed to integers, or the KV cache leaves no room.

    Example:
        >>> sizes = wb.inspect(model, target="mlx").sizes
        >>> sizes[4].bytes < sizes[8].bytes < sizes[16].bytes
        True
    """
    # Without a budget, any that is in reach shows whether the model is refused.
    given = dict(locals()) | {"budget": "100%" if budget is None else budget, "gpu_memory": None, "context": None}
    require_tensor_parallel(tensor_parallel)
    members = member_options(given)
    first = next(iter(members.values())).constraints
    chosen = target_named(first.target).with_capability(first.capability).for_runtime(first.runtime)
    settings = Runtime.of(device, max_memory, trust_remote_code, llama_cpp)
    with opened(model, tokenizer, replace(settings, llama_cpp=None)) as found:  # The converter reads all weights.
        layout, refusal, disk, expected = found.layout, None, None, {}
        require_counts(layout, 2 if samples is None else samples, 8 if seq_len == USUAL_LENGTH else seq_len, 0)
        forecast = partial(forecast_job, layout, found.runtime.planned_hardware(), samples, seq_len)
        job = forecast()
        try:
            searches = {name: _search(found, own, bool(llama_cpp)) for name, own in members.items()}
            expected = {name: expected_bytes(name, own) for name, own in searches.items() if budget is not None}
            job = forecast(tuned=sum(search.is_tuned for search in searches.values()))
            disk = disk_needs(found, job, [*searches.values()], sum(expected.values()), bool(llama_cpp))
            layout = next(iter(searches.values())).space.source
        except TransientError:
            raise
        except WorkbenchError as error:
            refusal = error.message
    sizer = Sizer(layout, chosen)
    alike: dict[tuple[object, ...], list[Layer]] = {}
    for layer in layout.layers:
        alike.setdefault((_pattern(layer.name), layer.role, layer.rows, layer.columns), []).append(layer)
    rows = [_row(layers, sizer, tensor_parallel) for layers in alike.values()]
    sizes = {bits: _uniform_size(layout, chosen, bits, tensor_parallel) for bits in chosen.rules.widths}
    machine = Machine.of(gpu_memory, None if context == DEFAULT_CONTEXT else context, tensor_parallel)
    for_weights = machine.weight_budget(layout) if machine else None
    if machine and machine.weight_budget(layout) <= 0:
        raise machine.too_small(layout, min(size.bytes for size in sizes.values()))
    sizes[16] = sizer.size({})
    return Inspection(layout, chosen.name, rows, sizes, for_weights, job, refusal, expected, disk)


def _search(model: Model, options: SearchOptions, has_converter: bool) -> Search:
    """Set up a search as `run` does, which raises what it would."""
    try:
        with collected_notes():  # They are for the run.
            search = search_on(model, options)
    except NeedsConverter:
        if not has_converter:
            raise
        warn("The sizes are estimates. llama.cpp's converter reads this model in the run, and may still refuse it.")
        search = search_on(model, options, estimated=True)
    if why_unchecked(model.layout):  # Any other model is one that transformers knows, which spares its import.
        from workbench.checkpoint.architecture import require_runnable

        require_runnable(model.layout, model.runtime.trust_remote_code)
    return search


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
