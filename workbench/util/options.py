"""Holding the options of public functions to their annotations. One of another type could be misread in silence."""

import functools
import inspect
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin

from workbench.errors import WorkbenchError

Function = TypeVar("Function", bound=Callable[..., Any])


def checking_options(function: Function) -> Function:
    """Refuse arguments of the wrong type, and pass on NumPy's numbers, sets and iterators as plain values."""
    signature = inspect.signature(function)
    checked = {name: own for name, own in signature.parameters.items() if _members(own.annotation) in _READERS}
    checked.pop("device", None)  # It may be torch's own.

    @functools.wraps(function)
    def checking(*args: Any, **kwargs: Any) -> Any:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError:  # Python's own message is clearer.
            return function(*args, **kwargs)
        for name in (name for name in checked if name in call.arguments):
            call.arguments[name] = _read(checked[name], call.arguments[name])
        return function(*call.args, **call.kwargs)

    return cast("Function", checking)


def _read(option: inspect.Parameter, value: object) -> object:
    if value is None and option.default is not option.empty and option.default is not True:  # None may mean "no".
        return option.default
    reader, wanted = _READERS[_members(option.annotation)]
    try:
        return reader(value)
    except (TypeError, ValueError, OverflowError):
        raise WorkbenchError(f"The option {option.name} is {reprlib.repr(value)}. Give {wanted}.") from None


def _members(annotation: object) -> frozenset[object]:
    return frozenset(get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]) - {
        NoneType
    }


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _number(value: Any) -> Any:
    if isinstance(value := _plain(value), bool) or not isinstance(value, Real):
        raise TypeError
    return value


def _whole(value: object) -> int:
    if (number := _number(value)) != int(number):
        raise ValueError
    return int(number)


def _flag(value: object) -> bool:
    return bool((False, True).index(_plain(value)))  # The string "false" would count as true.


def _string(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str):
        raise TypeError
    return value


def _listed(values: object) -> list[object]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError
    return list(values)


def _wholes(values: object) -> list[int]:
    return [_whole(value) for value in _listed(values)]


def _strings(values: object) -> str | list[str]:
    return values if isinstance(values, str) else [_string(value) for value in _listed(values)]


def _wholes_by_string(values: object) -> dict[str, int]:
    if not isinstance(values, Mapping):
        raise TypeError
    return {_string(key): _whole(value) for key, value in values.items()}


_READERS: dict[frozenset[object], tuple[Callable[[Any], object], str]] = {
    _members(int): (_whole, "one whole number"),
    _members(float): (_number, "one number"),
    _members(bool): (_flag, "True or False"),
    _members(str): (_string, "one string"),
    _members(Sequence[str]): (_strings, "a list of strings"),
    _members(str | Sequence[str]): (_strings, "a string or a list of strings"),
    _members(Sequence[int]): (_wholes, "a list of whole numbers"),
    _members(Sequence[int] | Literal["all"]): (
        lambda bits: bits if isinstance(bits, str) and bits == "all" else _wholes(bits),
        "a list such as [4, 8], or 'all'",
    ),
    _members(Mapping[str, int]): (_wholes_by_string, "a whole number for each pattern, as in {'layers.0': 8}"),
}
