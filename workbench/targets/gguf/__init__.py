"""GGUF, the one-file format of llama.cpp. Importing this imports neither torch nor the `gguf` package."""

from workbench.schemes.scheme import TYPES
from workbench.targets.gguf.names import gguf_name
from workbench.targets.gguf.target import GGUF

__all__ = ["GGUF", "TYPES", "gguf_name"]
