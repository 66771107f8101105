"""AutoRound checkpoints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.families import family_of
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout, full_name
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import Scheme
from workbench.targets.autoround.config import AutoRoundConfig
from workbench.targets.autoround.rules import AutoRoundRules
from workbench.targets.codec import TensorCodec
from workbench.targets.container import TensorSpec
from workbench.targets.loading import VLLM, Loading, checked_in, in_transformers
from workbench.targets.target import Target

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.checkpoint.loader import Loader
    from workbench.schemes.grids import Quantized


class AutoRoundCodec(TensorCodec):
    def quantized_specs(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[TensorSpec]:
        name, groups = self.module_name(layer, True, layout), layer.columns // scheme.group(layer.columns)
        return [
            TensorSpec(f"{name}.qweight", "I32", (layer.columns * scheme.bits // 32, layer.rows), row_axis=1),
            TensorSpec(f"{name}.scales", "F16", (groups, layer.rows), row_axis=1),
            TensorSpec(f"{name}.qzeros", "I32", (groups, layer.rows * scheme.bits // 32), row_axis=1),
        ]

    def encode(self, quantized: Quantized, layer: Layer, layout: Layout, input_scale: float | None) -> list[Tensor]:
        import torch

        from workbench.schemes.packing import pack

        bits, scales = quantized.grid.scheme.bits, quantized.scales.scale[..., 0].T
        stored_zero = quantized.codes.new_full((scales.shape[1],), (1 << (bits - 1)) - 1)  # Zero point minus one.
        zeros = pack(stored_zero, bits).view(torch.int32).expand(len(scales), -1)
        return [pack(quantized.codes, bits).view(torch.int32).T, scales.half(), zeros]

    def decode(self, tensors: Sequence[Tensor], scheme: Scheme) -> Tensor:
        from workbench.schemes.packing import unpack

        packed, scales, zeros = tensors
        codes = unpack(packed.T, scheme.bits).float().unflatten(1, (len(scales), -1))
        zero_points = unpack(zeros, scheme.bits).float().T + 1
        return codes.sub_(zero_points[..., None]).mul_(scales.float().T[..., None]).flatten(1)

    def unpacked(
        self, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
    ) -> tuple[list[TensorInfo], dict[str, Scheme]]:
        from workbench.checkpoint.loader import loader_of

        plain, schemes, loader = [], {}, loader_of(config)
        for name, tensor in tensors.items():
            module, _, leaf = name.rpartition(".")
            if leaf == "qweight":
                scales, zeros = tensors.get(f"{module}.scales"), tensors.get(f"{module}.qzeros")
                if not (scales and zeros and all(len(t.shape) == 2 and t.nbytes for t in (tensor, scales, zeros))):
                    raise WorkbenchError(f"{module} lacks valid scales or zero points. Write it again.")
                groups, rows = scales.shape
                bits = max(1, 32 * zeros.shape[1] // rows)
                packed_along_rows = tensor.shape[1] != rows  # As AWQ's packing is.
                columns = tensor.shape[0] if packed_along_rows else 32 * tensor.shape[0] // bits
                shape = (columns, rows) if _is_conv1d(config, loader, module) else (rows, columns)
                plain.append(TensorInfo(f"{module}.weight", "BF16", shape))
                schemes[full_name(config, module)] = Scheme(bits, -(-columns // groups))
            elif leaf not in ("scales", "qzeros", "g_idx"):
                plain.append(tensor)
        return plain, schemes


def _is_conv1d(config: Mapping[str, Any], loader: Loader | None, module: str) -> bool:
    if loader is None:
        return family_of(config.get("model_type")).conv1d
    return type(loader.module_of(f"{module}.weight")).__name__ == "Conv1D"


AUTOROUND = Target.of(
    AutoRoundRules(),
    AutoRoundConfig,
    AutoRoundCodec,
    Loading(
        "transformers",
        ("auto-round",),
        (in_transformers("auto-round"), VLLM),
        runtimes="vLLM, transformers",
        checked=checked_in("transformers with auto-round"),
    ),
)
