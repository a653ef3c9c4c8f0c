"""Where a run starts: at the beginning, or at its last checkpoint."""

from gtscale.config import Config, ParallelConfig
from gtscale.errors import UserError
from gtscale.train.checkpoint import Checkpoint, State
from gtscale.train.guards import Description, differences
from gtscale.train.job import Job
from gtscale.train.run_folder import RunFolder

# With `parallel.*`, the keys that may change in a run. Any other would put two experiments under one name.
_FREE = {"version", "model.kernel"} | {
    f"train.{key}"
    for key in "epochs patience eval_every checkpoint_every precision device tensorboard trace".split()  # noqa: SIM905
}


def starting_point(config: Config, described: Description, folder: RunFolder | None, job: Job) -> Checkpoint:
    """Every rank must call it. Only the leader reads, so the hosts need no shared file system."""
    assert config.output is not None
    content = job.from_leader(b"" if folder is None else folder.last_checkpoint(config))
    if not content:
        return Checkpoint(State(job=described, ranks=job.ranks), {})
    checkpoint = Checkpoint.decode(content, config.output)
    state, epochs = checkpoint.state, config.train.epochs

    changed = differences(described, state.job)
    if fixed := [text for key, text in changed.items() if key not in _FREE and not key.startswith("parallel.")]:
        raise UserError(
            f"{config.output} holds another run: {'; '.join(fixed)}. To resume it, train with "
            f"{config.output / 'config.yaml'} and its data. For a new run, set output=FOLDER."
        )
    if state.epoch > epochs or (state.epoch == epochs and state.summary is None):
        raise UserError(
            f"{config.output} has already trained for {state.epoch} epochs, and train.epochs is {epochs}: "
            "raise it to go on, or set output=FOLDER for a new run"
        )
    return checkpoint


def is_finished(state: State, config: Config) -> bool:
    return state.summary is not None and (
        state.epoch == config.train.epochs or state.out_of_patience(config.train.patience)
    )


def with_earlier_layout(config: Config, described: Description, state: State, job: Job) -> Config:
    """The same request on as many ranks keeps the planner's first choice, and so its rounding."""
    changed = differences(described, state.job).keys() - {"parallel.timeout"}
    if not state.layout or state.ranks != job.ranks or any(key.startswith("parallel.") for key in changed):
        return config
    own = config.parallel.model_dump(include={"timeout", "assignment", "cluster"})
    return config.model_copy(update={"parallel": ParallelConfig.model_validate(state.layout | own)})
