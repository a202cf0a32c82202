"""The figures of an evaluation. Its JSON is these models."""

from pydantic import BaseModel

from treeserve_client.wire.response import Value


class Bin(BaseModel):
    probability: float
    accuracy: float
    rows: int


class Confusion(BaseModel):
    label: Value | list[Value]
    answer: Value | list[Value]
    rows: int


class Recall(BaseModel):
    value: Value
    rows: int
    """That have it as their label, or among their labels."""
    recall: float
    """The share of those that were answered with it."""


class WrongAnswer(BaseModel):
    line: int
    """Of a file, or the position of a row in a table, from 0."""
    place: str
    """The line or row in words, with its file if there are several."""
    field: str
    label: Value | list[Value]
    answer: Value | list[Value]
    probability: float
    abstain: bool | None
    text: str


class Figures(BaseModel):
    rows: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    majority_accuracy: float
    """Of always giving the commonest label."""
    uncorrected_accuracy: float | None = None
    """The model's own, where `calibrate` shows it."""
    calibration_error: float
    automatable: float
    """The share that these rows prove can be answered within `max_error`."""
    automatable_in_hindsight: float
    reliability: list[Bin]
    risk_coverage: list[tuple[float, float]]
    """A share of the rows, surest first, and the error among them."""
    recalls: list[Recall] = []
    """Of each value that is some row's label, lowest first."""
    confusions: list[Confusion] = []
    f1: float | None = None
    mean_error: float | None = None
    """Of a number: how far the answer is from the label, where neither is null."""
    rank_correlation: float | None = None
    """Spearman's, of `expected_value` with the label. Null if either never varies."""
    coverage: float | None = None
    set_size: float | None = None
    answered: float | None = None
    answered_error: float | None = None


class Evaluation(BaseModel):
    model: str | None = None
    warnings: list[str] = []
    max_error: float
    confidence: float
    rows_needed: int
    """The fewest that can prove `max_error`, if all of them are right."""
    failed_rows: int = 0
    unlabelled_rows: int = 0
    example_rows: int = 0
    unlabelled_fields: list[str]
    fields: dict[str, Figures]
    decision: Figures | None
    """Of the rows that have every label."""
    escalated: float | None = None
    """In a cascade, the share of the rows that went to the target."""
    wrong: list[WrongAnswer] = []
    """Surest first, as the label is then the likeliest to be at fault."""
