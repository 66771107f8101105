"""Keys for users' functions and objects, under which results may be stored.

A key covers code, defaults, closures, state, and the globals and helpers that those reach. Code that may read
anything else, such as a file or the environment, has no lasting key.
"""

import builtins
import dis
import functools
import inspect
import re
import sys
import types
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

# Libraries that compute from their arguments, except under the names below. Their code is known by their version.
_LIBRARIES = re.compile(
    r"_?(builtins|abc|collections|contextlib|copy|copyreg|dataclasses|decimal|enum|fractions|functools|heapq|itertools"
    r"|json|math|operator|random|re|reprlib|statistics|string|typing|unicodedata"
    r"|numpy|optuna|pandas|scipy|tokenizers|torch|transformers|workbench\.schemes)(?=\.|$)"
)
_READS = re.compile(
    r"(^|_)(load|read|open)|file$|from_?(pretrained|regex)|fromtxt|memmap|^(pipeline|hub|os|sys|io)$", re.IGNORECASE
)
_DYNAMIC = (eval, exec, compile, globals, input, __import__)
_PLAIN = (type(None), bool, int, float, complex, str, type(...), type(NotImplemented))
_OF_COMPILED_CLASSES = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
# What Python keeps in a class or a module for its own use.
_BOOKKEEPING = frozenset(
    {"_abc_impl", "__dict__", "__weakref__", "__slotnames__", "__annotations__", "__dataclass_fields__"}
    | {"__builtins__", "__cached__", "__file__", "__loader__", "__spec__", "__firstlineno__"}
)
_MOST_OBJECTS = 3_000_000  # A few seconds' work.


def content_key(value: object) -> str:
    """Return the same key only for values that are known to act alike. If that is unknown, it is new at each call."""
    try:
        return _Walk().key(value)
    except Exception:  # Users' classes refuse to give their state in ways of their own.
        return uuid.uuid4().hex


def function_name(function: Any) -> str:
    """Return the name in the source code, which recipes may hold. `__name__` may have been made from data."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_name if code else type(function).__name__


class _UnknownError(Exception):
    """What it does depends on more than its content."""


class _Walk:
    def __init__(self) -> None:
        self._hash, self._count = xxhash.xxh3_128(sys.version.encode()), 0
        self._seen: dict[int, tuple[int, object]] = {}  # It holds each object, so that no other gets its id.

    def key(self, value: object) -> str:
        self._add(value)
        return self._hash.hexdigest()

    def _add(self, value: Any) -> None:
        self._count += 1
        if self._count > _MOST_OBJECTS:
            raise _UnknownError
        if (kind := type(value)) in _PLAIN:
            self._write(ascii(value))
        elif kind in (bytes, bytearray, memoryview):
            self._write(f"{kind.__name__} {xxhash.xxh3_128_hexdigest(value)}")
        elif id(value) in self._seen:
            self._write(f"@{self._seen[id(value)][0]}")
        else:
            if kind is not tuple:  # Whether equal tuples are one object is up to the compiler.
                self._seen[id(value)] = len(self._seen), value
            self._write(f"{kind.__name__}(")
            for part in _parts(value):
                self._add(part)
            self._write(")")

    def _write(self, words: str) -> None:
        self._hash.update(f"{words},".encode())


def _parts(value: Any) -> Any:
    """Return all that makes `value` what it is."""
    kind, torch = type(value), sys.modules.get("torch")
    if kind in (tuple, list):
        return value
    if kind in (dict, types.MappingProxyType):
        return (part for pair in value.items() for part in pair)
    if kind in (set, frozenset):  # Their order differs between processes.
        return sorted(_Walk().key(item) for item in value)
    if torch and isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
        return kind, str(value.dtype), tuple(value.shape), data, vars(value)
    match value:
        case types.FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            around = _library(value.__globals__.get("__name__"), value.__name__) or list(_reached(value))
            return value.__code__, value.__defaults__, value.__kwdefaults__, cells, vars(value), around
        case types.CodeType():
            counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable, counts
        case types.ModuleType():
            if known := _library(value.__name__):
                return known
            if not value.__file__ or not value.__file__.endswith(".py"):
                raise _UnknownError
            return [_members(value)]
        case type():
            known = _library(value.__module__)
            return (
                (value.__qualname__, known) if known else (value.__qualname__, kind, value.__bases__, _members(value))
            )
        case types.MethodType():
            return value.__func__, value.__self__
        case types.BuiltinFunctionType():
            if value in _DYNAMIC:
                raise _UnknownError
            owner = value.__self__
            if owner is None or isinstance(owner, types.ModuleType):
                return _compiled(value.__module__, value.__name__)
            return _compiled((owner if isinstance(owner, type) else type(owner)).__module__, value.__name__), owner
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return value.fget, value.fset
        case functools.cached_property():
            return [value.func]
    if isinstance(value, _OF_COMPILED_CLASSES):
        return _compiled(value.__objclass__.__module__, value.__name__), value.__objclass__
    return _state(value)


def _state(value: Any) -> Any:
    """Return what pickle would store. Nothing is pickled."""
    if type(value) is re.Pattern:
        return value.pattern, value.flags
    if type(value).__name__ == "ufunc":
        return _compiled(type(value).__module__, value.__name__)
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):  # The name of a global.
        return _compiled(type(value).__module__, reduced), getattr(value, "__wrapped__", None)
    # A user's `__getstate__` may leave out what matters.
    own = None if _library(type(value).__module__) else getattr(value, "__dict__", None)
    return type(value), own, *(list(part) if isinstance(part, Iterator) else part for part in reduced)


def _members(owner: object) -> dict[str, object]:
    return {name: member for name, member in vars(owner).items() if name not in _BOOKKEEPING}


def _reached(function: types.FunctionType) -> Iterator[object]:
    """Yield the globals and the modules that its code names."""
    codes = [function.__code__]
    while codes:
        code = codes.pop()
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield function.__globals__.get(step.argval, getattr(builtins, step.argval, None))
            elif step.opname == "IMPORT_NAME":
                yield _compiled(step.argval, "")
            elif step.opcode in dis.hasname and _READS.search(step.argval):
                raise _UnknownError


def _compiled(module: str | None, name: str) -> tuple[str, ...]:
    """Return the name and version of code that we cannot look into, which must be a known library's."""
    if not (known := _library(module, name)):
        raise _UnknownError
    return known


def _library(module: str | None, name: str = "") -> tuple[str, ...]:
    """Return the name and version of a part of a known library, and nothing for other code."""
    if not module or not (found := _LIBRARIES.match(module)):
        return ()
    if _READS.search(name) or _READS.search(module.rpartition(".")[2]):
        raise _UnknownError
    if found[0].startswith("workbench"):  # After an edit, either code may run: it may or may not be reloaded.
        return module, name, _ROUNDING_CODE_AT_IMPORT, _rounding_code()
    return module, name, str(getattr(sys.modules.get(found[0]), "__version__", ""))


def _rounding_code() -> str:
    """Return the hash of our own roundings and grids, which people edit and add to within one version."""
    files = sorted(Path(__file__).parents[1].glob("schemes/*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))


_ROUNDING_CODE_AT_IMPORT = _rounding_code()
