"""vLLM's demands on a per-layer map, from its source (0.33) and from tests/rehearsal: no GPU kernel was run."""

from collections.abc import Iterable, Mapping

from workbench.checkpoint.families import FUSED
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.recognise import fused_modules, role_of
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import Scheme
from workbench.targets.findings import Finding, findings_by
from workbench.util.names import natural_key


def splits_columns(layer: Layer) -> bool:
    return layer.role.rpartition("_")[2] in ("o", "down") or layer.role in ("wo_b", "o_b_proj")


def why_model_unsupported(target: str, layout: Layout) -> str | None:
    """For the formats whose loaders look for plain Linears. They leave these others random, without an error."""
    for layer in layout.layers:
        if layer.transposed or (layer.stack_row is not None and layer.tensor.endswith("input_linear.weight")):
            kind = "Conv1D layers" if layer.transposed else "experts"
            return f"The loaders of {target} cannot read the {kind} of {layout.model_type}. Use autoround or mlx."
    return None


def why_not_runnable(layer: Layer, scheme: Scheme) -> str | None:
    """What any format asks of a layer's kind and shape."""
    multiple = 32 if scheme.data_type == "int" else 16
    if layer.kind == "router" or layer.role == "token_table":
        return f"the loaders keep every {layer.kind} at 16 bits"
    if layer.rows % multiple or layer.columns % multiple:
        return f"the shape {layer.rows} x {layer.columns} is not in multiples of {multiple}"
    if layer.columns % scheme.group(layer.columns):
        return f"width {layer.columns} is no multiple of the group size {scheme.group_size}"
    return None


def why_not_absorbed(name: str, static_inputs: bool) -> str | None:
    """Latent attention decodes with a copy of kv_b_proj, which vLLM gets by passing an identity through the layer."""
    if static_inputs and role_of(name) == "kv_b":
        return "vLLM copies kv_b_proj by multiplying it with ones, which a stored input scale would round"
    return None


def stored_group(columns: int, scales: TensorInfo | None, module: str) -> int:
    """The group size that the shape of a layer's `weight_scale` shows."""
    if scales is None or not scales.nbytes:
        raise WorkbenchError(f"{module} lacks a valid weight_scale. Write it again.")
    groups = max(scales.shape[1:], default=1)
    return -1 if groups == 1 else -(-columns // groups)


def why_not_splittable(layer: Layer, scheme: Scheme, tensor_parallel: int) -> str | None:
    """Why the layer cannot be cut across GPUs under this scheme."""
    if tensor_parallel == 1 or not layer.in_decoder or layer.role in ("q_a", "kv_a"):  # Those are replicated.
        return None
    gpus = f"on {tensor_parallel} GPUs"
    if splits_columns(layer):
        whole_words = 16 if scheme.bits % 4 == 0 else 32
        group = whole_words if scheme.group_size == -1 else scheme.group_size
        if layer.columns % (tensor_parallel * group):
            return f"width {layer.columns} {gpus} leaves shares that are no multiple of {group}"
    elif layer.rows * scheme.bits % (32 * tensor_parallel):
        return f"{layer.rows} rows {gpus} leave shares that do not fill whole words"
    return None


def with_partners(names: Iterable[str]) -> set[str]:
    """The names, and their partners in the two usual fused modules: one name cannot reveal the others."""
    found = set()
    for name in names:
        parent, _, leaf = name.rpartition(".")
        members = next((members for _, members in FUSED[:2] if leaf in members), (leaf,))
        found |= {f"{parent}.{member}" for member in members}
    return found


def split_modules(schemes: Mapping[str, Scheme]) -> dict[str, set[Scheme]]:
    """Fused modules whose members disagree."""
    found: dict[str, set[Scheme]] = {}
    for name, module in fused_modules(schemes).items():
        found.setdefault(module, set()).add(schemes[name])
    return {module: found[module] for module in sorted(found, key=natural_key) if len(found[module]) > 1}


def fused_findings(schemes: Mapping[str, Scheme]) -> list[Finding]:
    reasons = {
        module: f"vLLM needs one scheme here, and the members have {' and '.join(s.label for s in sorted(found))}"
        for module, found in split_modules(schemes).items()
        if not module.endswith(".indexer.wk_weights_proj")  # Its members are decoded to 16 bits as they are loaded.
    }
    return findings_by("error", reasons, "Give them one scheme: `workbench export --repair` widens them.")
