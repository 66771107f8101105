"""GGUF, the one-file format of llama.cpp."""

from workbench.targets.gguf.target import GGUF, TYPES, gguf_name

__all__ = ["GGUF", "TYPES", "gguf_name"]
