"""`gtscale.load`, and the `Run` that it and `gtscale.fit` return."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from gtscale.api.in_memory import naming_frames, source_overrides, stores_folder, with_graph
from gtscale.api.objects import with_objects
from gtscale.config import Config, load_config
from gtscale.errors import UserError
from gtscale.inference.saved_run import SavedRun, config_for_launch, require_weights
from gtscale.models.instantiate import ModelSizes, copy_of, instantiate
from gtscale.pyg.user_model import INSTALL_ADVICE, make_model
from gtscale.runs.records import Summary, read_metrics, read_summary
from gtscale.runtime.script import join_from_script, script_world_size

if TYPE_CHECKING:
    from pandas import DataFrame


class Origin(NamedTuple):
    """The run whose weights a user's module holds."""

    folder: Path
    first_weights: str | None  # as in `objects.weights`


HOLDS_WEIGHTS_OF: WeakKeyDictionary[nn.Module, Origin] = WeakKeyDictionary()


class Run:
    """A training run, as `gtscale.fit` and `gtscale.load` return it and as a callback is given it.

    Attributes:
        folder: The run folder, from which the other attributes are read.
        config: The job's config.

    Example:
        >>> import gtscale
        >>> job = {"data": {"name": "synthetic", "synthetic": {"nodes": 100, "classes": 2}}, "model": {"hidden": 16}}
        >>> run = gtscale.fit(job, "train.epochs=5", "output=runs/first")
        graph synthetic (100 nodes, ...
        >>> run, run.summary["epochs"]
        (Run('runs/first'), 5)
        >>> list(run.predict(labels=True))
        ['id', 'prediction', 'score_0', 'score_1', 'entropy', 'split', 'label']
    """

    def __init__(self, folder: Path, config: Config, summary: dict[str, Any] | None = None) -> None:
        self.folder, self.config = folder, config
        self._path, self._summary = folder.absolute(), summary  # A notebook may change its working directory.
        self._model: nn.Module | None = None

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def summary(self) -> dict[str, Any] | None:
        """The content of summary.json, or None until the run has finished."""
        if self._summary is None and (path := self._path / "summary.json").exists():
            self._summary = read_summary(path, Summary).model_dump()
        return self._summary

    @property
    def metrics(self) -> "DataFrame":
        """The lines of metrics.jsonl, a row for each epoch so far. `val` and `test` are NaN between evaluations."""
        from pandas import DataFrame

        path = self._path / "metrics.jsonl"
        return DataFrame([record.model_dump() for record in (read_metrics(path) if path.exists() else [])])

    @property
    def model(self) -> nn.Module:
        """The model with its best weights, ready to evaluate.

        A module that was given to `fit` or `load` is returned itself, until it is given the weights of another run.
        """
        given = self.config.objects.get("model")
        if isinstance(given, nn.Module) and HOLDS_WEIGHTS_OF[given].folder == self._path:
            return given
        if self._model is None or self._summary is None:  # The best weights of an unfinished run may still change.
            self._model = self._build_model()
        return self._model

    def predict(
        self,
        *overrides: str,
        data: Any = None,
        new_graph: bool = False,
        labels: bool = False,
        embeddings: bool = False,
        pairs: "str | PathLike[str] | DataFrame | None" = None,
        top_k: int | None = None,
    ) -> "DataFrame":
        """Return the table of `gtscale predict`, with a row for each node or link. Under torchrun, every rank calls it.

        Args:
            overrides: Changes to the run's config, such as "train.device=cpu".
            data: A new graph to predict for, in either of the forms that `gtscale.fit` takes.
            new_graph: Whether the overrides name the files of a new graph, as in "data.nodes.path=june.csv".
            labels: Whether to add each node's split and true label.
            embeddings: Whether to add what the model's last layer reads. Of a link run, it gives the nodes' embeddings.
            pairs: For a link run, the pairs to score: a table's path, or a DataFrame with `source` and `target`.
            top_k: For a link run, how many best new links to return for each source.
        """
        # The table readers and writers load pandas and XlsxWriter, which a rank that only trains does not need.
        from gtscale.inference.predict import Predictor, Request
        from gtscale.inference.prediction_frame import as_frame

        config = self._config_to_predict(*overrides, *source_overrides(data))
        with join_from_script(config) as job, naming_frames(), ExitStack() as stack:
            if data is not None:  # Nothing needs this graph again, so it leaves no store behind.
                store = Path(stack.enter_context(TemporaryDirectory(prefix=".new-", dir=stores_folder(config))))
                config = with_graph(config, data, store)
            predictor = Predictor(config, job, self._path, new_graph or data is not None)
            request = Request(embeddings, labels, None if pairs is None else _as_file(pairs, stack), top_k)
            request.check(self.folder, predictor.dataset)
            return as_frame(predictor.predictions(request), config.data, predictor.dataset)

    def suggest(self, budget: int | None = None, *overrides: str) -> "DataFrame":
        """Return the table of `gtscale suggest`: the nodes that are most worth a label. Every rank calls it.

        Args:
            budget: How many nodes to name. By default, every node that has no label is listed with its scores.
            overrides: Changes to the run's config, such as "train.device=cpu".
        """
        from gtscale.inference.predict import Predictor
        from gtscale.inference.prediction_frame import as_frame

        config = self._config_to_predict(*overrides)
        with join_from_script(config) as job, naming_frames():
            predictor = Predictor(config, job, self._path)
            return as_frame(predictor.suggestions(budget), config.data, predictor.dataset)

    def _config_to_predict(self, *overrides: str) -> Config:
        require_weights(self._path)
        config = config_for_launch(self._path, script_world_size(), overrides)
        if (model := self.config.objects.get("model")) is not None:
            config = with_objects(config, model=copy_of(model) if isinstance(model, nn.Module) else model)
        return config

    def _build_model(self) -> nn.Module:
        saved = SavedRun(self._path)
        config = saved.config.model_copy(update={"objects": self.config.objects, "model": self.config.model})
        sizes = ModelSizes(**saved.preprocessing.sizes)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(config.train.seed)  # A user's class may draw values that it does not save.
            is_built_in = config.model.class_ is None
            model = make_model(config, sizes) if is_built_in else instantiate(config, sizes, INSTALL_ADVICE)
        saved.load_weights(model)
        return model.eval()


def _as_file(pairs: "str | PathLike[str] | DataFrame", stack: ExitStack) -> Path:
    """Return the path of `pairs`. A DataFrame gets a file that lasts as long as `stack`."""
    if isinstance(pairs, str | PathLike):
        return Path(pairs).expanduser()
    if not hasattr(pairs, "to_parquet"):
        raise UserError(f"The argument pairs is of type {type(pairs).__name__}. Give a path or a DataFrame.")
    path = Path(stack.enter_context(TemporaryDirectory()), "pairs.parquet")
    pairs.rename(columns=str).to_parquet(path, index=False)
    return path


def load(folder: str | PathLike[str], model: nn.Module | Callable[..., nn.Module] | None = None) -> Run:
    """Open a run that `gtscale.fit` or `gtscale train` has made.

    Args:
        folder: The run folder.
        model: The model, if the run was given one as an object. A module is loaded with the run's best weights.

    Returns:
        The run, which need not have finished.

    Example:
        >>> import gtscale
        >>> job = {"data": {"name": "synthetic", "synthetic": {"nodes": 100}}, "model": {"hidden": 16}}
        >>> _ = gtscale.fit(job, "train.epochs=5", "output=runs/first")
        graph synthetic (100 nodes, ...
        >>> gtscale.load("runs/first").model.head
        Linear(in_features=16, out_features=8, bias=True)
    """
    folder = Path(folder).expanduser()
    if not (folder / "config.yaml").is_file():
        raise UserError(f"{folder} has no config.yaml. Give the folder of a run.")
    trained = load_config(folder / "config.yaml")
    config = with_objects(trained, model=model)
    if trained.objects.model is not None and config.objects.digests != trained.objects.digests:
        warnings.warn(
            f"the code or a setting of this model is not the same as when {folder} was trained, so its predictions "
            "may differ",
            stacklevel=2,
        )
    if isinstance(model, nn.Module):
        SavedRun(folder).load_weights(model.eval())
        HOLDS_WEIGHTS_OF[model] = Origin(folder.absolute(), trained.objects.weights)
    return Run(folder, config)
