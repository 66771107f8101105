"""How the explorer reaches the model, which it needs only for new schemes and for the slow actions."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError
from workbench.model.model import Model, ModelReference, opened
from workbench.runtime.settings import Runtime
from workbench.searching.pricing import sized_layout
from workbench.sensitivity.table import Sensitivity
from workbench.targets import target_named

# Told what is happening, and how far along it is from 0 to 1 (None: unknown).
Tell = Callable[[str, float | None], None]


@dataclass(frozen=True)
class Access:
    """The model is opened for each action, so that it takes no memory while the user only looks."""

    reference: ModelReference
    runtime: Runtime
    gguf_base: Path | None = None
    _layouts: dict[str, Layout] = field(default_factory=dict)  # By target. Comparing a template reads every weight.

    def opened(self) -> AbstractContextManager[Model]:
        return opened(self.reference, None, self.runtime)

    def layout_for(self, sensitivity: Sensitivity, target: str) -> Layout:
        if not target_named(target).codec.needs_origin:
            return sensitivity.as_analysed.layout
        if target not in self._layouts:
            model = self.at_hand(sensitivity) or (Model(self.reference, self.runtime) if self.gguf_base else None)
            with closing(model) if model else nullcontext():
                self._layouts[target] = sized_layout(model, sensitivity, target, self.gguf_base)
        return self._layouts[target]

    def at_hand(self, sensitivity: Sensitivity) -> Model | None:
        """The given model, or the analysed one if it is on this machine. Ticking a width never starts a download."""
        from workbench.checkpoint.hub import cached_snapshot

        if not self.reference.implied:
            return Model(self.reference, self.runtime)
        with suppress(WorkbenchError, ValueError, OSError):
            place: Any = self.reference.model
            if isinstance(place, str) and not Path(place).is_absolute() and not (place := cached_snapshot(place)):
                return None
            model = Model(self.reference._replace(model=place), self.runtime)
            if not model.source.unfetched:
                sensitivity.require_model(model)
                return model
        return None
