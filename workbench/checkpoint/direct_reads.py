"""Linears whose `.weight` other code reads itself. A packed layer has none, so such a model fails."""

import ast
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

_Read = tuple[
    str, tuple[str, ...]
]  # A child (empty: itself), and the attributes of its parent on which the read depends.


def reader_in_forward(modules: Mapping[str, Any], path: str) -> str | None:
    """The class of the module whose methods read the layer's weight, if there is one."""
    parent, _, child = path.rpartition(".")
    kind: type = type(modules[parent])
    reads = _forward_reads(kind)
    if any(name == child and all(getattr(modules[parent], flag, True) for flag in flags) for name, flags in reads):
        return kind.__name__
    further: list[type] = [type(module) for module in _above(modules, parent)]
    chain = f".{parent.rpartition('.')[2]}.{child}.weight"
    return next((kind.__name__ for kind in further if parent and chain in _forward_source(kind)), None)


def is_read_in_initialisation(modules: Mapping[str, Any], path: str, by_parent_only: bool = False) -> bool:
    """Loading initialises every module, even when no weight is missing. The nearest model above it does that."""
    parent, _, child = path.rpartition(".")
    model: type = type(next(module for module in _above(modules, path) if hasattr(module, "initialize_weights")))
    readers: list[tuple[type, str]] = [(type(modules[parent]), child), (type(modules[path]), "")]
    readers = readers[:1] if by_parent_only else readers
    return any(name == wanted for kind, wanted in readers for name, _ in _initial_reads(model, kind))


def _above(modules: Mapping[str, Any], path: str) -> list[Any]:
    """The nearest first."""
    return [modules[".".join(path.split(".")[:length])] for length in reversed(range(path.count(".") + 1))]


def _methods(kind: type) -> list[ast.AST]:
    return [_tree(method) for name, method in vars(kind).items() if inspect.isfunction(method) and "init" not in name]


@cache
def _forward_reads(parent: type) -> list[_Read]:
    return [read for method in _methods(parent) for read in _reads(method, "self")]


@cache
def _forward_source(kind: type) -> str:
    return "\n".join(map(ast.unparse, _methods(kind)))


@cache
def _initial_reads(model: type, module: type) -> list[_Read]:
    kinds = {kind.__name__ for kind in module.__mro__[:-2]}
    methods = [vars(base)["_init_weights"] for base in model.__mro__ if "_init_weights" in vars(base)][:-1]
    branches = (node for method in methods for node in ast.walk(_tree(method)) if isinstance(node, ast.If))
    named = (node for node in branches if kinds.intersection(re.findall(r"\w+", ast.unparse(node.test))))
    own = (method for name, method in vars(module).items() if name.startswith("init") and inspect.isfunction(method))
    reads = [read for node in named for statement in node.body for read in _reads(statement, "module")]
    return reads + [read for method in own for read in _reads(_tree(method), "self")]


@cache
def _tree(function: Any) -> ast.AST:
    with suppress(OSError, TypeError, SyntaxError):
        return ast.parse(f"class Owner:\n{inspect.getsource(function)}")
    return ast.Pass()


def _reads(node: ast.AST, owner: str, flags: tuple[str, ...] = ()) -> Iterator[_Read]:
    match node:
        case ast.Attribute(
            attr="weight" | "gate_up_proj", value=ast.Attribute(attr=child, value=ast.Name(id=name))
        ) if name == owner:
            yield child, flags
        case ast.Call(func=ast.Name(id=helper), args=[ast.Attribute(attr=child, value=ast.Name(id=name)), *_]) if (
            name == owner and "init" in helper
        ):
            yield child, flags
        case ast.Attribute(attr="weight", value=ast.Name(id=name)) if name == owner:
            yield "", flags
        case ast.If(test=test) if "'weight'" in ast.unparse(test):  # It asks whether there is one.
            return
        case ast.If(test=test, body=body, orelse=otherwise):
            terms = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
            own = tuple(x.attr for x in terms if isinstance(x, ast.Attribute) and ast.unparse(x.value) == owner)
            for part in (test, *body, *otherwise):
                yield from _reads(part, owner, flags + own if part in body else flags)
        case _:
            for inner in ast.iter_child_nodes(node):
                yield from _reads(inner, owner, flags)
