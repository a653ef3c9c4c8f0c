"""One rank's model, optimiser and data: a training step and an evaluation."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gtscale.config import Config
from gtscale.config.schema import TrainConfig
from gtscale.data import Dataset
from gtscale.nn.randomness import make_key, set_step
from gtscale.parallel.replicas import sync_gradients, sync_parameters
from gtscale.parallel.shard import Shard
from gtscale.train.job import Job
from gtscale.train.models import build_model
from gtscale.train.rank_data import load_rank_data
from gtscale.train.tasks import task_of


class Step(NamedTuple):
    """Scalars on the device, the same on every rank."""

    loss: Tensor
    grad_norm: Tensor  # before clipping


class Trainer:
    """Every rank must make the same calls."""

    def __init__(self, config: Config, dataset: Dataset, job: Job) -> None:
        self.config, self.job = config, job
        self.task = task_of(dataset, job.device)
        self.model = build_model(config, dataset).to(job.device)
        self.data = load_rank_data(config, dataset, job)
        sync_parameters(self.model, self.data.part)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), config.train.lr, weight_decay=config.train.weight_decay, fused=True
        )

    def step(self, epoch: int) -> Step:
        """One update on the whole graph. Nothing in it waits for the device."""
        loss = self.backward(epoch)
        sync_gradients(self.model, self.data.part)
        train = self.config.train
        grad_norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), train.clip or math.inf)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(train, epoch)
        self.optimizer.step()
        if self.config.parallel.cpu_ranks:  # A CPU and a GPU round the update differently.
            sync_parameters(self.model, self.data.part)
        return Step(loss, grad_norm)

    def backward(self, epoch: int) -> Tensor:
        """Leaves this rank's share of the gradients, and returns the loss over all ranks."""
        train, part, split = self.config.train, self.data.part, self.data.splits["train"]
        self.model.train().zero_grad()
        set_step(self.model, epoch, train.seed)
        if train.edge_dropout:
            part = part.dropping_edges(train.edge_dropout, make_key(train.seed, epoch, "edges"))
        losses = self.task.losses(self.outputs(part).index_select(0, split.rows), split.labels)
        loss = part.mean(
            losses if split.labelled is None else losses.flatten().index_select(0, split.labelled)
        )
        loss.backward()
        return loss.detach()

    def outputs(self, part: Shard) -> Tensor:
        with self.autocast():
            return self.model(self.data.features, part, *self.data.edge_attr).float()

    def autocast(self) -> torch.autocast:
        return torch.autocast(
            self.job.device.type, torch.bfloat16, enabled=self.config.train.precision == "bf16"
        )

    @torch.no_grad()
    def evaluate(self) -> dict[str, float | None]:
        """The metric over all ranks' validation and test rows."""
        self.model.eval()
        outputs, results = self.outputs(self.data.part), {}
        for name in ("val", "test"):
            split = self.data.splits[name]
            evidence, labels = (
                self.job.collectives.concatenate(x, split.counts)
                for x in (self.task.evidence(outputs[split.rows]), split.labels)
            )
            results[name] = self.task.measure(evidence, labels)
        return results


def learning_rate(train: TrainConfig, epoch: int) -> float:
    """A linear warm-up, then a constant rate or half a cosine that ends just above zero."""
    if epoch <= train.warmup:
        return train.lr * epoch / train.warmup
    if train.schedule == "constant":
        return train.lr
    return train.lr * (1 + math.cos(math.pi * (epoch - 1 - train.warmup) / (train.epochs - train.warmup))) / 2
