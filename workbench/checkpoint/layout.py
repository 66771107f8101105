"""A model as the later stages see it: layers with shapes and roles, and no weights."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import pydantic

from workbench.checkpoint.config import is_count, text_settings
from workbench.checkpoint.families import HEADS, family_of
from workbench.checkpoint.header import DTYPES, TensorInfo
from workbench.util.files import digest

if TYPE_CHECKING:
    import pandas as pd

# "extra" is a Linear outside the decoder blocks that is none of the others, such as those of `mtp.*`.
Kind = Literal["linear", "expert", "embedding", "head", "router", "tower", "extra"]
_EXPERTS_A_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_k", "top_k_experts")


class Layer(NamedTuple):
    """One weight matrix, always thought of as [rows, columns] = [out, in]."""

    name: str
    kind: Kind
    role: str
    rows: int
    columns: int
    tensor: str  # Where the source keeps it.
    block: int | None = None
    fused: str | None = None  # vLLM's module, if it has other members. For an expert, the container.
    expert: int | None = None
    stack_row: int | None = None  # In a stacked source tensor, this layer is [expert, stack_row:][:rows].
    transposed: bool = False

    @property
    def weights(self) -> int:
        return self.rows * self.columns

    @property
    def container(self) -> str | None:
        """The module that holds all of a block's routed experts."""
        return None if self.expert is None else self.fused

    @property
    def projection(self) -> str | None:
        """The pattern for this projection in all of a block's routed experts, which MLX and GGUF stack."""
        return None if self.expert is None else f"{self.fused}.*.{self.name.rpartition('.')[2]}"

    @property
    def is_input_embedding(self) -> bool:
        """The one that a head may be tied to. Some models have further tables of tokens, such as one for each block."""
        return self.role == "embedding"

    @property
    def in_decoder(self) -> bool:
        """Whether this is one of the decoder's own Linears, which a recipe's default scheme covers."""
        return self.kind in ("linear", "expert")


def layer_frame(layers: Iterable[Layer]) -> "pd.DataFrame":
    """Return the columns with which every table of layers begins."""
    import pandas as pd

    frame = pd.DataFrame(layers, columns=Layer._fields)[["name", "role", "block", "expert", "rows", "columns"]]
    return frame.rename(columns={"name": "layer"}).astype({"block": "Int64", "expert": "Int64"})


Absmax = Callable[[Layer], float]  # The largest magnitude among a layer's weights.


@dataclass(frozen=True, eq=False, repr=False)
class Layout:
    name: str
    config: Mapping[str, Any]
    dtype: str  # The 16-bit type of written checkpoints: "BF16" or "F16".
    tower_dtype: str  # Towers keep the type that they have.
    prefix: str  # Of the decoder blocks: "model.layers".
    tied: bool
    layers: tuple[Layer, ...]
    others: tuple[TensorInfo, ...]  # Tensors of no layer, with the dtype in which they are written.
    dropped: Mapping[str, str]  # Source tensors that are not written, each with the reason.
    from_shapes: bool = False  # Made from a few numbers of a config, so no model can be built for it. Not stored.
    template: Any = None  # For GGUF, the file's metadata and tensors: see targets/gguf/template.py. Not stored.
    # The next two say how a checkpoint departs from its source, and are not stored. See `as_written`.
    untied: bool = False  # The head is a second copy of the source's tied embedding.
    fp8_cache: tuple[int, ...] = ()  # The blocks whose KV cache is to be served in FP8.

    def __repr__(self) -> str:
        return f"Layout({self.name!r}, {len(self.layers)} layers in {self.blocks} blocks)"

    @cached_property
    def by_name(self) -> dict[str, Layer]:
        return {layer.name: layer for layer in self.layers}

    @cached_property
    def fused(self) -> dict[str, list[Layer]]:
        members = defaultdict(list)
        for layer in self.layers:
            if layer.fused:
                members[layer.fused].append(layer)
        return dict(members)

    @cached_property
    def representatives(self) -> dict[str, str]:
        """Map each layer to the first that is sized and ruled alike. Tens of thousands of experts have a few."""
        first: dict[object, str] = {}
        return {
            x.name: first.setdefault((len(x.name), x.role, x.expert == 0, x.rows, x.columns), x.name)
            if x.kind == "expert"
            else x.name
            for x in self.layers
        }

    def tally(self, layers: Iterable[Layer]) -> dict[Layer, int]:
        """How many of `layers` each representative stands for."""
        counts = Counter(map(self.representatives.__getitem__, map(attrgetter("name"), layers)))
        return {self.by_name[name]: count for name, count in counts.items()}

    @cached_property
    def _joined(self) -> dict[tuple[str, int | None], list[Layer]]:
        members = defaultdict(list)
        for layer in self.layers:
            if layer.fused and layer.role != "expert_down":
                members[layer.fused, layer.expert].append(layer)
        return dict(members)

    def joined_with(self, layer: Layer) -> list[Layer]:
        """The layers that vLLM multiplies as one matrix with this one: a fused module, or an expert's gate and up."""
        return self._joined[layer.fused, layer.expert] if layer.fused and layer.role != "expert_down" else [layer]

    @cached_property
    def blocks(self) -> int:
        return 1 + max((layer.block or 0 for layer in self.layers if layer.in_decoder), default=-1)

    @cached_property
    def architecture(self) -> str:
        """The same for all fine-tunes of one model, even with a resized vocabulary."""
        return digest([(layer.name, layer.rows, layer.columns) for layer in self.layers if layer.in_decoder])

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type", "unknown"))

    @property
    def decoder_type(self) -> str:
        """The model_type of the text decoder, which in a vision-language model is not the model's own."""
        return str(self.setting("model_type"))

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        """The text decoder's config as transformers reads it. `config` has only what the file states."""
        return text_settings(self.config)

    def setting(self, key: str) -> Any:
        return self.settings.get(key)

    def count(self, *keys: str, default: int = 0) -> int:
        """The first of these settings that is a whole number above zero."""
        return next(filter(is_count, map(self.setting, keys)), default)

    @cached_property
    def active_share(self) -> float:
        """The share of a block's routed experts that one token goes through."""
        experts = 1 + max((layer.expert or 0 for layer in self.layers), default=0)
        return min(1.0, self.count(*_EXPERTS_A_TOKEN, default=experts) / experts)

    def full_name(self, tensor: str) -> str:
        """The name under which we write a source tensor, or a module that a config names."""
        return with_prefix(full_name(self.config, tensor), self._prefix_changes)

    @cached_property
    def _prefix_changes(self) -> dict[str, str]:
        first = next((x for x in self.layers if x.in_decoder), None)
        tensors = (*(x.tensor for x in self.layers if x.block is None), *(t.name for t in self.others))
        if first is None or (stored := full_name(self.config, first.tensor)).startswith(f"{self.prefix}."):
            return {}
        return prefix_changes(stored.partition(f".{first.block}.")[0], self.prefix, (stored, *tensors))

    def is_extra(self, name: str) -> bool:
        """Whether a full name is of a multi-token predictor, which may be kept as a block past the last."""
        number = name.removeprefix(f"{self.prefix}.").partition(".")[0]
        return "mtp" in name.split(".") or (number.isdecimal() and int(number) >= self.blocks)

    def to_json(self) -> dict[str, Any]:
        fields = {key: getattr(self, key) for key in _Stored.model_fields}
        others = [(tensor.name, tensor.dtype, tensor.shape) for tensor in self.others]
        return fields | {"others": others}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Layout":
        """Raises ValueError for anything that `to_json` could not have written."""
        layout = cls(**dict(_Stored.model_validate(data)))
        if not (
            all(map(_is_possible, layout.layers))
            and len(layout.by_name) == len(layout.layers)
            and {layout.dtype, layout.tower_dtype, *(tensor.dtype for tensor in layout.others)} <= DTYPES.keys()
            and all(0 <= size < 2**40 for tensor in layout.others for size in tensor.shape)
        ):
            raise ValueError("impossible layers")
        return layout


class _Stored(pydantic.BaseModel, defer_build=True):
    """The keys in stored files. A Layer is stored as a list, so a new field goes last, with a default."""

    name: str
    config: dict[str, Any]
    dtype: Literal["BF16", "F16"]
    tower_dtype: str
    prefix: str
    tied: bool
    layers: tuple[Layer, ...]
    others: tuple[TensorInfo, ...]
    dropped: dict[str, str]


def _is_possible(layer: Layer) -> bool:
    sized = min(layer.rows, layer.columns) > 0 and layer.weights < 2**48
    numbered = all(0 <= (number or 0) < 10**6 for number in (layer.block, layer.expert))
    routed = layer.kind != "expert" or None not in (layer.fused, layer.expert)
    return sized and numbered and routed and (layer.block is not None or not layer.in_decoder)


def without_tensors(layout: Layout, names: Collection[str]) -> Layout:
    """Return the layout without these layers and other tensors."""
    layers = tuple(layer for layer in layout.layers if layer.name not in names)
    others = tuple(tensor for tensor in layout.others if tensor.name not in names)
    return replace(layout, layers=layers, others=others) if names else layout


def full_name(config: Mapping[str, Any], tensor: str) -> str:
    """The name under which we write a source tensor."""
    for old, new in family_of(config.get("model_type")).renames:
        if tensor.startswith(old):
            return new + tensor.removeprefix(old)
    return tensor


def prefix_changes(stored: str, wanted: str, tensors: Iterable[str]) -> dict[str, str]:
    """New beginnings for a file whose list of blocks has another prefix than the model's class gives it."""
    if wanted.endswith(f".{stored}"):  # Saved from the base class, which has no head.
        starts = {name.partition(".")[0] for name in tensors} - {*HEADS, wanted.partition(".")[0]}
        return {start: wanted.removesuffix(stored) + start for start in starts}
    if stored != wanted == stored.replace(".language_model.", "."):  # The text model of a vision-language one.
        return {stored.rpartition(".")[0]: wanted.rpartition(".")[0]}
    return {}


def with_prefix(name: str, changes: Mapping[str, str]) -> str:
    old = next((old for old in changes if f"{name}.".startswith(f"{old}.")), None)
    return name if old is None else changes[old] + name.removeprefix(old)


# Heads that a config ties to the embedding, and layouts in which they are untied.

HEAD = "lm_head"  # Of a model that we untie.


def tied_copies(layout: Layout, tensors: Mapping[str, TensorInfo]) -> list[tuple[str, str]]:
    """Each head that is dropped as a copy, with the embedding."""
    embeddings = [layer.tensor for layer in layout.layers if layer.is_input_embedding]
    return [(name, embeddings[0]) for name in layout.dropped if layout.tied and len(tensors[name].shape) == 2]


def untied(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config for a model whose head differs from its embedding."""
    text = config.get("text_config")
    return {**config, "tie_word_embeddings": False} | ({"text_config": untied(text)} if isinstance(text, dict) else {})


@lru_cache(maxsize=4)
def untied_layout(layout: Layout) -> Layout:
    """Return the layout with a head of its own, so that it and the embedding can take different schemes."""
    if not layout.tied:
        return layout
    table = next(layer for layer in layout.layers if layer.is_input_embedding)
    head = Layer(HEAD, "head", "head", table.rows, table.columns, f"{HEAD}.weight")
    end = 1 + max(number for number, layer in enumerate(layout.layers) if layer.in_decoder)
    layers = (*layout.layers[:end], head, *layout.layers[end:])
    dropped = {name: reason for name, reason in layout.dropped.items() if name != head.tensor}
    return replace(layout, config=untied(layout.config), tied=False, untied=True, layers=layers, dropped=dropped)


@lru_cache(maxsize=8)
def as_written(layout: Layout, untie: bool, fp8_cache: tuple[int, ...]) -> Layout:
    """A source's layout with the changes that a recipe makes besides its schemes."""
    layout = untied_layout(layout) if untie else layout
    return layout if layout.fp8_cache == fp8_cache else replace(layout, fp8_cache=fp8_cache)


# A tensor's rows in runs, so that only one run is in memory at a time.


def runs_of(rows: int, step: int) -> list[range]:
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]
