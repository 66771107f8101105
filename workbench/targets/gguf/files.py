"""Reading a GGUF file, or the parts of a split one."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gguf
import numpy as np

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.repository import Repository
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.errors import WorkbenchError
from workbench.targets.gguf.finding import PART
from workbench.targets.gguf.header import GgufTensor, Items, damaged, items_in, read_header
from workbench.targets.gguf.types import PLAIN, row_bytes

if TYPE_CHECKING:
    from torch import Tensor


def as_stored(tensor: GgufTensor) -> TensorInfo:
    """Blocks count as rows of bytes."""
    if tensor.type in PLAIN:
        return TensorInfo(tensor.name, PLAIN[tensor.type], tensor.shape, tensor.file, tensor.start)
    shape = (*tensor.shape[:-1], row_bytes(tensor.type, tensor.shape[-1]))
    return TensorInfo(tensor.name, "U8", shape, tensor.file, tensor.start)


class GgufFiles(TensorFiles):
    def __init__(self, path: Path) -> None:
        """`path` may be any part of a split file."""
        super().__init__(Repository(path.parent))
        self.path, self._paths, headers = path, [path], [read_header(path)]
        count = headers[0].fields["split.count"].value if "split.count" in headers[0].fields else 1
        if count not in (0, 1):
            self._paths = _parts(path, count)
            headers = list(map(read_header, self._paths))
        self.fields, self.listed = headers[0].fields, dict[str, GgufTensor]()
        for tensor in (tensor for header in headers for tensor in header.tensors):
            if self.listed.setdefault(tensor.name, tensor) is not tensor:
                raise damaged(path, f"it holds {tensor.name} twice")
        kind, architecture = self.value("general.type") or "model", self.value("general.architecture")
        if kind != "model" or architecture == "clip" or "token_embd.weight" not in self.listed:
            what = f"its type is {kind!r}" if kind != "model" else "it has no token_embd.weight"
            raise WorkbenchError(f"{path} holds no language model: {what}. Give the model's own GGUF file.")
        if not isinstance(architecture, str):
            raise damaged(path, "it names no architecture")
        self.architecture = architecture

    def value(self, key: str) -> Any:
        return self.fields[key].value if key in self.fields else None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Return the architecture's keys without its prefix, and with arrays as lists."""
        prefix = f"{self.architecture}."
        own = {key.removeprefix(prefix): field for key, field in self.fields.items() if key.startswith(prefix)}
        return {key: items_in(field) if isinstance(field.value, Items) else field.value for key, field in own.items()}

    @property
    def files(self) -> list[str]:
        return [path.name for path in self._paths]

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        return {name: as_stored(tensor) for name, tensor in self.listed.items()}

    def stored(self, name: str, rows: range | None = None) -> Tensor:
        """[rows, width]. `rows` counts over all axes but the last."""
        width, rows = self.tensors[name].shape[-1], range(self.listed[name].rows) if rows is None else rows
        return self.read(name, rows.start * width, (len(rows), width))

    def values(self, name: str, rows: range | None = None) -> Tensor:
        """`stored`, decoded to float32."""
        import torch

        stored, type_name = self.stored(name, rows), self.listed[name].type
        if type_name in PLAIN:
            return stored.float()
        try:
            with np.errstate(all="ignore"):  # Callers refuse what is not finite.
                return torch.from_numpy(gguf.dequantize(stored.numpy(), gguf.GGMLQuantizationType[type_name.upper()]))
        except NotImplementedError:
            raise WorkbenchError(
                f"{name} in {self.path} is {type_name}, which the gguf package cannot decode. Evaluate it in llama.cpp."
            ) from None


def _parts(path: Path, count: object) -> list[Path]:
    part = PART.fullmatch(path.name)
    if not part or int(part[3]) != count:
        raise WorkbenchError(
            f"{path} is one of {count} parts, which are found by names that end like -00001-of-00002.gguf. "
            "Give the parts their names back."
        )
    paths = [path.with_name(f"{part[1]}-{number + 1:05}-of-{part[3]}.gguf") for number in range(int(part[3]))]
    if missing := next((path for path in paths if not path.is_file()), None):
        raise WorkbenchError(f"{missing} is missing, and is one of the model's {count} parts. Download it too.")
    return paths
