"""What may differ between training and `gtscale predict`: where and how the model runs, but never what it is."""

from gtscale.config import Config, TrainConfig
from gtscale.config.unused import because, set_values, unused_model_keys, warnings_about
from gtscale.data import Dataset
from gtscale.errors import UserError
from gtscale.inference.saved_run import SavedRun
from gtscale.registry.tasks import TASKS
from gtscale.runtime.job import Job
from gtscale.train.consistency import as_override, describe, differences
from gtscale.train.unused_keys import unused_in_launch

_SAME_MEANING = {"model.kernel", "model.dropout", "model.attention_dropout"}
_FEATURE_KEYS = "standardize featureless expander encodings.degree encodings.random_walk encodings.laplacian"
_COLUMN_KEYS = "features categorical dates text min_count max_categories text_width"


def check_meaning(config: Config, dataset: Dataset, run: SavedRun, new_graph: bool) -> list[str]:
    """Refuse a config under which the weights would compute something else, and return warnings if they might."""
    trained = describe(run.config, dataset) | run.job  # The weights of version 0.1.0 may name nothing but their graph.
    asked = describe(config, dataset) | {"train.precision": run.config.train.precision}  # An override of it is meant.
    changed = differences(asked, trained)
    doubtful = {"model.class", "model.args", "train.precision"}  # A module or a file may only have moved.
    if config.model.class_ is not None:  # It may draw values that it does not save.
        doubtful.add("train.seed")
    fixed = {key for key in changed if key.startswith("model.")} | {"data.task"}
    fixed -= {*doubtful, *_SAME_MEANING, *unused_model_keys(config.model)}
    if TASKS[asked["data.task"]].labels == "regression" and not new_graph:  # The training labels scale the outputs.
        fixed.add("split")
    if (relation := config.data.links.type) != (trained_on := run.config.data.links.type):
        changed["data.links.type"] = f"data.links.type is {as_override(relation)}, not {as_override(trained_on)}"
        fixed.add("data.links.type")

    if found := "; ".join(text for key, text in changed.items() if key in fixed):
        raise UserError(
            f"This is not the job that was trained: {found}. "
            f"Undo the change to {run.folder / 'config.yaml'}, or leave out the override."
        )
    found = "; ".join(text for key, text in changed.items() if key in doubtful)
    return [f"the predictions may differ from those of the trained model, because {found}"] if found else []


def unused_overrides(config: Config, own: Config, job: Job, new_graph: bool) -> list[str]:
    """Return a warning for each override without effect. `own` is the run's config, and `config` has the overrides."""
    for_training = {f"train.{key}" for key in _for_training(config, new_graph)}
    for_training |= {"model.dropout", "model.attention_dropout", "parallel.recompute", "parallel.rebalance"}
    reasons = unused_in_launch(config, job) | dict.fromkeys(for_training, "no training takes place")
    if new_graph:
        fitted = {"data": _FEATURE_KEYS} | dict.fromkeys(config.data.tables, _COLUMN_KEYS)
        for section, table in own.data.tables.items():
            if table.text_model is None:  # Otherwise the key may say where the model has moved.
                fitted[section] = f"{_COLUMN_KEYS} text_model"
        for section, keys in fitted.items():
            reasons |= because("a new graph gets the features that the run was trained on", section, keys)
        reasons |= because("no split is drawn for a new graph", "data", "fractions")
    else:
        reasons |= because("predictions keep the run's split", "data", "split fractions")
    reasons["output"] = "--out names the file"

    before, after = set_values(own), set_values(config)
    return warnings_about(reasons, [key for key in before | after if before.get(key) != after.get(key)])


def without_training_overrides(config: Config, own: Config, new_graph: bool) -> Config:
    """Give the keys that only training reads the run's `own` values again, so that none can stop a prediction."""
    values = {key: getattr(own.train, key) for key in _for_training(config, new_graph)}
    return config.model_copy(update={"train": config.train.model_copy(update=values)})


def on_whole_graph(config: Config) -> Config:
    """Return the job without `train.clusters`, so that the planner lays the ranks out for the whole graph."""
    return config.model_copy(update={"train": config.train.model_copy(update={"clusters": None})})


def _for_training(config: Config, new_graph: bool) -> set[str]:
    """Return the keys of the section `train` that a prediction does not read."""
    read = {"precision", "device", "threshold"}
    if config.model.class_ is not None:
        read.add("seed")
    if new_graph and not config.data.predicts_links:  # Its labels are scored.
        read.add("metric")
    return TrainConfig.model_fields.keys() - read
