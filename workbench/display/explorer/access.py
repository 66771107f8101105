"""How the explorer reaches the model, which it needs only for new schemes and for the slow actions."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError
from workbench.sensitivity.table import Sensitivity
from workbench.util.files import PathLike

# Told what is happening, and how far along it is from 0 to 1 (None: unknown).
Tell = Callable[[str, float | None], None]


class Access(NamedTuple):
    model: PathLike | None
    options: Mapping[str, Any]  # For whatever runs the model: the device, and so on.

    def weights_at_hand(self, sensitivity: Sensitivity) -> PathLike | None:
        """The given model, or the analysed one if it is on this disk. Ticking a width must never start a download."""
        from huggingface_hub import try_to_load_from_cache

        if self.model is not None:
            return self.model
        folder = Path(sensitivity.location)
        with suppress(WorkbenchError, ValueError, OSError):
            if not folder.is_absolute():
                config = try_to_load_from_cache(sensitivity.location, "config.json")
                if not isinstance(config, str):
                    return None
                folder = Path(config).parent
            return sensitivity.source(folder).folder
        return None
