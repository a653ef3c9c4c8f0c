"""The tasks that `data.task` may name. The config, the store and the trainer all read `TASKS`."""

from dataclasses import dataclass
from typing import Literal

from gtscale.registry.entry import Entry

LabelKind = Literal["multiclass", "binary", "multilabel", "regression", "link"]


@dataclass(frozen=True)
class TaskEntry(Entry):
    """What is known of a task without importing it.

    Attributes:
        path: Its subclass of `gtscale.train.tasks.Task`, as `module:Class`.
        labels: How the store reads and encodes the labels for it. With "link", it holds out links in their place.
    """

    labels: LabelKind


# `data.task: auto` takes the task that is named after the kind of labels that it finds.
TASKS = {
    "multiclass": TaskEntry("gtscale.train.tasks.classification:Multiclass", "multiclass"),
    "binary": TaskEntry("gtscale.train.tasks.classification:Binary", "binary"),
    "multilabel": TaskEntry("gtscale.train.tasks.classification:Multilabel", "multilabel"),
    "regression": TaskEntry("gtscale.train.tasks.regression:Regression", "regression"),
    "link": TaskEntry("gtscale.train.tasks.link.task:Link", "link"),
}

# The link task holds `[pairs, width]` tensors for at most this many pairs at a time. The planner reads it too.
LINK_CHUNK_PAIRS = 2**13
# In an evaluation, a rank holds the ids and fetches the ends of at most this many pairs at a time.
LINK_ROUND_PAIRS = 2**18
