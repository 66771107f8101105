"""A checkpoint in a folder or on the Hub, read as far as its config and headers."""

import fnmatch
import hashlib
import json
import os
import re
import shutil
import threading
from collections.abc import Collection
from functools import cached_property
from pathlib import Path, PurePosixPath

from workbench.checkpoint.encodings import Decoded, decoded_view
from workbench.checkpoint.header import TensorInfo, read_header
from workbench.checkpoint.layout import Layout
from workbench.checkpoint.recognise import build_layout
from workbench.errors import WorkbenchError
from workbench.util.files import (
    LFS_POINTER,
    PathLike,
    as_path,
    cache_folder,
    digest,
    list_folder,
    read_json_object,
    require_real_file,
    write_json,
    write_text,
)

INDEX = "model.safetensors.index.json"
PICKLES = ("pytorch_model*.bin", "*.pth", "*.pt", "*.ckpt")
# The same weights in other formats: copying them would undo the saving.
OTHER_WEIGHTS = (
    *("*.safetensors", "*.index.json", "pytorch_model*.bin", "consolidated*", "model*.pt", "*.ckpt"),
    *("*.h5", "*.msgpack", "*.ot", "*.tflite", "*.gguf", "*.onnx", "*.onnx_data"),
    *("onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*"),
)


class Source:
    def __init__(self, model: PathLike) -> None:
        path = as_path(model)
        self._repo = None
        self._passing: Path | None = None
        self._headers: dict[str, dict[str, TensorInfo]] = {}
        self._lock = threading.Lock()
        if path.is_file():
            raise WorkbenchError(f"{path} is a file. Give the folder that holds config.json and the weights.")
        if path.is_dir():
            self.folder = path.absolute()
            self.location = str(self.folder)
            self.name = path.resolve().name
        elif isinstance(model, os.PathLike) or str(model).startswith((".", "/", "~")):
            raise WorkbenchError(f"The folder {path} does not exist. Check the path.")
        else:
            from workbench.checkpoint.hub import HubRepo

            self._repo = HubRepo(model)
            self.folder = self._repo.folder
            self.location = self.name = model
        if not (self.folder / "config.json").is_file():
            raise WorkbenchError(f"{self.folder} has no config.json. {_where_else(self.folder)}")
        self.config = read_json_object(self.folder / "config.json")

    @cached_property
    def files(self) -> list[str]:
        return self._repo.files if self._repo else list_folder(self.folder)

    def fetch(self, file: str) -> Path:
        if self._repo is None or (self.folder / file).exists():
            return self.folder / file
        if self._passing and file in self.shards:
            return self._repo.fetch_into(self._passing, file)
        return self._repo.fetch(file)

    def locate(self, tensor: str) -> tuple[Path, TensorInfo]:
        """A stored tensor's file on this machine, and its place there."""
        info = self.tensors[tensor]
        if self._repo is None:
            return self.folder / info.file, info
        with self._lock:
            path = self.fetch(info.file)
            if info.file not in self._headers:  # Those read over the network have no file positions.
                self._headers[info.file] = {found.name: found for found in read_header(path.parent, path.name)}
        return path, self._headers[info.file][tensor]

    def shards_of(self, tensor: str) -> list[str]:
        """Those that a decoded tensor is made from: a scale can lie in another shard than its weight."""
        encoding = self.decoded.encodings.get(tensor)
        return [self.tensors[name].file for name in ((encoding.data, encoding.scale) if encoding else [tensor]) if name]

    @property
    def unfetched(self) -> dict[str, int]:
        """Bytes of each shard that is still only on the Hub."""
        sizes = {shard: 0 for shard in self.shards if not (self.folder / shard).exists()}
        for tensor in self.tensors.values() if sizes else ():
            if tensor.file in sizes:
                sizes[tensor.file] += tensor.nbytes
        return sizes

    def pass_through(self, folder: Path) -> None:
        """Download shards into `folder`, from where `drop_shards` deletes them. The Hub's cache is left alone."""
        self._passing = folder

    @property
    def drops_shards(self) -> bool:
        return self._passing is not None

    def drop_shards(self, keep: Collection[str]) -> None:
        if self._passing:
            for shard in set(self.shards).difference(keep):
                (self._passing / shard).unlink(missing_ok=True)

    @cached_property
    def side_files(self) -> list[str]:
        """Everything that is neither weights nor config.json."""
        return [file for file in self.files if file != "config.json" and not _matches(file, OTHER_WEIGHTS)]

    def with_side_files(self) -> Path:
        """A folder from which transformers can load the config and the tokenizer."""
        for file in self.side_files:
            self.fetch(file)
        try:
            json.loads((self.folder / "config.json").read_text("utf-8"))
        except ValueError:  # It reads only UTF-8 without a byte-order mark.
            folder = cache_folder("configs", digest(self.location, self.stamp))
            self.copy_side_files(folder)
            write_json(folder / "config.json", self.config)
            return folder
        return self.folder

    def copy_side_files(self, folder: Path, leaving_out: Collection[str] = ()) -> None:
        for file in (file for file in self.side_files if file not in leaving_out):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.fetch(file), folder / file)

    @cached_property
    def _index(self) -> dict[str, str]:
        if INDEX not in self.files:
            return {}
        index = read_json_object(self.fetch(INDEX)).get("weight_map")
        if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
            raise WorkbenchError(f"{self.name}: {INDEX} has no valid weight_map. Download it again.")
        for file in set(index.values()):
            if not file.isprintable():
                raise WorkbenchError(f"{self.name}: {INDEX} has the invalid file name {file!r}. Download it again.")
            if PurePosixPath(file).is_absolute() or ".." in file.replace("\\", "/").split("/") or ":" in file:
                raise WorkbenchError(f"{self.name}: {INDEX} points outside its folder, to {file!r}. Get a clean copy.")
        return index

    @cached_property
    def shards(self) -> list[str]:
        if self._index:
            return sorted(set(self._index.values()))
        if "model.safetensors" in self.files:
            return ["model.safetensors"]
        if found := [file for file in self.files if re.fullmatch(r"[^./][^/]*\.safetensors", file)]:
            if (series := re.search(r"-of-(\d{1,6})\.", found[0])) and len(found) < int(series[1]):
                raise WorkbenchError(f"{self.name} has {len(found)} of its {int(series[1])} shards. Download the rest.")
            return found
        if any(_matches(file, PICKLES) for file in self.files):
            raise WorkbenchError(
                f"{self.name} has only pickled weights, which can run code when opened. "
                "Convert them to safetensors first."
            )
        raise WorkbenchError(f"{self.name} has no .safetensors file. Download the weights into the folder.")

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        found: dict[str, TensorInfo] = {}
        for shard in self.shards:
            for tensor in self._repo.header(shard) if self._repo else read_header(self.folder, shard):
                if tensor.name in found:
                    raise WorkbenchError(
                        f"{self.name} holds {tensor.name} twice, in {found[tensor.name].file} and {shard}. "
                        "Remove the file that does not belong."
                    )
                found[tensor.name] = tensor
        if missing := self._index.keys() - found.keys():
            raise WorkbenchError(
                f"{self.name}: {INDEX} lists {min(missing)}, which no shard holds. Download the model again."
            )
        return found

    @cached_property
    def decoded(self) -> Decoded:
        """The tensors that the model computes with: FP8 and MXFP4 ones as bfloat16, and no scales."""
        return decoded_view(self.name, self.config, self.tensors)

    @cached_property
    def layout(self) -> Layout:
        layout = build_layout(self.name, self.config, self.decoded.tensors.values())
        for path in filter(Path.is_file, self.folder.glob("tokenizer*")):  # Else a checkpoint would get the pointer.
            with path.open("rb") as stream:
                require_real_file(stream.read(len(LFS_POINTER)), path)
        return layout

    @cached_property
    def fingerprint(self) -> str:
        """Names the weights by content, wherever they lie."""
        remote = {shard: self._repo.sha256(shard) for shard in self.unfetched} if self._repo else {}
        return digest(self.config, [remote.get(shard) or file_hash(self.fetch(shard)) for shard in self.shards])

    @property
    def stamp(self) -> str:
        """Changes whenever the weights may have. Unlike the fingerprint, it reads none."""
        if self._repo:
            return self.folder.name  # The commit.
        states = [(self.folder / shard).stat() for shard in self.shards]
        return digest(self.config, [(state.st_size, state.st_mtime_ns) for state in states])


def _where_else(folder: Path) -> str:
    if (folder / "adapter_config.json").exists():
        return "It is an adapter: merge it into its base model first."
    if inside := [*folder.glob("snapshots/*/config.json"), *folder.glob("*/config.json")]:
        return f"Give the model's own folder, such as {min(inside).parent}."
    return "Give a transformers model folder."


def _matches(file: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(file, pattern) for pattern in patterns)


def file_hash(path: Path) -> str:
    """SHA-256 of a file. Large ones are hashed once, until they change."""
    status = path.stat()
    identity = digest(path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    memo = cache_folder("hashes") / identity
    if memo.exists():
        return memo.read_text()
    with path.open("rb") as stream:
        value = hashlib.file_digest(stream, "sha256").hexdigest()
    if status.st_size > 50_000_000:
        write_text(memo, value)
    return value
