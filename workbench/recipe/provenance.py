"""Provenance: what a recipe or an analysis records of how it was made.

Users and files hold it as plain JSON, which may have keys of their own. Our code reads and writes it through
these types, whose field names are the stored keys.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, Self, TypeVar

import pydantic

from workbench.checkpoint.source import Lineage, WeightSource
from workbench.errors import WorkbenchError
from workbench.targets.loading import capability_from

OWN_TEXT, BUILT_IN_TEXT, NO_TEXT = "own", "built-in", "none"  # In place of the names of the calibration files.
WITHOUT_TEXT = "data-free: weight error with role priors"  # The `method` of an analysis that ran no text.
# True only of the weights, target and rounding that they were found with.
FIGURES = ("predicted_kl", "measured_kl", "knapsack_kl", "objective_value", "knapsack_value", "schemes_hash")
LOCAL_MODEL = "a local model"  # In place of the name of a folder or of a model in memory.
# Name the weights, and the analysis of them.
IDENTITY = ("fingerprint", "content_hash", "analysis")
METRIC = ("metric", "metric_key")


def _or_none(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except (pydantic.ValidationError, WorkbenchError):
        return None


T = TypeVar("T")
# Version 1 lets users put anything under these keys. A value of another type stays in the file, and is not acted on.
Lenient = Annotated[T | None, pydantic.WrapValidator(_or_none)]


class _Record(pydantic.BaseModel, frozen=True):
    def to_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def updated(self, other: Self) -> Self:
        return self.model_copy(update={key: value for key, value in other if value is not None})


class Calibration(_Record, frozen=True):
    text: str | list[str] | None = None  # One of the three names above, or the name of each domain.
    method: Lenient[str] = None
    samples: Lenient[int] = None
    seq_len: Lenient[int] = None
    seed: Lenient[int] = None
    held_out: Lenient[Annotated[int, pydantic.Field(le=2**16)]] = None  # Sequences for trials, if more than usual.
    weights: Lenient[dict[str, Annotated[float, pydantic.Field(ge=1e-6, le=1e6)]]] = None  # By domain.
    text_version: Lenient[int] = None  # Of the prompts for the model's own text. None is the first.
    own_samples: Lenient[Annotated[int, pydantic.Field(le=2**16)]] = None  # Sequences that supplement the user's text.
    supplement: Lenient[str] = None  # Whether those are of the model's own text or of the built-in one.
    fixed_test: Lenient[bool] = None  # Whether the test part was set aside regardless of `seed` and `samples`.
    borrowed: Lenient[bool] = (
        None  # Whether the tokens are another analysis's, so that these settings do not give them.
    )
    # The domains whose names may be shared. Any other may be named after a local file, as in files without this key.
    public: Lenient[list[str]] = None

    @classmethod
    def asked(
        cls, samples: int | None, seq_len: int | None, seed: int | None, own: int | None, method: str | None = None
    ) -> "Calibration":
        if own is not None and not 0 <= own <= 2**16:
            raise WorkbenchError(f"--own-samples is {own}. Give a number of sequences from 0 to {2**16:,}.")
        return cls(method=method, samples=samples, seq_len=seq_len, seed=seed, own_samples=own)

    @property
    def is_replay(self) -> bool:
        """Whether it is a record, to be followed as it stands, and not what a user has just asked for."""
        return self.text is not None

    @property
    def domains(self) -> list[str]:
        """The user's texts. Empty for the model's own text and for the built-in one."""
        if isinstance(self.text, list):
            return self.text
        return [] if self.text in (None, OWN_TEXT, BUILT_IN_TEXT, NO_TEXT) else [str(self.text)]

    @property
    def shared_names(self) -> dict[str, str]:
        """Map each of the user's domains to its name in whatever is shared."""
        return shared_names(self.domains, self.public or ())

    def for_sharing(self) -> "Calibration":
        """Return it with a placeholder for each name that came from a local file or folder."""
        if not (names := self.shared_names):
            return self
        weights = {names[name]: weight for name, weight in (self.weights or {}).items() if name in names}
        text = list(names.values()) if isinstance(self.text, list) else names[str(self.text)]
        return self.model_copy(update={"text": text, "weights": weights or None})


def shared_names(names: Iterable[str], public: Collection[str]) -> dict[str, str]:
    """Map the Nth distinct name to itself if it is public, and otherwise to "file N"."""
    shared = {}
    for number, name in enumerate(dict.fromkeys(names), 1):
        placeholder = f"file {number}"
        while placeholder in public:
            placeholder += "'"
        shared[name] = name if name in public else placeholder
    return shared


def described(shared: Iterable[str]) -> str:
    """Join shared names, with the placeholders among them counted."""
    names = list(shared)
    named = [name for name in names if not re.fullmatch(r"file \d+'*", name)]
    count = len(names) - len(named)
    return ", ".join(named + (["a private file" if count == 1 else f"{count} private files"] if count else []))


class Provenance(_Record, frozen=True):
    # The model
    model: Lenient[str] = None
    lineage: Lenient[Lineage] = None
    architecture: Lenient[str] = None
    fingerprint: Lenient[str] = None
    content_hash: Lenient[str] = None
    # The analysis
    analysis: Lenient[str] = None  # Its key in the cache.
    calibration: Calibration | None = None
    metric: Lenient[str] = None  # If the layers were scored by `with_metric`.
    metric_key: Lenient[str] = None  # Of a user's function.
    # The menu
    bits: list[int] | None = None
    group_sizes: list[int] | None = None
    pins: dict[str, int | str] | None = None
    head: bool | None = None
    act_bits: int | None = None
    all_schemes: Lenient[bool] = None  # The widths were given as "all".
    embedding: Lenient[bool] = None
    gpu_memory: Lenient[str | int] = None
    context: Lenient[pydantic.PositiveInt] = None
    capability: Lenient[Annotated[float, pydantic.BeforeValidator(capability_from)]] = None  # If not the default.
    # The search and its result
    bytes: Lenient[int] = None
    bpw: Lenient[float] = None
    predicted_kl: float | None = None
    schemes_hash: Lenient[str] = None  # Of the schemes that the figures belong to, so that an edit by hand shows.
    budget: Lenient[str | int | float] = None
    max_kl: Lenient[float] = None
    seed: Lenient[int] = None
    trials: Lenient[int] = None
    measured_prices: Lenient[bool] = None  # Without trials, each option's cost was measured with its rounding.
    budget_bytes: pydantic.PositiveInt | None = None
    winning_trial: Lenient[int] = None
    measured_kl: float | None = None
    knapsack_kl: Lenient[float] = None
    objective: Lenient[str] = None  # Unless it is mean KL. The next two are its values for the recipe and for trial 0.
    objective_value: Lenient[float] = None
    knapsack_value: Lenient[float] = None
    stopped: Lenient[str] = None  # Why the trials ended early.
    # Other origins
    gguf_base: Lenient[bool] = None  # Whether a checkpoint was written from a template.
    preset: Lenient[str] = None
    imported_from: Lenient[str] = None
    searched_on: Lenient[str] = None  # The model of the search, if the recipe was replayed on another.
    search_analysis: Lenient[str] = None  # The key of the search's analysis, if `analysis` no longer is.

    @classmethod
    def of_source(cls, source: WeightSource) -> "Provenance":
        """What is known without reading any weights."""
        return cls(
            model=source.name,
            architecture=source.layout.architecture,
            lineage=None if source.lineage == Lineage() else source.lineage,
        )

    def for_sharing(self) -> "Provenance":
        """Return it without the names of local folders and files. A model keeps its name only if that is a Hub id."""
        lineage = self.lineage or Lineage()
        changes: dict[str, Any] = {"calibration": self.calibration and self.calibration.for_sharing()}
        if self.model and not (lineage.revision or "/" in self.model):
            changes["model"] = LOCAL_MODEL
        if lineage.form == "adapter" and not lineage.base_revision:
            changes["lineage"] = lineage.model_copy(update={"base_model": LOCAL_MODEL})
        if self.searched_on and "/" not in self.searched_on:
            changes["searched_on"] = "another model"
        if self.stopped:  # Recipes up to version 3 quote an objective's error, which can quote the user's data.
            changes["stopped"] = re.sub(r"( raised \w+): .*(\), so )", r"\1\2", self.stopped)
        return self.model_copy(update=changes)

    @property
    def settings(self) -> dict[str, Any]:
        """The columns by which tables tell the rows of one analysis from those of another."""
        own = self.calibration or Calibration()
        metric = self.metric or (self.calibration and ("kl" if self.text_calibration else "data-free"))
        text = ", ".join(own.text) if isinstance(own.text, list) else own.text
        counts = {"samples": own.samples, "seq_len": own.seq_len, "seed": own.seed}
        return {"model": self.model, "metric": metric, "calibration": text, **counts}

    @property
    def text_calibration(self) -> Calibration | None:
        """The calibration, or None unless text was run."""
        own = self.calibration
        return own if own and own.text and own.method != WITHOUT_TEXT else None

    def is_of_other_weights(self, source: WeightSource) -> bool:
        """Return whether other weights are recorded. The same weights may be in memory once, and in a folder later."""
        if self.fingerprint is None or self.fingerprint == source.fingerprint:
            return False
        return self.content_hash is None or bool(source.unfetched) or self.content_hash != source.content_hash

    def moved_commits(self, source: WeightSource) -> list[tuple[str, str, str]]:
        """Each Hub repository that is recorded at one commit and was now read at another, with the two commits."""
        lineage = self.lineage or Lineage()
        recorded = {self.model: lineage.revision, lineage.base_model: lineage.base_revision}
        read = {source.name: source.lineage.revision, source.lineage.base_model: source.lineage.base_revision}
        return [
            (name, then, now)
            for name, now in read.items()
            if name and now and (then := recorded.get(name)) and then != now
        ]


def recorded_kl(kl: float) -> float:
    """Round a KL to the four digits that a recipe records, or more if those would change the three that
    are displayed.
    """
    shortened = (float(f"{kl:.{digits}g}") for digits in range(4, 18))
    return next(value for value in shortened if f"{value:.3g}" == f"{kl:.3g}")


def without(provenance: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in provenance.items() if key not in keys}
