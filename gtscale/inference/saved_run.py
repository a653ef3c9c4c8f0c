"""Reads back what a run has saved: its config, its best weights, its graph and what was fitted to that."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from torch import nn

from gtscale.config import Config, load_config
from gtscale.config.data import DataConfig
from gtscale.config.fields import schema_fields
from gtscale.config.roles import Role, keys_with
from gtscale.data import Dataset
from gtscale.data.loading import load_as_trained, transforms_of
from gtscale.errors import UserError
from gtscale.files import atomic_write
from gtscale.models.link_decoder import restore_decoder
from gtscale.runs import preprocessing
from gtscale.runs.checkpoint import read_best
from gtscale.runs.preprocessing import Preprocessing
from gtscale.train.consistency import as_override
from gtscale.train.preprocessing import preprocessing_of


class _GraphChanged(UserError):
    """The files that a run's config names are not those that it was trained on."""


def require_weights(run: Path) -> None:
    for name in ("config.yaml", "best.safetensors"):
        if not (run / name).is_file():
            raise UserError(f"{run} has no {name}. Give the folder of a run that has been evaluated at least once.")


def config_for_launch(run: Path, ranks: int, overrides: Sequence[str] = ()) -> Config:
    """Return the run's config without what describes the ranks and devices that trained it."""
    trained, fields = load_config(run / "config.yaml"), schema_fields(Config)
    changes = [f"{key}={as_override(fields[key].default)}" for key in sorted(keys_with(Config, Role.TRAINING_ONLY))]
    if ranks == 1 or trained.parallel.strategy == "single":
        changes.append(f"parallel.strategy={'single' if ranks == 1 else 'auto'}")
    if trained.train.device == "cuda":
        changes.append("train.device=auto")
    changes += [f"objects.{kind}=null" for kind in ("loss", "metric", "optimizer")]  # Only training calls them.
    return load_config(run / "config.yaml", [*changes, *overrides])


class SavedRun:
    """A run folder with best weights.

    Attributes:
        config: The run's own config, for a launch of `ranks` ranks.
        weights: The best weights, on the CPU.
        job: The description of the job that trained them.
        task_state: What the task had fitted at the best epoch. It is empty for a run of gtscale 0.1.0.
    """

    def __init__(self, folder: Path, ranks: int = 1) -> None:
        require_weights(folder)
        self.folder, self.config = folder, config_for_launch(folder, ranks)
        self.weights, self.job, self.task_state = read_best(folder / "best.safetensors")

    def training_graph(self, data: DataConfig) -> Dataset:
        """Open the graph that `data` names, with the run's split, and refuse it unless the run was trained on it."""
        data = data.model_copy(update={"split": self.config.data.split, "fractions": self.config.data.fractions})
        dataset = load_as_trained(data, self.job["graph"])
        if dataset.fingerprint != self.job["graph"]:
            raise _GraphChanged(
                f"The graph {dataset.name} has changed since {self.folder} was trained: its edges, features, ids or "
                "labels differ. Point the run at the original files (data.KEY=PATH), and leave out any override of "
                "how they are read. To predict for other nodes and edges, add --new-graph, or in Python "
                "new_graph=True."
            )
        preprocessing.require_same_text_models(self.folder, data, dataset)
        return dataset

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """What was fitted to the training graph. A run that lacks it gets it now, from that graph's files."""
        if (kept := Preprocessing.read(self.folder, self.job["graph"])) is not None:
            return kept
        try:
            dataset = self.training_graph(self.config.data)
        except UserError as error:
            cause = "they have changed" if isinstance(error, _GraphChanged) else str(error).rstrip(".")
            raise UserError(
                f"{self.folder} has no {preprocessing.FILE}, which must be recovered once from the files that it was "
                f"trained on, and that failed ({cause}). Put the original files back, or write their new place into "
                f"{self.folder / 'config.yaml'}."
            ) from None
        found = preprocessing_of(self.config, dataset, transforms_of(self.config.data, dataset))
        try:
            with atomic_write(self.folder / preprocessing.FILE, concurrent=True) as partial:
                partial.write_bytes(found.encode())
        except OSError as error:
            warnings.warn(
                f"{preprocessing.FILE} cannot be saved in {self.folder} ({error.strerror}), so the run still needs "
                "the files that it was trained on",
                stacklevel=1,
            )
        return found

    def load_weights(self, model: nn.Module) -> None:
        """Give `model` the best weights, and with them a link run's decoder."""
        restore_decoder(model, self.config.model, self.task_state)
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            raise UserError(
                f"{self.folder / 'best.safetensors'} does not fit the model: {str(error).splitlines()[1].strip()} "
                "Put back the model's code and settings as they were in training."
            ) from None
