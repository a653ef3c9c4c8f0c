"""`gtscale.fit`: trains a job from Python."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from os import PathLike
from typing import Any

import safetensors.torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gtscale.api.digests import weights_digest
from gtscale.api.in_memory import naming_frames, source_overrides, with_graph
from gtscale.api.objects import with_objects
from gtscale.api.run import HOLDS_WEIGHTS_OF, Origin, Run
from gtscale.config import Config, load_config
from gtscale.config.objects import KINDS
from gtscale.errors import UserError
from gtscale.loggers import with_configured_loggers
from gtscale.models.link_decoder import restore_decoder
from gtscale.runs.checkpoint import read_best
from gtscale.runs.records import FORMAT_VERSION, EpochRecord
from gtscale.runtime.job import Job
from gtscale.runtime.script import join_from_script
from gtscale.train import resume, run
from gtscale.train.callbacks import Callback
from gtscale.train.console import Console

_EVENTS = ("on_start", "on_epoch", "on_end")


def fit(
    config: str | PathLike[str] | Mapping[str, Any] | Config | None = None,
    *overrides: str,
    data: Any = None,
    model: nn.Module | Callable[..., nn.Module] | None = None,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    metric: Callable[[Tensor, Tensor], float] | None = None,
    optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None,
    callbacks: Iterable[object] = (),
) -> Run:
    """Train a job as `gtscale train` does, and return its run. Under torchrun, every rank calls it.

    The same call resumes a run that was stopped, and returns a finished one at once.

    Args:
        config: The path of a YAML file, or its content as a dict.
        overrides: Changes to it, such as "train.lr=1e-3".
        data: The graph, in place of the config's files: a PyG `Data` or `HeteroData`, or DataFrames whose columns the
            config names. These are given as `{"nodes": ..., "edges": ...}`, or for a typed graph as
            `{"node_types": {name: ...}, "edge_types": {name: ...}}`.
        model: A module, which is trained in place and ends with its best weights. A class or a function is instead
            called as `model.class` is, with the graph's sizes.
        loss: Takes the outputs and labels of this rank's training nodes, and returns one loss for each row.
        metric: Takes the scores and labels of a whole split, and returns a float that is higher for a better model.
        optimizer: Takes the parameters and returns a torch optimiser, in place of AdamW.
        callbacks: Objects with any of `on_start(run)`, `on_epoch(run, record)` and `on_end(run)`, which the first
            rank calls. A record is a line of metrics.jsonl, as a dict.

    Returns:
        The finished run.

    Raises:
        ValueError: For a mistake in the config, the graph or an argument. The message names the cause.
        KeyboardInterrupt: After Ctrl-C, once the current epoch is saved.

    Example:
        >>> import gtscale
        >>> job = {"data": {"name": "synthetic", "synthetic": {"nodes": 100}}, "model": {"hidden": 16}}
        >>> run = gtscale.fit(job, "train.epochs=5")
        graph synthetic (100 nodes, ...
        >>> run.summary["metric"], run.metrics["epoch"].tolist(), len(run.predict())
        ('accuracy', [1, 2, 3, 4, 5], 100)
    """
    settings = load_config(config, [*overrides, *source_overrides(data)])
    settings = with_objects(settings, model=model, loss=loss, metric=metric, optimizer=optimizer)
    callbacks = _checked_callbacks(callbacks)
    with join_from_script(settings) as job, naming_frames():
        if data is not None:
            settings = with_graph(settings, data)
        if isinstance(model, nn.Module):
            return _train_in_place(model, settings, job, callbacks)
        return train(_with_main_ranks_digests(settings, job), job, callbacks)


def train(config: Config, job: Job, callbacks: Sequence[object] = ()) -> Run:
    """Train on the ranks of a job that has been joined. `fit` and `gtscale train` both come here."""
    for kind in KINDS:
        config.objects.get(kind)  # A run's config.yaml may name one that has not been given again.
    callbacks, folder = with_configured_loggers(callbacks, config), resume.folder_of(config)
    summary = run.train(config, job, partial(_notifying, callbacks, Run(folder, config), job))
    return Run(folder, config, {"format_version": FORMAT_VERSION} | summary)


def _train_in_place(model: nn.Module, config: Config, job: Job, callbacks: Sequence[object]) -> Run:
    """Train the user's module, and leave it with the run's best weights."""
    config = _with_main_ranks_digests(config, job, weights_digest(model))
    folder, earlier = resume.folder_of(config).absolute(), HOLDS_WEIGHTS_OF.get(model)
    if earlier is not None and earlier.folder == folder:  # The run goes on, so its first weights were the model's.
        config = _with_main_ranks_digests(config, job, earlier.first_weights)
    elif earlier is not None and earlier.first_weights != config.objects.weights:  # A call may fail before any step.
        Console(job.is_main).warn(
            f"this {type(model).__name__} has been trained before, so a new run starts from those weights: "
            "make a new model to start afresh"
        )
    HOLDS_WEIGHTS_OF[model] = Origin(folder, config.objects.weights)
    finished = train(config, job, callbacks)
    # Only the main rank is sure to see the folder.
    best = job.broadcast((folder / "best.safetensors").read_bytes() if job.is_main else b"")
    state = job.all_gather_json(read_best(folder / "best.safetensors")[2] if job.is_main else None)[0]
    restore_decoder(model, config.model, state)
    model.eval().load_state_dict(safetensors.torch.load(best))
    return finished


def _with_main_ranks_digests(config: Config, job: Job, weights: str | None = None) -> Config:
    """Give every rank the main rank's digests, since a function may read its rank and a model may be unseeded."""
    digests, weights = job.all_gather_json([config.objects.digests, weights])[0]
    objects = config.objects.model_copy(update={"digests": digests, "weights": weights})
    return config.model_copy(update={"objects": objects})


def _checked_callbacks(callbacks: Iterable[object]) -> list[object]:
    if not isinstance(callbacks, Iterable):
        raise UserError("The argument callbacks takes a list. Write callbacks=[callback].")
    callbacks = list(callbacks)
    for callback in callbacks:
        if isinstance(callback, type) or not any(hasattr(callback, event) for event in _EVENTS):
            raise UserError(f"{callback!r} is not a callback. Give an object with any of {', '.join(_EVENTS)}.")
    return callbacks


@contextmanager
def _notifying(callbacks: Sequence[object], result: Run, job: Job) -> Iterator[Callback]:
    """Tell the callbacks that training starts, yield the hook for its epochs, and tell them when it ends or fails."""
    if not job.all_gather(len(callbacks))[0][0]:
        yield lambda _: None
        return
    own = callbacks if job.is_main else ()

    def notify(callback: object, event: str, *arguments: Any) -> None:
        if hasattr(callback, event):
            getattr(callback, event)(result, *arguments)

    def after_epoch(record: EpochRecord) -> None:
        with job.raising_together():
            for callback in own:
                notify(callback, "on_epoch", record.model_dump(exclude_unset=True))

    with ExitStack() as ends:
        with job.raising_together():
            for callback in own:
                notify(callback, "on_start")
                ends.callback(notify, callback, "on_end")
        yield after_epoch
        with job.raising_together():
            ends.close()
