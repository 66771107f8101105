"""Reaching one block of a model without running the others.

The model's own forward pass is run with stand-ins for its blocks, which give back what the real ones gave earlier. So
masks, positions, image features and whatever else the model does between blocks are its own work, in any family.
"""

import copy
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from workbench.checkpoint.decoding import bytes_of
from workbench.runtime.cache import Cache

# Activations held on their device up to a limit, then in the host's memory, and then on disk.


class Activation(NamedTuple):
    """A stored tensor. Whoever holds it calls `release` once, after which its room is used again."""

    get: Callable[[], Tensor]
    release: Callable[[], None]


class ActivationStore:
    def __init__(self, limit: float, host_limit: float, cache: Cache) -> None:
        self.limit, self.host_limit, self._cache = limit, host_limit, cache
        self.held_bytes = self.host_bytes = self.file_bytes = 0
        self._holes: dict[int, list[int]] = {}  # By size: places in the file that can be used again.
        self._file: IO[bytes] | None = None

    def put(self, tensor: Tensor) -> Activation:
        if self.held_bytes + tensor.nbytes <= self.limit or tensor.requires_grad:
            self._count(tensor.nbytes)
            return Activation(lambda: tensor, partial(self._count, -tensor.nbytes))
        # torch rounds a pinned block up to a power of two.
        locked = 1 << (tensor.nbytes - 1).bit_length() if tensor.is_cuda else tensor.nbytes
        return self._on_host(tensor, locked) if self.host_bytes + locked <= self.host_limit else self._on_disk(tensor)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _count(self, size: int) -> None:
        self.held_bytes += size

    def _count_on_host(self, size: int) -> None:
        self.host_bytes += size

    def _on_host(self, tensor: Tensor, locked: int) -> Activation:
        # Both copies are queued in order with the device's work, so neither waits for it.
        held = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        held.copy_(tensor, non_blocking=True)
        self._count_on_host(locked)
        get = partial(held.to, tensor.device, non_blocking=True)
        return Activation(get, partial(self._count_on_host, -locked))

    def _on_disk(self, tensor: Tensor) -> Activation:
        # Nameless, so that a killed run leaves nothing. Not in /tmp, which is often memory itself.
        file = self._file = self._file or tempfile.TemporaryFile(dir=self._cache.folder())  # noqa: SIM115
        shape, dtype, device, holes = (
            tensor.shape,
            tensor.dtype,
            tensor.device,
            self._holes.setdefault(tensor.nbytes, []),
        )
        place = file.seek(holes.pop()) if holes else file.seek(0, os.SEEK_END)
        self.file_bytes = max(self.file_bytes, place + file.write(bytes_of(tensor.contiguous().cpu())))

        def get() -> Tensor:
            result = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
            file.seek(place)
            file.readinto(bytes_of(result))  # type: ignore[attr-defined]
            return result.to(device, non_blocking=device.type == "cuda")

        return Activation(get, partial(holes.append, place))


class BlockOutputs(NamedTuple):
    """What a block leaves for later ones besides its hidden state."""

    extras: tuple[Any, ...] | None  # The rest of the tuple that it returns. None if it returns a bare tensor.
    shared: dict[int | str, dict[Any, Any]]  # Mappings that blocks fill, such as shared keys and values, by argument.

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(tuple(self)) if isinstance(leaf, Tensor) and leaf.is_floating_point()]

    def detached(self) -> "BlockOutputs":
        """A tensor that is only passed on stays the same object, in which the gradients of all its users add up."""
        return BlockOutputs(*tree_map_only(Tensor, lambda x: x.detach() if x.grad_fn else x, tuple(self)))


class Batch:
    """Sequences on their way through the blocks."""

    def __init__(self, tokens: Tensor, inputs: Mapping[str, Tensor], store: ActivationStore) -> None:
        """`inputs` are the model's other arguments, which a sequence with images has."""
        self.tokens, self.inputs, self._store = tokens, inputs, store
        self.counted: Tensor | None = None  # [sequences, length]: false at images and padding. None: all count.
        self.handovers: dict[int, BlockOutputs] = {}  # Of each block that has run.
        self.image_features: dict[int, Any] = {}
        self._hidden: Activation | None = None

    @property
    def hidden(self) -> Tensor | None:
        """The hidden state, or None before the first block."""
        return self._hidden.get() if self._hidden else None

    @hidden.setter
    def hidden(self, value: Tensor | None) -> None:
        self.release()
        self._hidden = None if value is None else self._store.put(value)

    def advance(self, output: Tensor) -> Activation | None:
        """Take `output` as the hidden state, and hand over the earlier one instead of releasing it."""
        earlier, self._hidden = self._hidden, self._store.put(output)
        return earlier

    def as_leaf(self, hidden: Tensor | None) -> Tensor | None:
        """Take `hidden` as the hidden state, and return the tensor in which its gradient will gather."""
        self.hidden = leaf = None if hidden is None else hidden.detach().requires_grad_()
        return leaf

    def release(self) -> None:
        if self._hidden:
            self._hidden.release()
            self._hidden = None

    def last_before(self, block: int) -> int | None:
        return max((index for index in self.handovers if index < block), default=None)


class _ReachedError(Exception):
    """Ends a forward pass at the block that is wanted."""


class Replay:
    def __init__(self, model: Any, blocks: nn.ModuleList) -> None:
        self._model, self._blocks = model, blocks
        # Most extras are attention maps, which are large and which no later block reads.
        self.keeps_extras = False
        self._seeing = [module for module in (model, *model.children()) if hasattr(module, "get_image_features")]

    def run(self, batch: Batch, index: int) -> tuple[Tensor, BlockOutputs] | None:
        """One block, on the batch's hidden state. None if the model passes it by for this batch."""
        calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        with suppress(_ReachedError):
            self._forward(batch, index, calls)
        if not calls:
            return None
        ((arguments, options),) = calls
        given: list[tuple[int | str, Any]] = [*enumerate(arguments), *options.items()]
        shared = {key: value for key, value in given if isinstance(value, MutableMapping) and not value}
        if (previous := batch.last_before(index)) is not None:
            for key, mapping in shared.items():
                mapping.update(batch.handovers[previous].shared.get(key, {}))
        output, extras = self._blocks[index](*arguments, **options), None
        if isinstance(output, tuple | list):
            output, extras = output[0], tuple(extra if self.keeps_extras else None for extra in output[1:])
        return output, BlockOutputs(extras, {key: dict(mapping) for key, mapping in shared.items()})

    def logits(self, batch: Batch) -> Tensor:
        """Return the logits from the last block's hidden state, through the model's own norm, head and logit
        scaling.
        """
        return self._forward(batch, len(self._blocks), []).logits

    def _forward(self, batch: Batch, stop: int, calls: list[Any]) -> Any:
        previous, hidden = batch.last_before(stop), batch.hidden
        scratch = None if hidden is None else hidden.detach().clone()  # The model may change it in place.

        def stand_in(index: int, *arguments: Any, **options: Any) -> Any:
            if index >= stop:
                calls.extend([(arguments, options)] * (index == stop))
                raise _ReachedError
            assert hidden is not None
            value, extras = hidden.clone() if index == previous else scratch, batch.handovers[index].extras
            return value if extras is None else (value, *extras)

        forwards = [(block, "forward", partial(stand_in, index)) for index, block in enumerate(self._blocks)]
        towers = [
            (module, "get_image_features", partial(_once, batch.image_features, key, module.get_image_features))
            for key, module in enumerate(self._seeing if batch.inputs else ())
        ]
        with replaced([*forwards, *towers]):
            return self._model(input_ids=batch.tokens, **batch.inputs, use_cache=False)


def _once(results: dict[int, Any], key: int, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a function once for each key, or the vision tower would run again for each block."""
    if key not in results:
        results[key] = function(*arguments, **options)
    return results[key]


@contextmanager
def replaced(methods: list[tuple[Any, str, Any]]) -> Iterator[None]:
    for module, name, replacement in methods:
        vars(module)[name] = replacement
    try:
        yield
    finally:
        for module, name, _ in methods:
            del vars(module)[name]


# The model's last step, from features to logits, for any run of tokens.
#
# The logits of a whole batch would often take more memory than all else. Models scale, cap or mask them in their own
# forward pass, so that pass is replayed on a few sample tokens, and the head is given the real features instead.

Projection = Callable[[Tensor], Tensor]


class _HeadReachedError(Exception):
    """Ends a forward pass at the head."""


class Head:
    """This is the head for a model whose head cannot be given other tokens than the batch's: its features are the
    logits.
    """

    def features(self, forward: Callable[[], Tensor]) -> Tensor:
        """[sequences, length, width], from a pass that would give the logits."""
        return forward()

    def logits(self, features: Tensor, projection: Projection | None = None) -> Tensor:
        """[tokens, vocabulary] from [tokens, width], under the present weights or those that were `frozen`."""
        return features.clone()

    def frozen(self) -> Projection:
        """The present weights, which stay when others are loaded."""
        return lambda features: features


class ReplayedHead(Head):
    def __init__(self, module: Any, sample: Callable[[], Tensor]) -> None:
        """`sample` replays the model's pass without its blocks."""
        self._module, self._sample = module, sample

    def features(self, forward: Callable[[], Tensor]) -> Tensor:
        found: list[Tensor] = []

        def stop(_: Any, inputs: tuple[Tensor, ...]) -> None:
            found.append(inputs[0])
            raise _HeadReachedError

        with self._module.register_forward_pre_hook(stop), suppress(_HeadReachedError):
            forward()
        return found.pop()

    def logits(self, features: Tensor, projection: Projection | None = None) -> Tensor:
        methods = [(self._module, "forward", projection)] if projection else []
        with self._module.register_forward_pre_hook(lambda *_: features[None]), replaced(methods):
            return self._sample().flatten(0, -2)

    def frozen(self) -> Projection:
        module = copy.copy(self._module)
        module._parameters = {name: x if x is None else x.detach() for name, x in module._parameters.items()}
        return module.forward
