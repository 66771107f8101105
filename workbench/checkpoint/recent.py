"""The last few results of a costly read, for threads that take one tensor in runs of rows."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """Unlike `lru_cache` on a method it makes no cycle, which would keep a user's model alive until a collection."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._values: dict[Key, Value] = {}

    def get(self, key: Key, compute: Callable[[Key], Value]) -> Value:
        with self._lock:
            if key not in self._values:
                if len(self._values) == self._size:
                    del self._values[next(iter(self._values))]
                self._values[key] = compute(key)
            return self._values[key]
