"""The row of buttons that run the model or write files."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import ipywidgets as w

from workbench.display import markup
from workbench.display.explorer.controls import classed, row, show
from workbench.display.explorer.state import ExplorerState, StateStore
from workbench.errors import WorkbenchError
from workbench.searching.settings import REFINING_TRIALS
from workbench.sensitivity.table import SENSITIVITY_FILE, Sensitivity
from workbench.util.files import as_path
from workbench.writer.export import exported_files

if TYPE_CHECKING:
    from workbench.display.explorer.explorer import Explorer

Action = Callable[[], object]


class Actions:
    """A button is pressed more lightly than a line is typed, so it asks before it replaces anything."""

    def __init__(self, explorer: "Explorer", store: StateStore, attempt: Callable[[Action], None]) -> None:
        self._explorer, self._store, self._attempt = explorer, store, attempt
        self._refining = False
        self._asked: tuple[object, Action] | None = None  # The message with the question, and what a yes does.
        self.job: threading.Thread | None = None

        self.trials = w.BoundedIntText(REFINING_TRIALS, min=1, max=10_000, layout={"width": "78px"})
        self.refine = self.button("Refine with Optuna", self._on_refine)
        self.stop = self.button("Stop", explorer.stop)
        self.measure = self.button("Measure KL", lambda: self._start(explorer.measure))
        self.folder = w.Text("out/explored", description="Folder", style={"description_width": "auto"})
        self.folder.layout.width = "190px"
        self.save = self.button("Save recipe", self._on_save)
        self.export = self.button("Export config", self._on_export)
        self.quantize = self.button("Write checkpoint", self._on_quantize)
        self.replace, self.keep = self.button("Replace", self._on_replace), self.button("Keep", self._on_keep)
        self.progress = classed(w.FloatProgress(max=1.0, layout={"width": "140px"}), "wb-progress")
        self.status = w.HTML()
        running = (self.refine, self.trials, classed(w.Label("trials"), "wb-unit"), self.stop, self.measure)
        writing = row(self.folder, self.save, self.export, self.quantize)
        self.rows = [
            classed(row(*running, classed(w.Box(), "wb-spacer"), writing), "wb-actions"),
            classed(w.HBox([self.progress, self.status, self.replace, self.keep]), "wb-status"),
        ]

    def button(self, label: str, action: Action) -> w.Button:
        button = w.Button(description=label, layout={"width": "auto"})
        button.on_click(lambda _: self._attempt(action))
        return button

    def show(self, state: ExplorerState) -> None:
        message = state.message
        busy = message.kind == "busy"
        for control in (self.trials, self.refine, self.measure, self.save, self.export, self.quantize):
            control.disabled = busy
        self.stop.disabled = not (busy and self._refining)
        if self._asked and self._asked[0] is not message:  # Any other change withdraws the question.
            self._asked = None
        for answer in (self.replace, self.keep):
            show(answer, self._asked is not None)
        show(self.progress, busy and message.place == "actions")
        self.progress.value = message.progress or 0.0
        (self.progress.add_class if message.progress is None else self.progress.remove_class)("wb-unknown")
        shown = message.text if message.place == "actions" else ""
        self.status.value = markup.tag("div", shown, class_=f"wb-message wb-{message.kind}") if shown else ""

    def _on_refine(self) -> None:
        self._start(lambda: self._explorer.refine(self.trials.value), stoppable=True)

    def _on_save(self) -> None:
        """With the analysis, so that the folder reopens on any machine."""
        explorer, recipe, analysis = self._explorer, self._path("recipe.json"), self._path(SENSITIVITY_FILE)
        has_analysis = False
        with suppress(WorkbenchError):
            has_analysis = Sensitivity.load(analysis).key == explorer.sensitivity.key

        def save() -> None:
            if not has_analysis:
                explorer.sensitivity.save(analysis)
            explorer.save(recipe)

        self._unless_replacing([recipe] if has_analysis else [recipe, analysis], save)

    def _on_export(self) -> None:
        target = self._store.state.solution.problem.space.target
        path = self._path(f"{target.name}-config{target.config.suffix}")
        self._unless_replacing(exported_files(path, target), lambda: self._explorer.export(path))

    def _on_quantize(self) -> None:
        out = self._path("checkpoint")
        self._unless_replacing([out], lambda: self._start(lambda: self._explorer.quantize(out)))

    def _unless_replacing(self, paths: Sequence[Path], write: Action) -> None:
        if not (taken := [str(path) for path in paths if path.is_file() or any(path.glob("*"))]):
            write()
            return
        self._store.say(f"{' and '.join(taken)} already exist{'s' * (len(taken) == 1)}.")
        self._asked = self._store.state.message, write
        self._store.publish()

    def _on_replace(self) -> None:
        asked, self._asked = self._asked, None
        if asked:
            asked[1]()

    def _on_keep(self) -> None:
        self._store.say("Nothing was written. Name another folder to keep both.")
        self._store.publish()

    def _start(self, action: Action, stoppable: bool = False) -> None:
        """In a thread, so that the kernel stays free to hear Stop."""
        if self.job and self.job.is_alive():
            return

        def run() -> None:
            with suppress(Exception):  # The widget shows it, and a thread has no cell to raise in.
                self._attempt(action)
            self._refining = False

        self._refining = stoppable
        self.job = threading.Thread(target=run, daemon=True)
        self.job.start()

    def _path(self, name: str) -> Path:
        self._store.say("")  # So that a refusal is shown beside the buttons.
        return as_path(self.folder.value.strip() or ".") / name
