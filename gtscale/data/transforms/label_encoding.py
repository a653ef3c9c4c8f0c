"""What the outputs of a model mean: the kind of labels, and the names of the classes and the targets."""

import re
from typing import Self

import numpy as np

from gtscale.data.arrays import Array
from gtscale.data.labels import WHOLE_WITH_DECIMALS, Labels
from gtscale.data.messages import plural, quoted_list
from gtscale.data.transforms.base import Fitted
from gtscale.errors import UserError

_FLAGS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


class LabelEncoding(Fitted):
    """The `task`, `classes` and `targets` of the training graph's `Dataset`."""

    task: str
    classes: list[str]
    targets: list[str]

    @classmethod
    def fit(cls, labels: Labels) -> Self:
        """Return the encoding of these labels, or raise `UserError` if their classes cannot be learned."""
        classes = labels.classes
        if len(classes) == 1:
            raise UserError(
                f"{labels.where}: every label is {classes[0]!r}, so there is nothing to tell apart. "
                "Label some nodes of another class."
            )
        if labels.kind == "binary" and len(classes) > 2:
            raise UserError(
                f"{labels.where} has {len(classes):,} classes ({quoted_list(classes)}), but a binary task has two. "
                "Spell each class one way, set data.task=multiclass, or list the marks for 'no label' in "
                "data.unlabelled."
            )
        return cls(task=labels.kind, classes=classes, targets=labels.targets)

    def apply(self, labels: Labels, warnings: list[str]) -> Labels:
        """Return another graph's labels with the classes and targets of training, and add any doubts to `warnings`."""
        values = np.full((len(labels.values), len(self.targets)), np.nan, np.float32)
        if not np.isnan(labels.values).all():
            if self.classes:
                values[:, 0] = self._class_numbers(labels, warnings)
            else:
                for column, target in enumerate(self._target_numbers(labels, warnings)):
                    if target is not None:
                        values[:, target] = labels.values[:, column]
        return Labels(self.task, values, self.targets, self.classes)

    def _class_numbers(self, labels: Labels, warnings: list[str]) -> Array:
        places = _places(labels.classes, self.classes)
        given = labels.values[:, 0]
        numbers = np.array([*places, None], np.float32)[np.nan_to_num(given, nan=-1).astype(np.int64)]
        if unseen := [name for name, place in zip(labels.classes, places, strict=True) if place is None]:
            nodes = int(np.count_nonzero(np.isnan(numbers) & ~np.isnan(given)))
            warnings.append(
                f"{labels.where}: {plural(nodes, 'node')} of a class that training did not see "
                f"({quoted_list(unseen)}): counted as unlabelled. The model cannot predict such a class."
            )
        return numbers

    def _target_numbers(self, labels: Labels, warnings: list[str]) -> list[int | None]:
        places = _places(labels.targets, self.targets)
        if len(places) == len(self.targets) and all(place is None for place in places):  # An array names none.
            return list(range(len(places)))
        if absent := [name for k, name in enumerate(self.targets) if k not in places]:
            warnings.append(f"{labels.where}: the targets {quoted_list(absent)} are not there, so they have no labels.")
        return places


def _places(names: list[str], known: list[str]) -> list[int | None]:
    """Return each name's position in `known`, where `1`, `1.0` and `True` match unless `known` tells them apart."""

    def loose(name: str) -> str:
        return _FLAGS.get(name.casefold()) or re.sub(WHOLE_WITH_DECIMALS, r"\1", name.casefold())

    exact, alike = {name: k for k, name in enumerate(known)}, {loose(name): k for k, name in enumerate(known)}
    return [exact.get(name, alike.get(loose(name))) for name in names]
