"""Predictions for every node, or for links, from a run's best weights, on any number of ranks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from gtscale.config import Config, load_config
from gtscale.data import Dataset
from gtscale.data.inputs import input_paths
from gtscale.data.loading import EARLIER_READING
from gtscale.errors import UserError
from gtscale.files import refuse_to_replace
from gtscale.inference.attention_table import attention_weights, table_chunks
from gtscale.inference.label_columns import label_columns
from gtscale.inference.link_tables import LinkTables
from gtscale.inference.new_graph import open_new_graph, score_lines
from gtscale.inference.overrides import check_meaning, on_whole_graph, unused_overrides, without_training_overrides
from gtscale.inference.prediction_table import check_destination, check_rows, write_table
from gtscale.inference.saved_run import SavedRun, config_for_launch, require_weights
from gtscale.inference.suggest import suggestions, uncertainties, unlabelled_nodes
from gtscale.kernels.cuda.autotuner import untuned
from gtscale.kernels.precision import tf32_warnings
from gtscale.nn.conv.base import Conv
from gtscale.pyg.layers.message_passing import is_adapted
from gtscale.pyg.rows.sharded_tensor import unmarked
from gtscale.runtime.job import Job
from gtscale.runtime.torchrun import world_size
from gtscale.train.console import Console
from gtscale.train.planning import plan_job
from gtscale.train.tasks.base import named_columns
from gtscale.train.trainer import Trainer

Chunks = Iterator[dict[str, Any]]  # The columns of a table by name, for some of its rows at a time.
_CHUNK_VALUES = 2**23


class Request(NamedTuple):
    """What the table of predictions is to hold. The fields are the flags of `gtscale predict`."""

    embeddings: bool = False
    labels: bool = False
    pairs: Path | None = None
    top_k: int | None = None

    def check(self, run: Path, dataset: Dataset) -> None:
        """Refuse what the run, whose graph is `dataset`, cannot give."""
        asked = {"--pairs": self.pairs is not None, "--top-k": self.top_k is not None, "--embeddings": self.embeddings}
        flags = [flag for flag, is_given in asked.items() if is_given]
        if dataset.links is None:
            if flags and flags[0] != "--embeddings":
                raise UserError(f"{flags[0]} is for link runs, but {run} predicts labels of nodes. Leave it out.")
        elif self.labels:
            raise UserError(f"--labels is for labels of nodes, but {run} predicts links. Leave it out.")
        elif len(flags) != 1:
            raise UserError(
                f"{run} predicts links. Give exactly one of --pairs FILE to score pairs, --top-k K for each node's "
                "best new links, and --embeddings. In Python these are pairs=, top_k= and embeddings=True."
            )
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"--top-k is {self.top_k}. Give a number of at least 1.")
        if self.pairs is not None and not self.pairs.exists():
            raise UserError(f"{self.pairs} does not exist. Give --pairs a table of sources and targets.")


class Predictor:
    """A run's best model on this rank's share of a graph. Every rank must make the same calls.

    Args:
        config: The run's config with the user's overrides, from `config_for_launch`.
        job: The ranks.
        run: The run's folder.
        new_graph: Whether `config` may name another graph than the run was trained on.
    """

    def __init__(self, config: Config, job: Job, run: Path, new_graph: bool = False) -> None:
        self._run, self._is_new, self._console = SavedRun(run, job.world_size), new_graph, Console(job.is_main)
        saved = self._run
        config.objects.get("model")  # It may not have been given again.
        if new_graph:
            self.dataset = open_new_graph(config, saved)
            warnings, task_state = self.dataset.warnings, saved.preprocessing.task | saved.task_state
        else:
            self.dataset = saved.training_graph(config.data)
            warnings, task_state = [x for x in self.dataset.warnings if x == EARLIER_READING], saved.task_state
        for warning in (
            *warnings,
            *check_meaning(config, self.dataset, saved, new_graph),
            *unused_overrides(config, saved.config, job, new_graph),
            *tf32_warnings(job.device, config.train.precision),
        ):
            self._console.warn(warning)

        config = without_training_overrides(config, saved.config, new_graph)
        if config.parallel.strategy == "auto":
            config = plan_job(on_whole_graph(config), self.dataset, job).config
        self._trainer = Trainer(config, self.dataset, job)
        self._trainer.task.load_state(task_state | _threshold_state(config, saved))
        saved.load_weights(self._trainer.model.eval())

    @property
    def nodes(self) -> range:
        """The nodes that have a row in the table: all, or in a typed graph with labels, those of the labelled type."""
        types = self.dataset.types
        if types is None or types.labelled_type is None or self.dataset.links is not None:
            return range(self.dataset.num_nodes)
        return types.nodes_of(types.labelled_type)

    def predictions(self, request: Request) -> Chunks:
        """Run the model, and return the table's rows on every rank. Nodes come in the order of the graph."""
        trainer, of_links = self._trainer, self.dataset.links is not None
        embeddings = request.embeddings and not of_links  # Those of a link run are its outputs.
        with torch.no_grad(), untuned(), ExitStack() as stack:  # One pass cannot repay a search.
            last_input = stack.enter_context(_input_of_last_layer(trainer.model)) if embeddings else []
            tensors = [trainer.outputs(trainer.data.part), *last_input]
        trainer.require_finite(tensors[0], self._advice_on_diverging)
        if request.pairs is not None:
            return LinkTables(trainer, tensors[0]).of_pairs(request.pairs)
        if request.top_k is not None:
            return LinkTables(trainer, tensors[0]).top_k(request.top_k)
        if embeddings and (len(tensors) == 1 or len(tensors[1]) != len(tensors[0])):
            raise UserError("The model's last layer does not read one row for each node. Leave out --embeddings.")
        for line in score_lines(trainer, tensors[0]) if self._is_new and not of_links else ():
            self._console.info(line)
        chunks = _in_node_order(tensors, trainer.data.part.nodes, self.nodes, trainer.job)
        if of_links:
            return (self._embedding_columns(start, *rows) for start, rows in chunks)
        return (self._columns(start, request.labels, *rows) for start, rows in chunks)

    def suggestions(self, budget: int | None) -> Chunks:
        """Run the model, and return on every rank the rows of `gtscale suggest`. None asks for all unlabelled nodes."""
        trainer, part = self._trainer, self._trainer.data.part
        candidates = unlabelled_nodes(self._run.folder, trainer.task, self.nodes, budget)
        if budget is not None and budget > len(candidates):
            self._console.warn(f"the budget is {budget:,}, but only {len(candidates):,} of the nodes have no label")
        with torch.no_grad(), untuned():
            outputs = trainer.outputs(part)
            trainer.require_finite(outputs, self._advice_on_diverging)
            uncertainty = uncertainties(trainer.task.probabilities(outputs), part, self.nodes)
        return iter(
            [suggestions(self.dataset, candidates, uncertainty, min(budget or len(candidates), len(candidates)))]
        )

    def attention(self) -> Chunks:
        """Run the model, and return a row for each edge and attention layer, on every rank."""
        with torch.no_grad(), untuned():
            return table_chunks(attention_weights(self._trainer), self._trainer)

    @property
    def _advice_on_diverging(self) -> str:
        if self._is_new:
            return "Look for extreme values in its features."
        return f"The run {self._run.folder} diverged, so train again with a lower train.lr."

    def _columns(self, start: int, labels: bool, outputs: Tensor, embeddings: Tensor | None = None) -> dict[str, Any]:
        """Return the table's columns for the nodes from `start` on."""
        task, stop = self._trainer.task, start + len(outputs)
        columns = {"id": self.dataset.ids(start, stop)} | task.columns(task.scores(outputs.double()).cpu())
        if labels:
            columns |= label_columns(self.dataset, slice(start, stop))
        if embeddings is not None:
            columns |= named_columns("embedding", range(embeddings.shape[1]), embeddings.cpu())
        return columns

    def _embedding_columns(self, start: int, embeddings: Tensor) -> dict[str, Any]:
        """Return the columns of a link run's embeddings, for the nodes from `start` on."""
        stop, columns = start + len(embeddings), {}
        if (types := self.dataset.types) is not None:
            columns["type"] = pa.array(types.node_types).take(types.types_of(np.arange(start, stop)))
        columns["id"] = self.dataset.ids(start, stop)
        return columns | named_columns("embedding", range(embeddings.shape[1]), embeddings.cpu())


def load_run(
    run: Path, out: Path, overrides: Sequence[str] = (), attention: Path | None = None, pairs: Path | None = None
) -> Config:
    """Check `run` and the files to write, and return the run's config, adapted to this launch's ranks and devices."""
    require_weights(run)
    check_destination(out)
    config = config_for_launch(run, world_size(), overrides)
    inputs = [*input_paths(load_config(run / "config.yaml")), *input_paths(config)]
    inputs += filter(None, [pairs])
    refuse_to_replace(out, inputs)
    if attention is not None:
        check_destination(attention, "--attention")
        refuse_to_replace(attention, inputs)
        if attention.resolve() == out.resolve():
            raise UserError(f"The predictions go to {out} too. Give --attention another file.")
    return config


def predict(
    config: Config,
    job: Job,
    run: Path,
    out: Path,
    *,
    attention: Path | None = None,
    new_graph: bool = False,
    **fields: Any,
) -> int:
    """Write the predictions to `out`, and return the number of rows. Every rank must call it.

    With `attention`, the attention weights of every edge go to that file. `fields` are those of a `Request`.
    """
    predictor, request = Predictor(config, job, run, new_graph), Request(**fields)
    request.check(run, predictor.dataset)
    if request.pairs is None and request.top_k is None:
        check_rows(out, len(predictor.nodes))
    if attention is not None:
        check_rows(attention, predictor.dataset.num_edges)
    predictions = predictor.predictions(request)
    if attention is not None:
        write_on_main_rank(attention, predictor.attention(), job, "--attention")
    return write_on_main_rank(out, predictions, job)


def _threshold_state(config: Config, saved: SavedRun) -> dict[str, float]:
    """Return the threshold that `config` gives as a number, to take the place of the one that the run has saved."""
    threshold = config.train.threshold
    if not isinstance(threshold, str):
        return {"threshold": threshold}
    if threshold != saved.config.train.threshold:
        raise UserError(f"train.threshold is {threshold}, but only training chooses a threshold. Give a number.")
    return {}


def write_on_main_rank(path: Path, chunks: Chunks, job: Job, flag: str = "--out") -> int:
    """Write a table and return its number of rows. The other ranks only take part in the gathers."""
    return write_table(path, chunks, flag) if job.is_main else sum(len(pa.table(chunk)) for chunk in chunks)


@contextmanager
def _input_of_last_layer(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that, after a forward pass, holds what the last convolution or linear layer read."""
    found: list[Tensor] = []

    def keep(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], out: object) -> None:
        x = next(iter((*args, *kwargs.values())))
        x = x[-1] if isinstance(x, tuple) else x
        found[:] = [unmarked(x).flatten(1)] if isinstance(x, Tensor) and x.dim() > 1 else []

    # A convolution returns after the linear maps inside it, so it has the last word.
    layers: list[nn.Module] = [
        x for x in model.modules() if isinstance(x, Conv | nn.Linear) or type(x).__name__ == "Linear"
    ]
    layers += filter(is_adapted, model.modules())
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(keep, with_kwargs=True))
        yield found


def _in_node_order(tensors: list[Tensor], nodes: Tensor, wanted: range, job: Job) -> Iterator[tuple[int, list[Tensor]]]:
    """Yield the first node id and all ranks' rows of each range of nodes, so that no rank holds all rows at once."""
    step = max(1, _CHUNK_VALUES // sum(x.shape[1] for x in tensors))
    starts, (ids, rows) = wanted[::step], nodes.sort()
    bounds = torch.searchsorted(ids, torch.tensor([*starts, wanted.stop], device=ids.device)).tolist()
    for start, (first, last) in zip(starts, pairwise(bounds), strict=True):
        counts = job.all_gather_counts(last - first)
        order = job.collectives.concatenate(ids[first:last], counts).argsort()
        yield start, [job.collectives.concatenate(x[rows[first:last]].float(), counts)[order] for x in tensors]
