"""What the overrides of `gtscale predict` may change: where and how a trained model runs, but never what it is."""

from os.path import exists
from typing import Any

from gtscale.config import Config
from gtscale.config.fields import schema_fields
from gtscale.config.roles import Role, keys_with
from gtscale.config.unused import Reasons, because, set_values, unused_in_any_launch, warnings_about
from gtscale.errors import UserError
from gtscale.registry.tasks import TASKS
from gtscale.runtime.job import Job
from gtscale.train.unused_keys import unused_in_launch


def as_trained(asked: Config, trained: Config, job: Job) -> tuple[Config, list[str]]:
    """Return `asked` with the meaning of the model that `trained` describes, and warnings about its overrides.

    A change to the weights' shapes or to the graph is refused later, when they are loaded.
    """
    before, after = set_values(trained), set_values(asked)
    reset = keys_with(Config, Role.TRAINING_ONLY) - after.keys()
    changed = {key: None for key in schema_fields(Config) if before.get(key) != after.get(key) and key not in reset}
    if "model.heads" in changed and "model.heads" not in unused_in_any_launch(_without_grid(asked)):
        raise UserError(
            f"model.heads is {asked.model.heads}, but the run was trained with {trained.model.heads}. The weights "
            "would mean something else, so leave that key out."
        )
    if _own_task(asked) != _own_task(trained):
        raise UserError(f"data.task is {asked.data.task}, but the run was trained with {trained.data.task}. Remove it.")

    # A regression's outputs are scaled by the labels of the training nodes.
    data = asked.data.model_copy(update={"split": trained.data.split, "fractions": trained.data.fractions})
    reasons = _training_keys() | because("predictions keep the run's split", "data", "split fractions")
    model, warnings = asked.model, []
    if "model.class" in changed:
        warnings.append(
            f"the run was trained with {trained.model.class_ or 'the built-in model'}, so the predictions are its own "
            f"only if {model.class_ or 'the built-in model'} computes the same"
        )
    elif model.class_ is not None and "model.args" in changed:
        moved = _moved_files(model.args, trained.model.args)
        warnings += [f"model.args.{key} must name the same contents as it did in training" for key in moved]
        if model.args != trained.model.args | moved:
            reasons |= because("the weights belong to the arguments that trained them", "model", "args")
        model = model.model_copy(update={"args": trained.model.args | moved})
    warnings += warnings_about(unused_in_launch(asked, job) | reasons, changed)
    # The seed goes back too, since a user's model may draw values that it does not save.
    train = trained.train.model_copy(update={"precision": asked.train.precision, "device": asked.train.device})
    return asked.model_copy(update={"data": data, "model": model, "train": train}), warnings


def _training_keys() -> Reasons:
    keys = {key for key in schema_fields(Config) if key.startswith("train.")} - {"train.precision", "train.device"}
    keys |= {"model.dropout", "model.attention_dropout", "parallel.recompute", "parallel.rebalance"}
    return dict.fromkeys(keys, "no training takes place") | {"output": "--out names the file"}


def _without_grid(config: Config) -> Config:
    return config.model_copy(update={"parallel": type(config.parallel)()})


def _own_task(config: Config) -> str | None:
    """Return the task, unless it follows from the kind of labels, which is part of the graph's fingerprint."""
    task = config.data.task
    return None if task == "auto" or TASKS[task].labels == task else task


def _moved_files(args: dict[str, Any], trained: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that have changed from one text to another, which names a file or a folder."""
    changed = {key: x for key, x in args.items() if isinstance(trained.get(key), str) and x != trained[key]}
    return {key: x for key, x in changed.items() if isinstance(x, str) and exists(x)}  # noqa: PTH110 (never raises)
