"""The explorer's whole state as one immutable value, and the store that publishes it to views."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from workbench.display.explorer.solution import ExplorerSolution
from workbench.display.figures import Point
from workbench.errors import WorkbenchError, as_argument, collected_notes, for_python, warn
from workbench.recipe.recipe import Recipe

_CONTROLS = {
    "bits": "Widths",
    "group_sizes": "Groups",
    "target": "Target",
    "rounding": "Rounding",
    "act_bits": "Inputs",
    "embedding": "“Embedding and head”",
}


def reworded(text: str) -> str:
    """Return a message with each option named as its control, or else as the argument of `explore`."""

    def spell(name: str, value: str) -> str:
        return f"{_CONTROLS[name]} {value}".rstrip() if name in _CONTROLS else as_argument(name, value)

    return for_python(text, spell)


_UNDO_DEPTH = 100

Place = Literal["map", "actions"]


class Message(NamedTuple):
    text: str = ""
    kind: Literal["info", "error", "busy"] = "info"
    place: Place = "map"  # Near the control that caused it.
    progress: float | None = None


@dataclass(frozen=True)
class ExplorerState:
    solution: ExplorerSolution
    first: ExplorerSolution  # What Reset goes back to.
    history: tuple[ExplorerSolution, ...] = ()
    selected: str | None = None  # A layer's name.
    colour: str = "bits"
    others: tuple[Point, ...] = ()  # Files of a comparison, laid over the frontier.
    offer: Recipe | None = None  # Where the widget was last left on this analysis, until that is restored.
    message: Message = Message()  # noqa: RUF009 (a tuple)


class StateStore:
    """Changes made inside `acting` are published when it ends, so that a view never shows half of one."""

    def __init__(self, state: ExplorerState) -> None:
        self.state = state
        self._subscribers: list[Callable[[ExplorerState], None]] = []
        self._busy, self._changing = threading.Lock(), threading.RLock()

    def subscribe(self, subscriber: Callable[[ExplorerState], None]) -> None:
        self._subscribers.append(subscriber)

    def publish(self, **changes: Any) -> None:
        self.change(**changes)
        for subscriber in self._subscribers:
            subscriber(self.state)

    def change(self, **changes: Any) -> None:
        with self._changing:  # A slow action reports from its own thread.
            self.state = replace(self.state, **changes)

    def go(self, solution: ExplorerSolution) -> None:
        """Move to a solution, as a step that can be undone."""
        if solution is not (state := self.state).solution:
            self.change(solution=solution, history=(*state.history[1 - _UNDO_DEPTH :], state.solution))

    def go_back(self) -> None:
        if history := self.state.history:
            self.change(solution=history[-1], history=history[:-1])

    def join_last_steps(self) -> None:
        """Join the last two steps, so that one undo takes back both."""
        self.change(history=self.state.history[:-1])

    def say(self, text: str) -> None:
        """The outcome of an action, shown beside the buttons."""
        self.change(message=Message(text, "info", "actions"))

    def tell(self, text: str, progress: float | None) -> None:
        """How a slow action is getting on."""
        self.publish(message=Message(text, "busy", self.state.message.place, progress))

    def refuse(self, text: str) -> None:
        """Show an error, unless a running action has the message line."""
        if not self._busy.locked():
            self.change(message=self.state.message._replace(text=reworded(text), kind="error"))
        self.publish()

    @contextmanager
    def acting(self, place: Place) -> Iterator[None]:
        """One change at a time, with its outcome and its notes in the message."""
        if not self._busy.acquire(blocking=False):
            raise WorkbenchError("The explorer is still working. Wait for it, or call stop().")
        self.change(message=Message(place=place))
        try:
            with collected_notes() as notes:
                yield
            outcome = "" if self.state.message.kind == "busy" else self.state.message.text
            self.change(message=Message(" ".join([outcome, *map(reworded, notes)]).strip(), place=place))
        except BaseException as error:
            if type(error) is WorkbenchError:
                error.args = (reworded(error.message),)
            known = isinstance(error, WorkbenchError | OSError)
            self.change(message=Message(str(error) if known else f"Stopped by {error!r}.", "error", place))
            raise
        finally:
            self._busy.release()
            self.publish()
        for note in notes:
            warn(reworded(note))
