"""The schema of diagnostics.json, which shows where the best model is right and wrong on one split."""

from pydantic import BaseModel

from gtscale.runs.records import FORMAT_VERSION
from gtscale.runs.strict_json import strict_json


class Row(BaseModel):
    """The scores of one class or target."""

    name: str
    nodes: int  # that have this class; in a regression, that have a label for this target
    predicted: int | None = None  # the nodes for which this class is predicted
    scores: dict[str, float | None]


class Confusion(BaseModel):
    """`counts[i][j]` nodes of class `i` are predicted as class `j`. A further row and column sum any other classes."""

    classes: list[str]
    counts: list[list[int]]


class PrecisionRecall(BaseModel):
    """Points of the positive class's precision-recall curve, by rising recall."""

    recall: list[float]
    precision: list[float]


class Residuals(BaseModel):
    """An even sample of one target's labels and predictions, and a histogram of label - prediction over all nodes."""

    target: str
    labels: list[float]
    predictions: list[float]
    edges: list[float]
    counts: list[int]


class Ranking(BaseModel):
    """Hits@K of a link job at some values of K, from 1 to the number of negatives."""

    negatives: int  # that each link is ranked against
    shared: bool  # whether they are the same for all links
    cutoffs: list[int]
    hits: list[float]


class Diagnostics(BaseModel):
    """diagnostics.json. It holds the parts that suit the task."""

    format_version: int = FORMAT_VERSION
    split: str
    nodes: int  # or the links of a link job
    classes: list[Row] = []
    targets: list[Row] = []
    confusion: Confusion | None = None
    precision_recall: PrecisionRecall | None = None
    residuals: Residuals | None = None
    ranking: Ranking | None = None

    @property
    def cases(self) -> str:
        """What was scored, in words, such as "43 test nodes"."""
        return f"{self.nodes:,} {split_name(self.split)} {'links' if self.ranking else 'nodes'}"

    def encode(self) -> bytes:
        return f"{strict_json(self.model_dump())}\n".encode()


def split_name(split: str) -> str:
    """Return the word for the split "val" or "test" in a sentence."""
    return "validation" if split == "val" else split
