"""Resuming a run: which checkpoint it starts from, what may have changed since, and what it must keep."""

import shlex
from contextlib import suppress
from pathlib import Path

from gtscale.config import Config, ParallelConfig
from gtscale.config.pinned import pinned_keys
from gtscale.config.roles import Role, keys_with
from gtscale.config.unused import set_values
from gtscale.data import Dataset
from gtscale.data.loading import load_as_trained
from gtscale.data.locate import locate
from gtscale.errors import UserError
from gtscale.runs.checkpoint import Checkpoint, State, decode_state, undamaged_checkpoints
from gtscale.runs.folder import NOT_IN_FOLDER_NAME, RunFolder, default_folder
from gtscale.runs.preprocessing import require_same_text_models
from gtscale.runs.records import Summary
from gtscale.runtime.job import Job
from gtscale.train.consistency import Description, as_override, differences, with_later_keys

# A change to any other key would put two experiments under one name.
_MAY_CHANGE = {"version"} | keys_with(Config, Role.INCIDENTAL, Role.DURATION, Role.ADJUSTABLE)
_TIMED_KEYS = {"model.kernel", "train.precision", "train.device"}


def folder_of(config: Config) -> Path:
    """Return the job's run folder, which may not exist yet."""
    return config.output or default_folder(config, locate(config.data).name)


def load_graph(config: Config, job: Job) -> Dataset:
    """Open the job's graph as the run in its folder read it, if there is one. Every rank must call it."""
    found = _last_state(folder_of(config)) if job.is_main else None
    fingerprint = job.broadcast(found[1].job["graph"].encode() if found else b"").decode()
    dataset = load_as_trained(config.data, fingerprint)
    if dataset.fingerprint == fingerprint:
        require_same_text_models(folder_of(config), config.data, dataset)
    return dataset


def starting_point(config: Config, description: Description, folder: RunFolder | None, job: Job) -> Checkpoint:
    """Return the run's last checkpoint, or an empty one for a new run. Every rank must call it.

    Only the main rank reads the folder, so the hosts need no shared file system.
    """
    assert config.output is not None
    with job.raising_together():
        content = b"" if folder is None else folder.last_checkpoint(config)
    content = job.broadcast(content)
    if not content:
        return Checkpoint(State(job=description, ranks=job.world_size), {})
    checkpoint = Checkpoint.decode(content, config.output)
    state, epochs = checkpoint.state, config.train.epochs
    state.job = with_later_keys(state.job, description)

    changed = differences(description, state.job)
    if fixed := [text for key, text in changed.items() if key not in _MAY_CHANGE]:
        raise UserError(
            f"{config.output} holds another run: {'; '.join(fixed)}. To resume it, train with "
            f"{config.output / 'config.yaml'} and its data. For a new run, set output=FOLDER."
        )
    if state.epoch and "train.init_from" in changed and config.train.init_from and not state.job["train.init_from"]:
        raise UserError(
            f"{config.output} holds a run that began with random weights, so train.init_from cannot apply to it. "
            "Set output=FOLDER for a new run, or leave the key out to resume."
        )
    if state.epoch > epochs or (state.epoch == epochs and state.summary is None):
        raise UserError(
            f"{config.output} has already trained for {state.epoch} epochs, and train.epochs is {epochs}. "
            "Raise it to go on, or set output=FOLDER for a new run."
        )
    return checkpoint


def advice_on_earlier_run(output: Path, description: Description) -> str | None:
    """Say how to resume the latest run beside the default folder `output` that this job could continue, if any.

    A change to a key such as `train.precision` gives a job another default folder, and the user may not know of it
    when it came with an upgrade or in a shared config.
    """
    folders = output.parent.glob(f"{output.name.rpartition('-')[0]}-{'[0-9a-f]' * 8}")
    candidates = []
    for folder in folders:
        if folder != output and (found := _last_state(folder)):
            saved, state = found
            state.job = with_later_keys(state.job, description)
            changed = differences(description, state.job)
            if changed.keys() <= _MAY_CHANGE:
                candidates.append((saved, folder, state, changed))
    if not candidates:
        return None

    _, folder, state, changed = max(candidates, key=lambda candidate: candidate[:2])
    keys = [key for key in changed if key not in {"version", "objects.digests", *NOT_IN_FOLDER_NAME}]
    if "train.epochs" in changed and state.epoch >= description["train.epochs"]:
        keys.append("train.epochs")
    words = [*(f"{key}={as_override(state.job[key])}" for key in keys), f"output={folder}"]
    reached = "stopped after" if state.summary is None else "finished at"
    return (
        f"this is a new run, but {folder} holds the same model and graph, and {reached} epoch {state.epoch}. "
        f"To resume that run instead, add to this command: {shlex.join(words)}"
    )


def _last_state(folder: Path) -> tuple[float, State] | None:
    """Return the time and the state of the newest undamaged checkpoint that follows some training."""
    for epoch, path, content in undamaged_checkpoints(folder):
        with suppress(OSError, UserError):  # Another run's format, or its job deleting a file, must not stop this one.
            return (path.stat().st_mtime, decode_state(content, folder)) if epoch else None
    return None


def summary_if_finished(state: State, config: Config) -> Summary | None:
    """Return the run's summary if it has one and `config` asks for no further epoch."""
    has_ended = state.epoch == config.train.epochs or state.out_of_patience(config.train.patience)
    return state.summary if has_ended else None


def forget_outdated_race(description: Description, state: State) -> None:
    """Drop a race whose timings are of other kernels, precision or devices. An undecided one is then planned anew."""
    if state.race is not None and _TIMED_KEYS & differences(description, state.job).keys():
        if state.race.last_epoch is None:
            state.layout = {}
        state.race = None


def with_earlier_layout(config: Config, description: Description, state: State, job: Job) -> Config | None:
    """Keep the earlier choice of layout, and so its rounding. Return None if the request or the rank count differs."""
    changed = differences(description, state.job).keys() - keys_with(Config, Role.INCIDENTAL)
    if not state.layout or state.ranks != job.world_size or any(key.startswith("parallel.") for key in changed):
        return None
    # A key that is named at its default is a request too, although the descriptions do not differ in it.
    earlier = in_layout(config, state)
    return None if set_values(earlier).keys() & pinned_keys(config) else earlier


def in_layout(config: Config, state: State) -> Config:
    """Return `config` with the layout of `state`, but with this launch's paths and timeout."""
    own = config.parallel.model_dump(include=set(keys_with(ParallelConfig, Role.INCIDENTAL, Role.HOST_PATH)))
    return config.model_copy(update={"parallel": ParallelConfig.model_validate(state.layout | own)})
