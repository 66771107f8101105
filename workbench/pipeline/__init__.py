"""The whole job in one call."""

from workbench.pipeline.running import run

__all__ = ["run"]
