"""Which kind of labels a graph has, and their encoding as float32."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from gtscale.data import limits
from gtscale.data.arrays import Array, as_matrix
from gtscale.data.messages import plural, quoted_list
from gtscale.errors import UserError
from gtscale.registry.tasks import TASKS

# Whole numbers with more distinct values than this may as well be counts, so the user is asked.
_MOST_GUESSED_CLASSES = 256
_RANDOM_OUTPUTS = 8
# A whole number with a trailing `.0` or `,00`, which is the same class as its one group. `1.000` may be a thousand.
WHOLE_WITH_DECIMALS = r"^(-?\d+)[.,]0{1,2}$"


@dataclass(frozen=True)
class Labels:
    """The encoded labels of all nodes, in the form that `Dataset` documents."""

    kind: str
    values: NDArray[np.float32]  # [nodes, targets]; NaN is unlabelled
    targets: list[str]
    classes: list[str] = field(default_factory=list)
    where: str = "The graph"  # The file or column, as a message should name it.

    def __str__(self) -> str:
        if self.classes:
            return f"{self.kind}, {len(self.classes):,} classes ({quoted_list(self.classes, 4)})"
        return f"{self.kind}, {plural(len(self.targets), 'target')}"


def label_kind(task: str) -> str:
    """Return the kind of labels that `data.task` asks for, which is "auto" if they are to decide."""
    return task if task == "auto" else TASKS[task].labels


def from_array(values: Array, nodes: int, kind: str, unlabelled: tuple[str, ...], where: str) -> Labels:
    """Encode labels that are held as PyG and OGB hold them.

    `values` is `[nodes]` text or numbers, or `[nodes, targets]` numbers. NaN, the values in `unlabelled`, and a single
    negative number beside class 0 mean that a node has no label. `where` names the array in messages.
    """
    if kind == "link":
        return absent(nodes)
    if values.dtype.kind in "US" and values.shape in ((nodes,), (nodes, 1)):
        text = np.char.decode(values.ravel(), errors="backslashreplace") if values.dtype.kind == "S" else values.ravel()
        codes, classes = _class_codes(text, ~np.isin(text, ["", *unlabelled]))
        return from_classes(codes, classes.tolist(), "label", kind, where)

    numbers = as_matrix(values, nodes, where).astype(np.float64)
    for mark in unlabelled:
        try:
            marked = values.dtype.type(mark) if values.dtype.kind == "f" else float(mark)  # Rounded as they were.
            numbers[numbers == marked] = np.nan
        except ValueError:
            raise UserError(f"data.unlabelled holds {mark!r}, but {where} holds numbers. Give a number.") from None
    if kind != "regression" and _all_whole(numbers) and (numbers == 0).any():
        negatives = np.unique(numbers[numbers < 0])
        if len(negatives) == 1:  # One marker, such as -1 or -100. Several are values.
            numbers[numbers < 0] = np.nan
    width = numbers.shape[1]
    labels = from_numbers(numbers, ["label"] if width == 1 else [f"label_{k}" for k in range(width)], kind, where)
    if values.dtype.kind == "b" and labels.classes:
        return replace(labels, classes=[str(name == "1") for name in labels.classes])
    return labels


def from_numbers(numbers: Array, targets: list[str], kind: str, where: str) -> Labels:
    """Encode `[nodes, targets]` numbers, among which NaN means no label."""
    limits.check_width(len(targets), where, limits.MAX_CLASSES)
    if np.isnan(numbers).all():
        return absent(len(numbers))
    kind = infer_kind(numbers, where) if kind == "auto" else kind
    if kind in ("binary", "multiclass"):
        if len(targets) > 1:
            raise UserError(
                f"{where} has {len(targets)} label columns, but a {kind} task has one, holding the class. "
                "Give one column, or set data.task to multilabel or regression."
            )
        codes, distinct = _class_codes(numbers[:, 0], ~np.isnan(numbers[:, 0]))
        classes = [np.format_float_positional(value, trim="-") for value in distinct[: limits.MAX_CLASSES + 1]]
        return from_classes(codes, classes, targets[0], kind, where)

    wrong = np.abs(numbers) > np.finfo(np.float32).max if kind == "regression" else ~_is_flag(numbers)
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        rule = "finite in float32" if kind == "regression" else "0 or 1"
        raise UserError(
            f"{where}: {targets[column]} of node {row} (from 0) is {numbers[row, column]:g}, but {kind} "
            f"labels are {rule}. Correct it, list it in data.unlabelled, or change data.task."
        )
    return Labels(
        "regression" if kind == "regression" else "multilabel", numbers.astype(np.float32), targets, where=where
    )


def from_classes(codes: Array, classes: list[str], target: str, kind: str, where: str) -> Labels:
    """Encode classes, given each node's position in `classes` as its code, or NaN for no label."""
    if not classes:
        return absent(len(codes))
    if kind in ("multilabel", "regression"):
        raise UserError(
            f"{where} holds text ({quoted_list(classes, 4)}), but data.task is {kind}, which needs numbers. "
            "Set data.task=multiclass, or list the marks for 'no label' in data.unlabelled."
        )
    if len(classes) > limits.MAX_CLASSES:
        raise UserError(
            f"{where} has more than {limits.MAX_CLASSES:,} classes, which is the limit. "
            "Check the label column, or set data.task=regression."
        )
    if kind == "auto":
        kind = "binary" if len(classes) <= 2 else "multiclass"
    return Labels(kind, codes.astype(np.float32)[:, None], [target], classes, where)


def infer_kind(numbers: Array, where: str) -> str:
    """Return the kind of labels that `[nodes, targets]` numbers suggest, or raise `UserError` if that is in doubt."""
    if numbers.shape[1] > 1:
        return "multilabel" if _is_flag(numbers).all() else "regression"
    if not _all_whole(numbers):
        return "regression"
    distinct = len(np.unique(numbers[~np.isnan(numbers)]))
    if distinct > _MOST_GUESSED_CLASSES:
        raise UserError(
            f"{where} holds {distinct:,} different whole numbers, which may be classes or amounts. "
            "Set data.task to multiclass or regression."
        )
    return "binary" if distinct <= 2 else "multiclass"


def absent(nodes: int) -> Labels:
    """Return the labels of a graph that has none."""
    return Labels("regression", np.full((nodes, 1), np.nan, np.float32), ["label"])


def random(nodes: int, kind: str) -> Labels:
    """Return labels with nothing to learn, for timing a graph that has none. They are the same every time."""
    generator = np.random.default_rng(0)
    if kind == "regression":
        return Labels("regression", generator.standard_normal((nodes, 1), np.float32), ["label"])
    if kind == "multilabel":
        flags = generator.integers(2, size=(nodes, _RANDOM_OUTPUTS), dtype=np.uint8)
        return Labels("multilabel", flags.astype(np.float32), [f"label_{k}" for k in range(_RANDOM_OUTPUTS)])
    classes = 2 if kind == "binary" else _RANDOM_OUTPUTS
    return from_classes(generator.integers(classes, size=nodes), list(map(str, range(classes))), "label", kind, "")


def _class_codes(values: Array, known: NDArray[np.bool_]) -> tuple[Array, Array]:
    """Return each known value's position among the distinct ones (NaN if unknown), and those in sorted order."""
    codes = np.full(len(values), np.nan)
    distinct, codes[known] = np.unique(values[known], return_inverse=True)
    return codes, distinct


def _all_whole(numbers: Array) -> bool:
    return bool((np.isnan(numbers) | (np.isfinite(numbers) & (numbers == np.floor(numbers)))).all())


def _is_flag(numbers: Array) -> NDArray[np.bool_]:
    return np.isnan(numbers) | (numbers == 0) | (numbers == 1)
