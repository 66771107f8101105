"""The opened model that the stages share. Importing this does not import torch."""

from __future__ import annotations

import copy
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, Union

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.opening import ModelLike, load_tokenizer, open_source, side_files_of
from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.source import UntiedSource, WeightSource
from workbench.errors import TransientError, Wording, WorkbenchError, warn
from workbench.runtime.settings import Runtime
from workbench.targets import target_named
from workbench.targets.codec import Origin
from workbench.targets.target import Target
from workbench.util.files import PathLike, as_path, digest

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.checkpoint.reader import Reader
    from workbench.model.divergence import TokenScores
    from workbench.model.images import Processor
    from workbench.model.runner import Runner

T = TypeVar("T")


class ModelReference(NamedTuple):
    """A model and a tokenizer as the user gave them."""

    model: ModelLike
    tokenizer: Any = None  # None: the model's own.
    implied: bool = False  # The user gave no model, and this is the one that an analysis remembers.


class Model:
    """Weights, tokenizer and runner. Each is made once, when it is first needed."""

    def __init__(self, reference: ModelReference, runtime: Runtime) -> None:
        self.reference, self.runtime = reference, runtime
        self._runner: Runner | None = None
        self._settled = False
        self._completed: dict[tuple[object, ...], Layout] = {}
        self.scores: dict[str, TokenScores] = {}  # Of baselines, which the checkpoints of a family share.
        self._tied: Model | None = None
        self._untied: Model | None = None

    @cached_property
    def source(self) -> WeightSource:
        if self._tied is None:
            return open_source(self.reference.model, self.runtime)
        return UntiedSource(self._tied.source) if self._tied.settled_layout.tied else self._tied.source

    @property
    def as_stored(self) -> Model:
        return self._tied or self

    def matching(self, layout: Layout) -> Model:
        """This model, or for a layout that unties its head the same weights with a runner of their own."""
        stored = self.as_stored
        if not layout.untied:
            return stored
        if stored._untied is None:
            stored.unload()
            stored._untied = Model(stored.reference, stored.runtime)
            stored._untied._tied, stored._untied._settled = stored, True
        return stored._untied

    @property
    def layout(self) -> Layout:
        return self.source.layout

    @property
    def settled_layout(self) -> Layout:
        """The layout with what only the weights can tell: whether a tie is true, and whether float16 can hold a float32
        model.
        """
        if not self._settled:
            self._settled = True
            self.source.settle_tie()
            if self.source.is_narrowed_to_float16 and self._needs_bfloat16():
                self.source.widen_range()
        return self.layout

    @property
    def origin(self) -> Origin:
        runtime = self.runtime
        return Origin(
            self.source, self.side_files, runtime.trust_remote_code, None, runtime.llama_cpp, runtime.split_bytes
        )

    def layout_for(self, target: Target, base: Path | None = None, layout: Layout | None = None) -> Layout:
        """The model's layout, or an analysis's copy of it, with all that the target needs to write it."""
        layout = layout or self.layout
        if target.takes_template and (key := (target.name, base, layout)) not in self._completed:
            # An analysis holds an equal layout, and a template may cost a pass over all weights.
            if (alike := (target.name, base, digest(layout.to_json()))) not in self._completed:
                self._completed[alike] = target.codec.completed(layout, self.origin._replace(base=base))
            self._completed[key] = replace(layout, template=self._completed[alike].template)
        return self._completed.get((target.name, base, layout), layout)

    @cached_property
    def reader(self) -> Reader:
        from workbench.checkpoint.reader import Reader

        if not (self.source.shards and self.source.shards.drops_shards):
            _ = self.settled_layout
        return Reader(self.source)

    @cached_property
    def side_files(self) -> SideFiles:
        """The source's, with the given tokenizer in place of its own."""
        return side_files_of(self.source, self.reference.tokenizer)

    @cached_property
    def tokenizer(self) -> Any:
        """Loaded from the files that a checkpoint gets, so a given one is never called or changed."""
        return load_tokenizer(self.source, self.side_files, self.runtime.trust_remote_code)

    @cached_property
    def processor(self) -> Processor | None:
        """The processor, or None for a model that reads text alone."""
        from workbench.model.images import Processor, sees_images

        sees = sees_images(self.source)
        return Processor(self.source, self.side_files, self.runtime.trust_remote_code) if sees else None

    @property
    def runner(self) -> Runner:
        from workbench.model.runner import Runner

        reader = self.reader  # First, since settling the layout may itself need a runner.
        self._runner = self._runner or Runner(reader, self.runtime, self._image_inputs)
        return self._runner

    def _needs_bfloat16(self) -> bool:
        from workbench.model.runner import overflows_float16

        source = self.source
        size = sum(tensor.nbytes for tensor in source.tensors.values())
        try:
            found = source.cache.remembered_hash(
                f"range-{source.stamp}", size, lambda: str(overflows_float16(self.runner))
            )
        except TransientError:
            raise
        except WorkbenchError:
            warn(f"{source.name} is float32 and cannot be run, so it becomes float16 with no test for overflow.")
            return False
        return found == "True"

    def default_to_tokenizer(self, tokenizer: Any) -> None:
        """Use this one unless the user gave another. It must come before the first use of either."""
        if self.reference.tokenizer is None:
            self.reference = self.reference._replace(tokenizer=tokenizer)

    def with_runtime(self, runtime: Runtime) -> Model:
        """The same weights and tokenizer, with a runner of their own."""
        other = copy.copy(self)
        other.runtime, other._runner, other.source, other.reader = runtime, None, self.source, self.reader
        other._untied = None
        return other

    def unload(self) -> None:
        """Free the weights on the device. They are read again if the model is run again."""
        if self._runner:
            self._runner.unload()

    def unloading_on_oom(self, work: Callable[[], T]) -> T:
        """Do work that does not run the model. If the device runs out of memory, again without the weights on it."""
        from workbench.runtime.devices import return_freed_memory, surviving_oom

        for _ in range(2):
            with surviving_oom():
                return work()
            self.unload()
            gc.collect()
            return_freed_memory()
        raise TransientError(
            Wording("Out of memory, even without the model on the device. Free it, or use {device:cpu}.")
        )

    def close(self) -> None:
        if self._runner:
            self._runner.close()
            self._runner = None
        if self._untied:
            self._untied.close()

    def _image_inputs(self, tokens: Tensor, images: tuple[bytes, ...]) -> dict[str, Tensor]:
        if not self.processor:
            raise WorkbenchError(f"The analysis has images, and {self.source.name} reads none. Analyze it again.")
        return self.processor.inputs(tokens, images)


AnyModel = Union[Model, ModelLike]  # noqa: UP007 (ModelLike holds a forward reference)


def base_path(gguf_base: PathLike | None, target: str) -> Path | None:
    if gguf_base is not None and not (chosen := target_named(target)).takes_template:
        raise WorkbenchError(
            Wording(f"{{gguf_base}} is for the gguf target, and this is {chosen.name}. Pass {{target:gguf}}.")
        )
    return None if gguf_base is None else as_path(gguf_base, "the path of a 16-bit GGUF file")


@contextmanager
def opened(model: AnyModel | ModelReference, tokenizer: Any, runtime: Runtime) -> Iterator[Model]:
    """How public functions take a model. One that is already open keeps its own runtime, and stays open."""
    if isinstance(model, Model):
        yield model
        return
    reference = model if isinstance(model, ModelReference) else ModelReference(model, tokenizer)
    with _in_default_modes(), closing(Model(reference, runtime)) as own:
        yield own


@contextmanager
def _in_default_modes() -> Iterator[None]:
    """The caller may be in inference mode, where the probe has no gradients, or in a mode that rounds our sums."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            from workbench.runtime.devices import exact_products

            stack.enter_context(exact_products())
            stack.enter_context(torch.inference_mode(False))
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
