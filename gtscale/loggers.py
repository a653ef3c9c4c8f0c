"""Callbacks that copy a run's settings, curves and scores to MLflow or to Weights & Biases."""

import importlib
import os
import re
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel

from gtscale.config import Config
from gtscale.errors import UserError, as_user_error
from gtscale.files import atomic_write
from gtscale.runs.records import read_metrics

if TYPE_CHECKING:
    from gtscale.api.run import Run

__all__ = ["MLflowLogger", "WandbLogger"]

Numbers = dict[str, float]
_LONGEST_MLFLOW_PARAMETER = 6000


class _LoggedRuns(BaseModel):
    """RUN/loggers.json, by which a resumed run finds the runs that it has logged to."""

    format_version: Literal[1] = 1
    ids: dict[str, str] = {}  # by library


class _Logger(ABC):
    """What is logged, and when. A subclass speaks to one library, whose name is also that of its extra and its key."""

    library: str
    advice: str  # for when logging cannot start

    def __init__(self) -> None:
        try:
            self._api = importlib.import_module(self.library)
        except ImportError:
            raise UserError(f"Logging needs a package that is missing. Run `pip install {self.library}`.") from None
        self._last_epoch, self._has_warned = 0, False

    def on_start(self, run: "Run") -> None:
        path, metrics = run.folder / "loggers.json", run.folder / "metrics.jsonl"
        with as_user_error(f"Cannot read {path}", "Remove it to log to a new run.", ValueError, OSError):
            logged = _LoggedRuns.model_validate_json(path.read_bytes()) if path.exists() else _LoggedRuns()
        earlier = logged.ids.get(self.library)
        with as_user_error(f"Cannot log to {self.library}", self.advice, Exception):
            logged.ids[self.library], self._last_epoch = self._open(run, earlier, _settings(run.config))
            with atomic_write(path) as partial:
                partial.write_text(logged.model_dump_json())
        for record in read_metrics(metrics) if metrics.exists() else ():  # The logged run may lack some of these.
            self.on_epoch(run, record.model_dump())

    def on_epoch(self, run: "Run", record: dict[str, Any]) -> None:
        if record["epoch"] > self._last_epoch:  # After a crash, the epochs since the checkpoint come again.
            phases = {f"seconds/{phase}": fmean(ranks) for phase, ranks in record["rank_seconds"].items()}
            with self._surviving():
                self._log(_numbers(record) | phases, record["epoch"])

    def on_end(self, run: "Run") -> None:
        with self._surviving():
            self._close(None if (summary := run.summary) is None else _best_scores(summary))

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """Turn a failure into one warning, since the run's own files still get everything."""
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                warnings.warn(f"logging to {self.library} failed, so its run is incomplete: {error}", stacklevel=1)
            self._has_warned = True

    @abstractmethod
    def _open(self, run: "Run", earlier: str | None, settings: dict[str, Any]) -> tuple[str, int]:
        """Continue the logged run `earlier`, or begin one. Return its id, and the last epoch that it holds."""

    @abstractmethod
    def _log(self, numbers: Numbers, epoch: int) -> None: ...

    @abstractmethod
    def _close(self, scores: Numbers | None) -> None:
        """End the logged run. There are no `scores` if training failed or was stopped."""


class MLflowLogger(_Logger):
    """A callback for `gtscale.fit` that logs to MLflow. A resumed run continues the same MLflow run.

    Args:
        experiment: The experiment's name, which is created if need be. By default it is `MLFLOW_EXPERIMENT_NAME`,
            or else "gtscale".
        tracking_uri: The server or the local store. By default MLflow chooses, as by `MLFLOW_TRACKING_URI`.

    Example:
        >>> from gtscale.loggers import MLflowLogger
        >>> callbacks = [MLflowLogger("churn", tracking_uri="http://localhost:5000")]
    """

    library, advice = "mlflow", "Set MLFLOW_TRACKING_URI to a server or a store that you can write to."

    def __init__(self, experiment: str | None = None, tracking_uri: str | None = None) -> None:
        super().__init__()
        self._experiment, self._tracking_uri = experiment, tracking_uri

    def _open(self, run: "Run", earlier: str | None, settings: dict[str, Any]) -> tuple[str, int]:
        client = self._client = self._api.MlflowClient(self._tracking_uri)
        logged = self._find(earlier) or client.create_run(self._experiment_id(), run_name=run.folder.name)
        self._id, self._pending = logged.info.run_id, list[Any]()
        client.update_run(self._id, status="RUNNING")

        # A parameter cannot change, so a key that a resumed run has changed becomes a tag.
        texts = {_mlflow_name(key): str(value)[:_LONGEST_MLFLOW_PARAMETER] for key, value in settings.items()}
        first = logged.data.params
        params = [self._api.entities.Param(key, text) for key, text in texts.items() if key not in first]
        changed = [key for key in first if key in texts and (texts[key] != first[key] or key in logged.data.tags)]
        client.log_batch(self._id, params=params, tags=[self._api.entities.RunTag(key, texts[key]) for key in changed])
        self._epoch = int(logged.data.metrics.get("epoch", 0))
        return self._id, self._epoch

    def _find(self, run_id: str | None) -> Any:
        """Return the logged run, unless it has been deleted or is in another store."""
        try:
            found = self._client.get_run(run_id) if run_id else None
        except self._api.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return found if found and found.info.lifecycle_stage == "active" else None

    def _experiment_id(self) -> str:
        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "gtscale"
        if self._client.get_experiment_by_name(name) is None:
            try:
                return self._client.create_experiment(name)
            except self._api.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another run of a sweep may have been first.
                    raise
        return self._client.get_experiment_by_name(name).experiment_id

    def _log(self, numbers: Numbers, epoch: int) -> None:
        now, self._epoch = int(time.time() * 1000), epoch
        metrics = [self._api.entities.Metric(_mlflow_name(name), x, now, epoch) for name, x in numbers.items()]
        self._pending.append(self._client.log_batch(self._id, metrics, synchronous=False))  # No step waits for it.

    def _close(self, scores: Numbers | None) -> None:
        try:
            if scores is not None:
                self._log(scores, self._epoch)
            for batch in self._pending:
                batch.wait()
        finally:
            self._client.set_terminated(self._id, "FAILED" if scores is None else "FINISHED")


class WandbLogger(_Logger):
    """A callback for `gtscale.fit` that logs to Weights & Biases. A resumed run continues the same W&B run.

    Args:
        options: Any arguments of `wandb.init`, such as `project`, `entity`, `tags` or `mode`. By default the project
            is `WANDB_PROJECT`, or else "gtscale".

    Example:
        >>> from gtscale.loggers import WandbLogger
        >>> callbacks = [WandbLogger(project="churn", mode="offline")]
    """

    library, advice = "wandb", "Run `wandb login`, or set WANDB_MODE=offline."

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._options = options

    def _open(self, run: "Run", earlier: str | None, settings: dict[str, Any]) -> tuple[str, int]:
        defaults = {
            "project": os.environ.get("WANDB_PROJECT") or "gtscale",
            "name": os.environ.get("WANDB_NAME") or run.folder.name,
            "dir": os.environ.get("WANDB_DIR") or run.folder.absolute(),  # W&B's service runs in another folder.
            "reinit": "create_new",  # This leaves alone a W&B run that the user's script has open.
        }
        resumed = {} if earlier is None else {"id": earlier, "resume": "allow"}
        self._run = self._api.init(**defaults | resumed | self._options)
        self._run.config.update(settings, allow_val_change=True)
        is_unknown = earlier == self._run.id and self._run.offline  # Offline, W&B does not read earlier launches.
        return self._run.id, len(run.metrics) if is_unknown else self._run.step - 1

    def _log(self, numbers: Numbers, epoch: int) -> None:
        self._run.log(numbers, step=epoch, commit=True)

    def _close(self, scores: Numbers | None) -> None:
        self._run.summary.update(scores or {})
        self._run.finish(exit_code=1 if scores is None else 0)


def with_configured_loggers(callbacks: Sequence[object], config: Config) -> list[object]:
    """Add the loggers that `config` switches on, unless `callbacks` has one of that kind."""
    wanted = [kind for kind in (MLflowLogger, WandbLogger) if getattr(config.train, kind.library)]
    return [*callbacks, *(kind() for kind in wanted if not any(isinstance(own, kind) for own in callbacks))]


def _settings(config: Config) -> dict[str, Any]:
    """Return the config by dotted key, without `data.mirror`, whose address may hold a password."""
    from pandas import json_normalize

    values = config.model_dump(mode="json", by_alias=True, exclude={"data": {"mirror"}})
    # Names from the user's data, such as those of classes, stay inside values, since MLflow takes a key for a path.
    whole = {"train.class_weight": values["train"].pop("class_weight")}
    return json_normalize(values, max_level=2).to_dict("records")[0] | whole


def _best_scores(summary: dict[str, Any]) -> Numbers:
    scores = {"epoch": summary["best_epoch"], "val": summary["val"], "test": summary["test"]}
    scores |= {f"{part}_{name}": x for part, named in summary["scores"].items() for name, x in named.items()}
    return {f"best/{name}": score for name, score in _numbers(scores).items()}


def _numbers(fields: dict[str, Any]) -> Numbers:
    return {name: value for name, value in fields.items() if isinstance(value, int | float)}


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)
