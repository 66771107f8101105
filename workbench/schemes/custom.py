"""A user's own quantizer as a scheme. Importing this does not import torch."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np

from workbench.errors import WorkbenchError
from workbench.schemes.scheme import FUNCTION, LEVELS, Scheme
from workbench.util.content import content_key
from workbench.util.files import digest
from workbench.util.options import checking_options

_MOST_LEVELS, _LONGEST_NAME = 256, 40
_SCALE_BITS = 16


class CustomScheme:
    """Your own quantizer, for `bits=` under `target="simulated"`. It is searched and measured, and never written.

    Args:
        name: What tables and plots call it, in up to 40 characters.
        bits_per_weight: What it costs, scales included. It must be above 0 and below 16.
        quantize: Takes a layer, as `Sensitivity.with_metric` describes it, and returns the rounded weight. No
            rounding of ours is applied, and no result is used again once the function or its data has changed.

    Raises:
        WorkbenchError: If an argument is out of range.

    Example:
        >>> sign = wb.CustomScheme("sign", 1, lambda layer: layer.weight.sign() * layer.weight.abs().mean())
        >>> wb.search(sens, "5bpw", bits=[sign, 8], target="simulated", trials=0).size.bpw <= 5
        True
    """

    name: str
    bits_per_weight: float
    quantize: Callable[[Any], Any]
    levels: tuple[float, ...] = ()
    group_size = -1

    def __init__(self, name: str, bits_per_weight: float, quantize: Callable[[Any], Any]) -> None:
        require_name(name, "scheme")
        if isinstance(bits_per_weight, bool) or not isinstance(bits_per_weight, Real) or not 0 < bits_per_weight < 16:
            raise WorkbenchError(f"{name} has {bits_per_weight!r} bits per weight. Give a number between 0 and 16.")
        if not callable(quantize):
            raise WorkbenchError(f"The quantizer of {name} is no function. Give one that takes a layer.")
        self.name, self.bits_per_weight, self.quantize = name, float(bits_per_weight), quantize
        self.as_scheme()  # So that a saved recipe finds this function.

    @classmethod
    @checking_options
    def from_levels(cls, name: str, levels: Iterable[float], group_size: int) -> "CustomScheme":
        """Make a scheme from a table of levels. It is rounded as the built-in ones are, by `gptq` too.

        Each group has a 16-bit scale, which takes its largest weight to the end of the table. Codes are counted at
        the fewest whole bits that number the levels.

        Args:
            name: What tables and plots call it, in up to 40 characters.
            levels: From 2 to 256 different numbers, in any order and on any scale.
            group_size: The number of weights that share a scale; -1 is a whole row.

        Raises:
            WorkbenchError: If an argument is out of range.

        Example:
            >>> wb.CustomScheme.from_levels("powers", [-8, -4, -2, -1, 1, 2, 4, 8], 32).bits_per_weight
            3.5
        """
        require_name(name, "scheme")
        try:
            table = np.unique([float(level) for level in levels])
        except (TypeError, ValueError):
            table = np.zeros(0)
        if isinstance(levels, str) or not 2 <= len(table) <= _MOST_LEVELS or not np.isfinite(table).all():
            raise WorkbenchError(
                f"The levels of {name} are unusable. Give 2 to {_MOST_LEVELS} different, finite numbers."
            )
        if group_size != -1 and not 2 <= group_size <= 2**20:
            raise WorkbenchError(f"The group size of {name} is {group_size}. Give 2 or more, or -1 for a whole row.")
        self = cls.__new__(cls)
        self.name, self.group_size = name, group_size
        self.levels = tuple(np.unique((table / np.abs(table).max()).astype(np.float32)).tolist())
        self.bits_per_weight = self._bits + max(0, _SCALE_BITS / group_size)
        return self

    @property
    def _bits(self) -> int:
        """The width by which it is pinned and coloured."""
        return math.ceil(math.log2(len(self.levels))) if self.levels else max(1, int(self.bits_per_weight))

    def as_scheme(self) -> Scheme:
        """Return the scheme of the code and data as they are now. Any edit gives another one."""
        if self.levels:
            data_type = CustomType(f"{LEVELS}{digest(self.levels)}:{self.name}", self)
        else:
            data_type = CustomType(
                f"{FUNCTION}{digest(content_key(self.quantize), self.bits_per_weight)}:{self.name}", self
            )
            _functions[str(data_type)] = self
        return Scheme(self._bits, self.group_size, data_type)

    def to_json(self) -> dict[str, Any]:
        if self.levels:
            return {"name": self.name, "levels": list(self.levels), "group_size": self.group_size}
        return {"name": self.name, "bits_per_weight": self.bits_per_weight}

    def __deepcopy__(self, _: object) -> "CustomScheme":
        return self

    def __repr__(self) -> str:
        return f"<CustomScheme {self.name}, {self.bits_per_weight:g} bits per weight>"


Bits = Sequence[int | CustomScheme] | Literal["all"]
# A file holds no code. So a saved recipe finds a function only while the same one is defined in this process.
_functions: "weakref.WeakValueDictionary[str, CustomScheme]" = weakref.WeakValueDictionary()


class CustomType(str):
    """The `data_type` of a custom scheme. It is compared and stored as a string, and leads to the definition."""

    definition: CustomScheme

    def __new__(cls, text: str, definition: CustomScheme) -> "CustomType":
        self = super().__new__(cls, text)
        self.definition = definition
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies go by the stored form, since a function may be one that cannot be copied."""
        return _stored_type, (str(self), self.definition.to_json())


def definition_of(scheme: Scheme) -> CustomScheme:
    assert isinstance(scheme.data_type, CustomType), "only an analysis's file holds the bare string"
    return scheme.data_type.definition


def definitions(schemes: Iterable[Scheme]) -> dict[str, dict[str, Any]]:
    """Return what a recipe stores of the custom ones among these schemes."""
    return {str(s.data_type): definition_of(s).to_json() for s in sorted(set(schemes)) if s.custom}


def stored_schemes(stored: Mapping[str, Mapping[str, Any]]) -> list[Scheme]:
    """Return the schemes that `definitions` stored."""
    types = [_stored_type(text, fields) for text, fields in stored.items()]
    return [Scheme(own.definition._bits, own.definition.group_size, own) for own in types]


def _stored_type(text: str, fields: Mapping[str, Any]) -> CustomType:
    name = fields.get("name", "")

    def absent(_: object) -> None:
        raise WorkbenchError(
            f"A saved recipe does not hold the function of {name}. Define the same CustomScheme before you load the "
            "recipe, or search again if you have edited it."
        )

    if text.startswith(LEVELS):
        return CustomType(text, CustomScheme.from_levels(name, fields.get("levels", ()), fields.get("group_size", 0)))
    if not text.startswith(FUNCTION):
        raise WorkbenchError(f"The recipe's custom scheme {text!r} is damaged. Search again.")
    return CustomType(text, _functions.get(text) or CustomScheme(name, fields.get("bits_per_weight", 0), absent))


def split_menu(bits: Iterable[int | CustomScheme]) -> tuple[list[int], tuple[Scheme, ...]]:
    """Return the built-in widths of a menu, and its custom schemes."""
    custom = list(dict.fromkeys(own for own in bits if isinstance(own, CustomScheme)))
    if len({own.name for own in custom}) < len(custom):
        raise WorkbenchError("Two custom schemes on the menu have the same name. Give each its own.")
    return [own for own in bits if not isinstance(own, CustomScheme)], tuple(own.as_scheme() for own in custom)


def require_name(name: object, kind: str) -> None:
    if not (isinstance(name, str) and name.isprintable() and name == name.strip() and 0 < len(name) <= _LONGEST_NAME):
        raise WorkbenchError(
            f"A {kind} cannot be called {name!r}. Give 1 to {_LONGEST_NAME} printable characters, with no space at "
            "either end."
        )
