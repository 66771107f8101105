"""Finding a model's layers in a GGUF file of any family, by comparing weights.

The converter renames, stacks, splits and reorders rows by rules of its own for each family. So each layer is first
looked for under its likely name, and otherwise its rows are paired with those that no other layer claims.
"""

import itertools
import math
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import xxhash
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from workbench.checkpoint.decoding import torch_dtype
from workbench.checkpoint.layout import Layer, Layout, runs_of
from workbench.checkpoint.placement import is_run
from workbench.checkpoint.reader import Reader
from workbench.checkpoint.recognise import is_tower
from workbench.checkpoint.source import WeightSource
from workbench.errors import WorkbenchError, warn
from workbench.schemes.scheme import FULL
from workbench.targets.codec import Origin
from workbench.targets.gguf import metadata
from workbench.targets.gguf.built import header_fields, knows_tokenizer, why_not_built
from workbench.targets.gguf.checking import header_faults, require_loadable
from workbench.targets.gguf.context import context_limit
from workbench.targets.gguf.converter import converted_files
from workbench.targets.gguf.families import family_of
from workbench.targets.gguf.files import GgufFiles, GgufTensor
from workbench.targets.gguf.metadata import require_runnable, require_same_settings, unstated_settings
from workbench.targets.gguf.names import (
    EMBEDDING,
    FLOATS,
    HEAD,
    PLAIN,
    block_of,
    find_gguf,
    fused_name,
    gguf_name,
    package_name,
    scheme_of,
)
from workbench.targets.gguf.template import Entry, GgufLayout, Part, experts_in_mxfp4, with_mxfp4
from workbench.targets.gguf.tensors import family_template
from workbench.targets.gguf.tokenizing import Vocabulary
from workbench.targets.gguf.vocabulary import compared
from workbench.util.names import brief

# Whether values in a GGUF file are a model's: the very same in a 16-bit file, and near them in a quantized one.

_FAR_SHARE = 0.01  # Of a quantized tensor's rows, which error feedback may have moved far.
_SKETCH_COLUMNS = 1024
_MOST_PAIRS = 2**24  # Of rows, whose distances are held at once.


class Likeness:
    def __init__(self, exact: bool) -> None:
        self._exact = exact

    def holds(self, runs: Iterable[tuple[Tensor, Tensor]], rows: int, tensor: GgufTensor) -> bool:
        """`runs` has our rows beside the file's, `rows` in all."""
        far = 0
        for ours, theirs in runs:
            far += int((~self._are_near(ours, theirs, tensor)).sum())
            if far > (0 if self._exact else _FAR_SHARE * rows):
                return False
        return True

    def paired(self, ours: Tensor, theirs: Tensor, tensor: GgufTensor) -> Tensor:
        """Return for each of our rows its place among theirs, each taken once, or -1."""
        if self._exact:
            by_content: dict[int, deque[int]] = {}
            for place, content in enumerate(_hashes(theirs)):
                by_content.setdefault(content, deque()).append(place)
            found = (by_content.get(content) for content in _hashes(self._as_stored(ours, tensor)))
            return torch.tensor([places.popleft() if places else -1 for places in found], device="cpu")
        step = -(-ours.shape[1] // _SKETCH_COLUMNS)
        one, other = ours[:, ::step].contiguous(), theirs[:, ::step].nan_to_num(0, 0, 0).contiguous()
        places = _nearest(one, other)
        places[_nearest(other, one)[places] != torch.arange(len(one), device="cpu")] = -1
        # Rows that are much alike, such as those of zeros, all have the same nearest.
        own, free = (
            (places < 0).nonzero()[:, 0],
            (~torch.isin(torch.arange(len(other), device="cpu"), places)).nonzero()[:, 0],
        )
        if 0 < len(own) * len(free) <= _MOST_PAIRS:
            rows, columns = linear_sum_assignment(torch.cdist(one[own], other[free]).square_().nan_to_num_().numpy())
            places[own[rows]] = free[columns]
        own = (places >= 0).nonzero()[:, 0]
        far = own[~self._are_near(ours[own], theirs[places[own]], tensor)]
        return places.index_fill_(0, far, -1) if len(far) > _FAR_SHARE * len(own) else places

    def _as_stored(self, ours: Tensor, tensor: GgufTensor) -> Tensor:
        return ours.to(torch_dtype(FLOATS.get(tensor.type, "F32"))).float()

    def _are_near(self, ours: Tensor, theirs: Tensor, tensor: GgufTensor) -> Tensor:
        if self._exact:
            return (self._as_stored(ours, tensor) == theirs).all(1)
        # Relative squared errors are a few times 4^-bits, and about 2 between different rows.
        limit = min(0.7, max(100 * 4.0 ** -(scheme_of(tensor.type) or FULL).bits, 1e-4))
        sizes = ours.square().sum(1)
        return (ours - theirs).square_().sum(1) <= limit * (sizes + sizes.mean()) / 2


def _hashes(rows: Tensor) -> Iterator[int]:
    return map(xxhash.xxh3_128_intdigest, (rows + 0.0).contiguous().numpy())  # The sum turns -0 into 0.


def _nearest(rows: Tensor, among: Tensor) -> Tensor:
    return torch.cat([torch.cdist(run, among).argmin(1) for run in rows.split(max(1, _MOST_PAIRS // len(among)))])


# Whether the tensors of a GGUF file that no layer fills, such as norms and biases, have the source's values.
#
# The order within a tensor is not looked at, since the converter moves biases as it moves their layers' rows.

_LARGEST_SORTED = 2**22
# The converter adds 1 to the norms of these architectures.
_CENTRED_NORMS = ("gemma", "gemma2", "gemma3", "qwen3next", "qwen35", "qwen35moe", "nemotron", "step35", "minimax-m3")

Content = str | Layer  # The name of a source tensor, or a layer that was found in no matrix.


def small_differences(
    rest: Sequence[GgufTensor], files: GgufFiles, unplaced: Sequence[Layer], reader: Reader, layout: Layout
) -> Iterator[str]:
    """Clauses about the file. `rest` are its tensors that no layer fills."""
    theirs: dict[int | None, list[GgufTensor]] = {}
    for tensor in rest:
        theirs.setdefault(block_of(tensor.name, layout.blocks), []).append(tensor)
    ours: dict[int | None, list[Content]] = {}
    contents: list[Content] = [*(tensor.name for tensor in layout.others if not is_tower(tensor.name)), *unplaced]
    for content in contents:
        name = content.name if isinstance(content, Layer) else layout.full_name(content)
        number = name.removeprefix(f"{layout.prefix}.").partition(".")[0]
        block = layout.blocks if layout.is_extra(name) else int(number) if number.isdecimal() else None
        ours.setdefault(block, []).append(content)
    comparison = _Comparison(files, reader, layout)
    for block in {**theirs, **ours}:
        yield from comparison.differences(theirs.get(block, []), ours.get(block, []))


class _Comparison:
    def __init__(self, files: GgufFiles, reader: Reader, layout: Layout) -> None:
        self._files, self._reader, self._layout = files, reader, layout

    def differences(self, tensors: Sequence[GgufTensor], ours: Sequence[Content]) -> Iterator[str]:
        """Yield the differences within one block."""
        sizes = {own: math.prod(self._shape(own)) for own in ours}
        names = {own: self._name(own) for own in ours}
        unused, left = dict(sizes), []
        for tensor in tensors:
            alike = [own for own in ours if sizes[own] == math.prod(tensor.shape)]
            named = [own for own in alike if names[own] == tensor.name]
            if source := next((own for own in named or alike if self._is_from(tensor, own)), None):
                unused.pop(source, None)
            elif named or math.prod(tensor.shape) > _LARGEST_SORTED:
                yield f"its {tensor.name} has values that the model does not"
            else:
                left.append(tensor)
        # Biases are stacked and split as their weights are, so what is left must be whole tensors of ours.
        values = Counter(value for tensor in left for value in self._files.values(tensor.name).flatten().tolist())
        for own in sorted(unused, key=lambda own: -sizes[own]):
            if sizes[own] <= values.total() and (its := Counter(self._read(own).flatten().tolist())) <= values:
                values -= its
            elif names[own] and names[own] not in self._files.listed and is_run(self._layout, own):
                yield f"it has no {names[own]}"
        if values:
            yield f"its {left[0].name} has values that the model does not"

    def _name(self, own: Content) -> str | None:
        name = f"{own.name}.weight" if isinstance(own, Layer) else own
        return package_name(name, self._layout, self._files.architecture)

    def _shape(self, own: Content) -> tuple[int, ...]:
        return (own.rows, own.columns) if isinstance(own, Layer) else self._reader.source.decoded.tensors[own].shape

    def _read(self, own: Content, rows: range | None = None) -> Tensor:
        return self._reader.weight(own, None, rows) if isinstance(own, Layer) else self._reader.plain(own, rows).float()

    def _is_from(self, tensor: GgufTensor, own: Content) -> bool:
        files, dtype = self._files, torch_dtype(FLOATS.get(tensor.type, "F32"))
        if math.prod(tensor.shape) > _LARGEST_SORTED:  # A table of tokens, which keeps its order.
            step = max(1, _LARGEST_SORTED // tensor.shape[-1])
            runs = runs_of(tensor.rows, step)
            same = (self._read(own, run).to(dtype).float().equal(files.values(tensor.name, run)) for run in runs)
            return self._shape(own)[-1] == tensor.shape[-1] and all(same)
        values, theirs = self._read(own).flatten(), files.values(tensor.name).flatten().sort().values
        forms = [values, *([values + 1] if files.architecture in _CENTRED_NORMS and "norm" in tensor.name else [])]
        forms += [-values.exp()] if "ssm_a" in tensor.name else []
        return any(form.to(dtype).float().sort().values.allclose(theirs, 1e-6, 0) for form in forms)


_RUN_ELEMENTS = 2**22


def base_template(path: Path, origin: Origin, layout: Layout) -> GgufLayout:
    """Return the layout of a 16-bit file from llama.cpp's converter, every weight of which is compared with the
    source's.
    """
    remedy = "Give the file that llama.cpp's convert_hf_to_gguf.py writes from this model with --outtype bf16 or f16."
    if (found := find_gguf(path)) is None:
        raise WorkbenchError(
            f"The --gguf-base {path} {'is no GGUF file' if path.exists() else 'does not exist'}. {remedy}"
        )
    files = GgufFiles(found)
    files.label = f"the --gguf-base {path}"
    return _template_from(files, origin, layout, remedy)


def converted_template(origin: Origin, layout: Layout) -> GgufLayout:
    """Return the layout of the file that the checkout's converter would write. At most a block of it is on disk."""
    with converted_files(layout, origin, not knows_tokenizer(layout, origin)) as files:
        return _template_from(files, origin, layout, "Use another target.")


def _template_from(files: GgufFiles, origin: Origin, layout: Layout, remedy: str) -> GgufLayout:
    for packed in (tensor for tensor in files.listed.values() if tensor.type not in (*PLAIN, "mxfp4")):
        raise WorkbenchError(f"We cannot use {files.label}: {packed.name} is already quantized. {remedy}")
    for place, fault in header_faults(files).items():
        raise WorkbenchError(f"llama.cpp cannot load {files.label}: {place}: {fault}. {remedy}")
    if (family := family_of(layout)) and files.architecture != family.architecture:
        raise WorkbenchError(
            f"{layout.name} needs the architecture {family.architecture}, and {files.label} has {files.architecture}. "
            "Leave out --gguf-base."
        )
    require_runnable(layout, files.architecture)
    template = _Matcher(files, Reader(origin.source), layout, exact=True).template(remedy)
    require_same_settings(files, layout, remedy, unstated_settings(layout))
    template = replace(template, fields=header_fields(layout, origin, files))
    return _with_kept_experts(template, files, layout, origin.source)


def _with_kept_experts(template: GgufLayout, files: GgufFiles, layout: Layout, source: WeightSource) -> GgufLayout:
    """Experts count as unchanged where both the source and the file have them in MXFP4."""
    held = (layer for layer in experts_in_mxfp4(layout, source) if layer.name in template.parts)
    return with_mxfp4(template, (x for x in held if files.listed[template.parts[x.name][0].tensor].type == "mxfp4"))


def matched_template(files: GgufFiles, reader: Reader, layout: Layout, remedy: str) -> GgufLayout:
    """Return the layout of a quantized file, whose rows are near the source's.

    A multi-token predictor is not looked at.
    """
    return _Matcher(files, reader, layout, exact=False).template(remedy)


def joined_latent(files: GgufFiles, keys: str, values: str) -> Tensor:
    """kv_b_proj, of which the converter keeps each head's rows for keys transposed, and those for values apart."""
    key, value = (files.values(name).view(files.listed[name].shape) for name in (keys, values))
    return torch.cat([key.mT, value], 1).flatten(0, 1)


class _Matcher:
    def __init__(self, files: GgufFiles, reader: Reader, layout: Layout, exact: bool) -> None:
        self._files, self._reader, self._layout, self._exact = files, reader, layout, exact
        self._likeness = Likeness(exact)
        self._parts: dict[str, list[Part]] = {}
        self._columns: dict[str, Sequence[int]] = {}
        self._latent: dict[str, tuple[str, str]] = {}
        self._free = {name: tensor.rows for name, tensor in files.listed.items()}  # Rows that no layer claims yet.

    def template(self, remedy: str) -> GgufLayout:
        layout, files = self._layout, self._files
        if files.architecture == "gemma3" and family_of(layout) and metadata.query_factor(layout) != 1:
            raise WorkbenchError(
                f"With {files.label}, llama.cpp scales the queries of {layout.name} otherwise than its config does. "
                "Write the model without --gguf-base, which makes up for that."
            )
        by_block: dict[int | None, list[Layer]] = {}
        for layer in layout.layers:
            if layer.kind != "tower" and (self._exact or not layout.is_extra(layer.name)):
                by_block.setdefault(layout.blocks if layout.is_extra(layer.name) else layer.block, []).append(layer)
        unplaced: list[Layer] = []
        for block, layers in by_block.items():
            self._pair_rows(block, [layer for layer in layers if not self._find_by_name(layer)])
            unplaced += [layer for layer in layers if layer.name not in self._parts and layer.name not in self._latent]
            # The converter may reshape a router, which is then compared as a small tensor.
            for layer in (layer for layer in unplaced if layer.kind != "router" and is_run(layout, layer)):
                raise self._refusal(f"no tensor in it has the weights of {layer.name}", remedy)
            files.release({part.tensor for layer in layers for part in self._parts.get(layer.name, ())})
        filled = {name for name, tensor in files.listed.items() if self._free[name] < tensor.rows}
        rest = [tensor for name, tensor in files.listed.items() if name not in filled and self._counts(tensor)]
        surplus = (f"its {name} has rows that the model does not" for name in sorted(filled) if self._free[name])
        for cause in itertools.chain(surplus, small_differences(rest, files, unplaced, self._reader, layout)):
            raise self._refusal(cause, remedy)
        parts = {x.name: self._parts[x.name] for x in layout.layers if x.name in self._parts}
        # A file that is all float32 does not show which of its matrices have to be, so there we take the routers.
        wide = {name for name, tensor in files.listed.items() if tensor.type == "f32"}
        if filled <= wide:
            wide -= {part.tensor for x in layout.layers if x.kind != "router" for part in parts.get(x.name, ())}
        entries = {name: Entry(tensor.shape, name in wide) for name, tensor in files.listed.items()}
        return GgufLayout(entries, parts, files.fields, base=files, columns=self._columns, latent=self._latent)

    def _refusal(self, cause: str, remedy: str) -> WorkbenchError:
        return WorkbenchError(
            f"We find that {self._files.label} does not hold the weights of {self._layout.name}: {cause}. It is of "
            f"another model or fine-tune, or the converter changes that tensor in a way that we do not know. {remedy}"
        )

    def _counts(self, tensor: GgufTensor) -> bool:
        is_predictor = block_of(tensor.name, self._layout.blocks) == self._layout.blocks
        return not tensor.name.startswith("rope_") and (self._exact or not is_predictor)

    def _claim(self, layer: Layer, part: Part) -> None:
        self._parts.setdefault(layer.name, []).append(part)
        self._free[part.tensor] -= len(part.rows)

    def _known_name(self, layer: Layer) -> str | None:
        if layer.container:
            return gguf_name(layer.name, blocks=self._layout.blocks)
        return package_name(f"{layer.name}.weight", self._layout, self._files.architecture)

    def _find_by_name(self, layer: Layer) -> bool:
        layout, listed = self._layout, self._files.listed
        by_role = gguf_name(layer.name, blocks=layout.blocks)
        known = self._known_name(layer)
        if layer.role == "kv_b" and by_role:
            self._find_latent(layer, by_role.replace("_kv_b", "_k_b"), by_role.replace("_kv_b", "_v_b"))
        names = dict.fromkeys([known, by_role, by_role and fused_name(by_role)])
        for tensor in (listed[name] for name in names if name in listed):
            if self._find_in(layer, tensor) or self._find_columns(layer, tensor):
                break
        if layout.tied and layer.is_input_embedding and HEAD in listed and layer.name in self._parts:
            self._find_in(layer, listed[HEAD])
        return layer.name in self._parts or layer.name in self._latent

    def _find_in(self, layer: Layer, tensor: GgufTensor) -> bool:
        """Find a layer in a tensor, with its rows in their own order.

        An embedding may lack its last, which no token names.
        """
        count = min(layer.rows, tensor.rows) if layer.kind in ("embedding", "head") else layer.rows
        start = 0
        if layer.expert is not None and len(tensor.shape) == 3:
            start = layer.expert * tensor.shape[1] + (tensor.shape[1] - layer.rows) * layer.role.endswith("_up")
        fits = tensor.shape[-1] == layer.columns and 0 <= start <= tensor.rows - count <= tensor.rows
        if not fits or self._free[tensor.name] < count:
            return False
        runs = (
            (self._ours(layer, run), self._files.values(tensor.name, _shifted(run, start)))
            for run in _runs(count, layer)
        )
        if not self._likeness.holds(runs, count, tensor):
            return False
        self._claim(layer, Part(tensor.name, range(count), range(start, start + count)))
        return True

    def _find_columns(self, layer: Layer, tensor: GgufTensor) -> bool:
        """The converter reorders the heads of some attentions, and with them the columns of their output."""
        if layer.role != "o" or tensor.shape != (layer.rows, layer.columns) or self._free[tensor.name] < layer.rows:
            return False
        ours, theirs = self._ours(layer), self._files.values(tensor.name)
        places = self._likeness.paired(ours.T, theirs.T, tensor)
        if places.min() < 0 or not self._likeness.holds([(ours, theirs[:, places])], layer.rows, tensor):
            return False
        self._claim(layer, Part(tensor.name, range(layer.rows), range(layer.rows)))
        self._columns[layer.name] = tuple(places.tolist())
        return True

    def _find_latent(self, layer: Layer, keys: str, values: str) -> None:
        key, value = self._files.listed.get(keys), self._files.listed.get(values)
        if not (key and value and len(key.shape) == len(value.shape) == 3):
            return
        heads, rank, key_size = key.shape
        fits = heads * (key_size + value.shape[1]) == layer.rows and (heads, rank) == value.shape[::2]
        fits = fits and rank == layer.columns
        coarser = min(key, value, key=lambda tensor: tensor.nbytes / tensor.rows / tensor.shape[-1])
        if fits and self._likeness.holds(
            [(self._ours(layer), joined_latent(self._files, keys, values))], layer.rows, coarser
        ):
            self._latent[layer.name] = keys, values
            self._free |= {keys: 0, values: 0}

    def _pair_rows(self, block: int | None, layers: Sequence[Layer]) -> None:
        """Each layer with the tensors of its block and width that no layer has been found in."""
        unclaimed = (tensor for name, tensor in self._files.listed.items() if self._free[name] == tensor.rows)
        idle = [tensor for tensor in unclaimed if layers and block_of(tensor.name, self._layout.blocks) == block]
        sources: dict[str | None, set[str]] = {}  # By GGUF's name, the source tensors that are known to go there.
        for layer in layers:
            sources.setdefault(self._known_name(layer), set()).add(layer.tensor)
        taken: dict[tuple[str, int], Tensor] = {}
        for layer in (layer for layer in layers if layer.kind not in ("embedding", "head")):
            ours, left, found = self._ours(layer), torch.arange(layer.rows, device="cpu"), []
            # Rows under another layer's name would run as that layer.
            for tensor in (tensor for tensor in idle if layer.tensor in sources.get(tensor.name, [layer.tensor])):
                if not (len(left) and (span := _span_for(layer, tensor))):
                    continue
                mask = taken.setdefault(
                    (tensor.name, span.start), torch.zeros(len(span), dtype=torch.bool, device="cpu")
                )
                if not len(free := (~mask).nonzero()[:, 0]):
                    continue
                places = self._likeness.paired(ours[left], self._files.values(tensor.name, span)[free], tensor)
                if (hit := places >= 0).sum() * 16 >= min(len(left), len(free)):  # A few may be alike by chance.
                    found.append((tensor.name, span.start, left[hit], free[places[hit]]))
                    left = left[~hit]
            for name, start, rows, places in () if len(left) else found:
                taken[name, start][places] = True
                self._claim(layer, Part(name, _compact(rows), _compact(places + start)))

    def _ours(self, layer: Layer, rows: range | None = None) -> Tensor:
        return self._reader.weight(layer, None, rows)


def _span_for(layer: Layer, tensor: GgufTensor) -> range:
    """The rows of a tensor that may be a layer's. An expert keeps its number."""
    if (
        len(tensor.shape) < 2
        or tensor.shape[-1] != layer.columns
        or (layer.expert is None) == ("_exps." in tensor.name)
    ):
        return range(0)
    if layer.expert is None:
        return range(tensor.rows)
    return range(tensor.rows)[layer.expert * tensor.shape[-2] :][: tensor.shape[-2]]


def _compact(numbers: Tensor) -> Sequence[int]:
    """Tens of thousands of experts would have millions."""
    listed = numbers.tolist()
    spaced = range(listed[0], listed[-1] + 1, max(1, listed[min(1, len(listed) - 1)] - listed[0]))
    return spaced if list(spaced) == listed else tuple(listed)


def _runs(rows: int, layer: Layer) -> list[range]:
    step = rows if layer.transposed else max(1, _RUN_ELEMENTS // layer.columns)
    return runs_of(rows, step)


def _shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


# Where a given GGUF file keeps each of a model's layers, unless llama.cpp would run it as another model.

_REMEDY = "Give the model that it was made from."
# Tensors that the converter joins or leaves apart by its options and its version.
_OPTIONAL_FORMS = re.compile(r"\.(ffn_gate_up_exps|attn_qkv|attn_kv_b|ssm_in)\.")


def template_in(files: GgufFiles, reader: Reader, layout: Layout) -> GgufLayout:
    """A family that we know is read by llama.cpp's rules for it, so rows in a wrong order show in the KL."""
    require_loadable(files)
    require_runnable(layout, files.architecture)
    is_built = not why_not_built(layout) and files.architecture == metadata.known_family(layout).architecture
    template = (is_built and _in_family(files, layout)) or matched_template(files, reader, layout, _REMEDY)
    require_same_settings(files, layout, _REMEDY)
    limit = context_limit(layout, files.architecture, files.settings)
    if limit and files.settings.get("context_length") != limit.tokens:
        warn(f"The KL of {files.path.name} holds only within a context of {limit.tokens:,} tokens: {limit.reason}.")
    return _with_kept_experts(template, files, layout, reader.source)


def require_same_tokens(files: GgufFiles, origin: Origin) -> None:
    """Our KL is that of the weights on the source's tokens, so it says nothing of a file that loses some."""
    lost, others = compared(Vocabulary.of(files.fields), origin)
    if lost:
        raise WorkbenchError(f"{files.path} has another tokenizer than {origin.source.name}: {lost}. {_REMEDY}")
    if others:
        warn(f"The KL of {files.path.name} is measured on the source's tokens, and omits that {'; '.join(others)}.")


def _in_family(files: GgufFiles, layout: Layout) -> GgufLayout | None:
    """Return None for a file that joins other tensors than we do. It may lack those that the model does not run."""
    template = family_template(layout, files.listed[EMBEDDING].shape[0])
    if any(_OPTIONAL_FORMS.search(name) for name in files.listed.keys() - template.tensors.keys()):
        return None
    idle = {part.tensor for x, own in template.parts.items() if not is_run(layout, layout.by_name[x]) for part in own}
    idle |= {vector.tensor for name, vector in template.vectors.items() if not is_run(layout, name)}
    idle |= {name for name in template.generated if block_of(name, layout.blocks) == layout.blocks}
    tensors = {name: entry for name, entry in template.tensors.items() if name in files.listed or name not in idle}
    parts = {layer: own for layer, own in template.parts.items() if own[0].tensor in tensors}
    if layout.tied and HEAD in files.listed:  # Some publishers untie the head, to give it another type.
        embedding = next(layer.name for layer in layout.layers if layer.is_input_embedding)
        tensors[HEAD] = tensors[EMBEDDING]
        parts[embedding] = [*parts[embedding], parts[embedding][0]._replace(tensor=HEAD)]
    for name, entry in tensors.items():
        if name not in files.listed or _squeezed(files.listed[name].shape) != _squeezed(entry.shape):
            raise WorkbenchError(
                f"{files.path} is not a quantization of {layout.name}: it has no {name} of shape {list(entry.shape)}. "
                f"{_REMEDY}"
            )
    predictor = layout.blocks if metadata.predictors_in(files) else -1
    if unread := [name for name in files.listed if name not in tensors and block_of(name, layout.blocks) != predictor]:
        raise WorkbenchError(
            f"{files.path} holds {brief(sorted(unread))}, which {layout.name} does not have, so a KL from us would not "
            f"be its own. {_REMEDY}"
        )
    return replace(
        template,
        tensors=tensors,
        parts=parts,
        fields=files.fields,
        vectors={name: vector for name, vector in template.vectors.items() if vector.tensor in tensors},
        generated={name: own for name, own in template.generated.items() if name in tensors},
        latent={layer: names for layer, names in template.latent.items() if names[0] in tensors},
    )


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama-quantize drops leading axes of one."""
    return _squeezed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape
