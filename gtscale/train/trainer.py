"""One rank's model, optimiser and data: a training step and an evaluation."""

import gc
import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gtscale.config import Config
from gtscale.data import Dataset
from gtscale.errors import UserError
from gtscale.kernels.precision import products_in
from gtscale.models.graph_model import GraphModel
from gtscale.models.instantiate import ModelSizes
from gtscale.models.label_input import Labels
from gtscale.models.model_size import check_model_size
from gtscale.nn.dropout import make_key, set_step
from gtscale.parallel.replicas import sync_gradients, sync_parameters
from gtscale.parallel.shard import Shard
from gtscale.parallel.typed.flat_shard import FlatShard
from gtscale.partition.partition import Partition
from gtscale.pyg.layers.message_passing import chunk_notice
from gtscale.pyg.user_model import make_model
from gtscale.runs.checkpoint import Tensors, snapshot, strip_prefix
from gtscale.runtime.allocator import release_buffers
from gtscale.runtime.job import Job
from gtscale.train.batches import Batch
from gtscale.train.cuda_graph import CapturedGradients
from gtscale.train.edge_priority import dropping_by_priority, node_classes
from gtscale.train.optimizer import Optimizer
from gtscale.train.rank_data import RankData, load_rank_data
from gtscale.train.tasks.base import Targets, task_class
from gtscale.train.tasks.factory import make_task


class NotFinite(UserError):
    """The model's outputs, or their score, are NaN or infinite. Every rank raises it."""


class Step(NamedTuple):
    """The results of a step, as scalars on the device. The first two are the same on every rank."""

    loss: Tensor
    grad_norm: Tensor  # before clipping; if it is not finite, the step has changed no weight
    own_grad_norm: Tensor  # of this rank's share, before the sum over ranks


class Trainer:
    """Takes training steps and evaluates on one rank. Every rank must make the same calls.

    `config.parallel.strategy` must not be "auto". Without a `partition`, the config's is computed or loaded.

    Attributes:
        data: This rank's share of the whole graph.
        batch: What steps train on, which the training loop sets before each. None stands for `data`.
    """

    def __init__(self, config: Config, dataset: Dataset, job: Job, partition: Partition | None = None) -> None:
        self.config, self.dataset, self.job = config, dataset, job
        self.task = make_task(config, dataset, job.device, config.objects.get("loss"), config.objects.get("metric"))
        self.model = build_model(config, dataset, shares_weights=True).to(job.device)
        self.task.add_head(self.model)
        self.data = load_rank_data(config, self.task, job, partition)
        self.batch: Batch | None = None
        sync_parameters(self.model, self.data.part)
        self._devices_differ = len(set(job.all_gather(job.device.type == "cpu")[0])) > 1
        self.optimizer = Optimizer(config, self.model)
        keys = (torch.zeros((), dtype=torch.int64, device=job.device) for _ in range(3))
        self._edge_key, self._label_key, self._target_key = keys
        self._captured: CapturedGradients | None = None

    def step(self, epoch: int) -> Step:
        """Update the weights once, at the learning rate of `epoch`, without waiting for the device."""
        self._draw_masks(epoch)
        step = self._gradients() if self._captured is None else Step(*self._captured.replay())
        self.optimizer.step(epoch, step.grad_norm)
        if self._devices_differ:  # A CPU and a GPU round the update differently.
            sync_parameters(self.model, self.data.part)
        return step

    def drop_batch(self) -> None:
        """Free the batch, which need not fit beside the next one, an evaluation or a new shard."""
        part, self.batch = self.step_data.part, None
        is_in_a_cycle = part is not self.data.part and isinstance(part, FlatShard) and self.config.model.class_
        del part
        if is_in_a_cycle:  # See `reshard`.
            gc.collect()

    def reshard(self, config: Config, partition: Partition) -> None:
        """Go on under the `parallel` section of `config`, with the same weights and optimiser.

        The old shard is freed first, so the two need not fit together.
        """
        self.release_capture()
        was_typed = isinstance(self.data.part, FlatShard)
        del self.data
        if was_typed:  # A converted model's passes over the types refer to each other, and to the shard.
            gc.collect()
        release_buffers()
        torch.cuda.empty_cache()  # NCCL allocates a new collective's buffers outside torch's allocator.
        self.config = config
        if isinstance(self.model, GraphModel) and config.model.class_ is None:
            self.model.recompute = config.parallel.recompute
        self.data = load_rank_data(config, self.task, self.job, partition)

    def capture(self) -> None:
        """From now on, replay all of a step but its update as a CUDA graph, or raise `CaptureError`.

        Call it after a step. The update takes a few launches, and its learning rate would be frozen in a graph.
        """
        self._captured = CapturedGradients(self._gradients, list(self.model.parameters()))

    def release_capture(self) -> None:
        """Go back to launching each kernel, and free the graph's memory."""
        self._captured = None
        self.model.zero_grad()  # The gradients lie in the graph's pool.

    @property
    def step_data(self) -> RankData:
        """What the model now runs on: the batch, or between steps the whole graph."""
        return self.data if self.batch is None else self.batch.data

    @property
    def is_captured(self) -> bool:
        return self._captured is not None

    def backward(self, epoch: int) -> Tensor:
        """Leave this rank's share of a step's gradients in the model, and return the loss over all ranks."""
        self._draw_masks(epoch)
        return self._backward()

    def outputs(self, part: Shard, rows: Tensor | None = None, labels: Labels | None = None) -> Tensor:
        """Run the model on `part`, and return its outputs for `rows`, or for all this rank's rows, in float32.

        Under `model.label_input` it is given `labels`, or else all training labels.
        """
        precision, data = self.config.train.precision, self.step_data
        inputs, labels = (data.features, part, *data.edge_attr), labels or data.labels
        autocast = torch.autocast(self.job.device.type, torch.bfloat16, enabled=precision == "bf16")
        with autocast, products_in(precision, self.job.device):
            if isinstance(self.model, GraphModel):  # Its last layer skips the other rows.
                return self.model(*inputs, rows=rows, labels=labels).float()
            outputs = self.model(*inputs, labels=labels).float()
        return outputs if rows is None else outputs.index_select(0, rows)

    @torch.no_grad()
    def evaluate(self) -> dict[str, float | None]:
        """Return the task's metric on the whole graph's "val" and "test" splits, or raise `NotFinite`."""
        self.model.eval()
        outputs = self.outputs(self.data.part)
        self.task.calibrate(outputs, self.split("val"), self.job)
        scores = {name: self.task.evaluate(outputs, self.split(name), self.job) for name in ("val", "test")}
        self.require_finite(outputs)  # The scores have waited for the device, so this finds it almost idle.
        for name, score in scores.items():
            if score is not None and not math.isfinite(score):
                raise NotFinite(f"The {self.task.metric} of the {name} split is {score}.")
        return scores

    def split(self, name: str) -> Targets:
        """Return this rank's targets of the whole graph's split "val" or "test", ready for an evaluation."""
        return replace(self.data.splits[name], part=self.data.part)

    def require_finite(self, outputs: Tensor, advice: str = "") -> None:
        """Raise `NotFinite` unless the `outputs` of every rank's rows are usable. Every rank must call it."""
        if count := int(self.job.collectives.all_reduce((~self.task.has_answer(outputs)).sum()[None])):
            nodes = f"{count:,} of the {self.dataset.num_nodes:,} nodes"
            raise NotFinite(f"The model's outputs are not finite for {nodes}. {advice}".strip())

    def tensors(self) -> Tensors:
        """Return copies on the host of the weights and the optimiser's state, named as in a checkpoint."""
        return snapshot(self.model.state_dict(), "model/") | self.optimizer.tensors()

    def load(self, tensors: Tensors) -> None:
        """Load the weights and the optimiser's state from a checkpoint's tensors."""
        try:
            self.model.load_state_dict(strip_prefix(tensors, "model/"))
        except RuntimeError as error:  # The code of a user's model has changed.
            raise UserError(
                f"The checkpoint in {self.config.output} is of another model ({str(error).strip()}). "
                "Restore that one, or set output=FOLDER for a new run."
            ) from error
        self.optimizer.load(tensors)

    def _gradients(self) -> Step:
        """Leave the clipped sum of all ranks' gradients. Only the dropout keys vary, so it can be captured."""
        loss, parameters = self._backward(), list(self.model.parameters())
        grad_norm = own_grad_norm = _gradient_norm(parameters)
        if self.job.world_size > 1:
            sync_gradients(self.model, self.data.part)
            grad_norm = _gradient_norm(parameters)
        if clip := self.config.train.clip:
            nn.utils.clip_grads_with_norm_(parameters, clip, grad_norm)
        return Step(loss, grad_norm, own_grad_norm)

    def _backward(self) -> Tensor:
        train, part, targets = self.config.train, self.step_data.part, self.step_data.splits["train"]
        classes = self._node_classes() if train.prioritises_edges and not self.config.model.precomputes else None
        self.model.train().zero_grad()
        labels = self.step_data.labels
        if labels.given is not None:
            given = labels.draw(self.config.model.label_input, self._label_key, part)
            labels, targets = labels._replace(given=given), replace(targets, in_loss=~given)
        if classes is not None:
            part = dropping_by_priority(part, classes, train.edge_dropout, self._edge_key)
        elif train.edge_dropout:
            part = part.dropping_edges(train.edge_dropout, self._edge_key)
        if self.task.draws_targets:
            targets, part = self.task.draw(targets, part, self._target_key)
        with products_in(train.precision, self.job.device):
            loss = self.task.loss(partial(self.outputs, part, labels=labels), targets, part)
            loss.backward()
        for parameter in self.model.parameters():  # The clipping and the fused optimiser take only dense gradients.
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        return loss.detach()

    @torch.no_grad()
    def _node_classes(self) -> Tensor:
        """Return the classes that edge priority compares. The model runs once more for them, without dropout."""
        self.model.eval()
        return node_classes(self.outputs(self.step_data.part), self.step_data, self.task)

    def _draw_masks(self, epoch: int) -> None:
        """Refill the dropout keys in place, and seed torch's generators."""
        train, device = self.config.train, self.job.device
        number = epoch if self.batch is None else self.batch.number
        set_step(self.model, number, train.seed)
        if train.edge_dropout:
            self._edge_key.fill_(int(make_key(train.seed, number, "edges")))
        if self.config.model.label_input:
            self._label_key.fill_(int(make_key(train.seed, number, "labels")))
        if self.task.draws_targets:
            self._target_key.fill_(int(make_key(train.seed, number, "targets")))
        # A user's model may draw from the generators. Seeded for each step, they need no checkpoint.
        seed = hash((train.seed, number, self.job.rank)) % 2**63
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)


def build_model(config: Config, dataset: Dataset, shares_weights: bool = False) -> nn.Module:
    """Build the model that `config` names, on the CPU, so that a seed gives the same weights on every device.

    It is called as `model(features, part, *edge_attr)`, and returns `[this rank's nodes, the task's output width]`.
    A module that was given to `gtscale.fit` is copied, but for its weights if `shares_weights`.
    """
    sizes = checked_model_sizes(config, dataset)
    torch.manual_seed(config.train.seed)
    return make_model(config, sizes, shares_weights)


def layers_in_chunks(config: Config, dataset: Dataset) -> str | None:
    """Return the words that name the model's layers that run in chunks, if it has any."""
    return None if config.model.class_ is None else chunk_notice(build_model(config, dataset))


def checked_model_sizes(config: Config, dataset: Dataset, trains_on: torch.device | None = None) -> ModelSizes:
    """Return the sizes that the graph gives the model, or refuse a model whose weights cannot fit."""
    sizes = ModelSizes.of(config, dataset, task_class(config, dataset).output_width(config, dataset))
    check_model_size(
        config.model, sizes.in_channels, sizes.out_channels, sizes.edge_dim, trains_on, dataset.num_nodes, sizes.types
    )
    return sizes


def _gradient_norm(parameters: list[nn.Parameter]) -> Tensor:
    return nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
