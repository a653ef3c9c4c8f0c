"""A whole run: set-up, epochs, early stopping and the summary."""

import math
import statistics
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from gtscale import data
from gtscale.config import Config
from gtscale.errors import UserError
from gtscale.kernels.dispatch import backend_for
from gtscale.train.balance import Balancer
from gtscale.train.job import Job
from gtscale.train.memory import PeakMemory
from gtscale.train.planning import plan_job
from gtscale.train.progress import Display, score
from gtscale.train.run_folder import RunFolder, default_folder
from gtscale.train.timing import timed
from gtscale.train.trainer import Trainer


@dataclass
class Best:
    """The evaluation with the best validation score; the latest one, when there is no such score."""

    epoch: int = 0
    val: float | None = None
    test: float | None = None

    def is_beaten_by(self, val: float | None, higher_is_better: bool) -> bool:
        return self.val is None or (
            val is not None and (val > self.val if higher_is_better else val < self.val)
        )


def train(config: Config, job: Job) -> dict[str, Any]:
    """Every rank calls it, and gets the summary."""
    memory, backend = PeakMemory(job.device), backend_for(job.device, torch.float32)
    dataset = data.load(config.data)
    if not dataset.train.any():
        raise UserError(
            f"{dataset.name} has no labelled training node: give labels, or data.labels=random for timing"
        )
    config = config.model_copy(update={"output": config.output or default_folder(config, dataset.name)})
    planned = plan_job(config, dataset, job)
    memory.restart()

    with closing(Display(job.leads)) as display:
        kernels = " ".join(filter(None, [backend.name, getattr(backend, "variant", None)]))
        display.say(
            f"graph {dataset.name} ({dataset.num_nodes:,} nodes, {dataset.num_edges:,} edges) | "
            f"strategy {planned.config.parallel.strategy} on {job.ranks} rank{'s' * (job.ranks > 1)} | "
            f"device {job.device.type} | backend {kernels}, {config.model.kernel}, {config.train.precision}"
        )
        for note in planned.notes:
            display.say(note)
        for warning in planned.warnings + dataset.warnings:
            display.warn(warning)
        trainer = Trainer(planned.config, dataset, job)
        for warning in _undefined_metrics(trainer, dataset):
            display.warn(warning)

        assert config.output is not None
        folder = RunFolder(config.output, config) if job.leads else None
        best, records = _run_epochs(trainer, dataset, folder, display)
        summary = {
            "metric": trainer.task.metric,
            "higher_is_better": trainer.task.higher_is_better,
            "best_epoch": best.epoch,
            "val": best.val,
            "test": best.test,
            "epochs": records[-1]["epoch"],
            "graph": dataset.name,
            "nodes": dataset.num_nodes,
            "edges": dataset.num_edges,
            "strategy": planned.config.parallel.strategy,
            "ranks": job.ranks,
            "backend": backend.name,
            "step_seconds": statistics.median(record["step_seconds"] for record in records),
            "peak_memory_bytes": int(max(job.from_each(memory.bytes())[0])),
            "bytes_sent": records[-1]["bytes_sent"],
            "predicted": planned.predicted,
        }
        if folder is not None:
            folder.save_summary(summary)
        display.close()
        display.say(
            f"best epoch {best.epoch}: {trainer.task.metric} val {score(best.val)}, test {score(best.test)} | "
            f"{summary['step_seconds']:.3f} s/step | saved in {config.output}"
        )
    return summary


def _run_epochs(
    trainer: Trainer, dataset: data.Dataset, folder: RunFolder | None, display: Display
) -> tuple[Best, list[dict[str, Any]]]:
    settings, job = trainer.config.train, trainer.job
    balancer = Balancer(trainer, dataset) if trainer.config.parallel.rebalance else None
    best, records = Best(), []
    for epoch in range(1, settings.epochs + 1):
        step, costs = timed(job, partial(trainer.step, epoch))
        record: dict[str, Any] = {
            "epoch": epoch,
            "loss": step.loss.item(),
            "grad_norm": step.grad_norm.item(),
            "step_seconds": max(costs.seconds),
            "bytes_sent": int(sum(costs.bytes_sent)),
        }
        if not math.isfinite(record["grad_norm"]):
            raise UserError(
                f"the gradient is not finite in epoch {epoch}: lower train.lr, or check the features"
            )
        if epoch % settings.eval_every == 0 or epoch == settings.epochs:
            record |= trainer.evaluate()
            if best.is_beaten_by(record["val"], trainer.task.higher_is_better):
                best = Best(epoch, record["val"], record["test"])
                if folder is not None:
                    folder.save_best(trainer.model, epoch, dataset.fingerprint)
        records.append(record)
        if folder is not None:
            folder.log(record)
        display.epoch(record, settings.epochs)
        if "val" in record and settings.patience is not None and epoch - best.epoch >= settings.patience:
            display.say(f"stopping early: no better validation score since epoch {best.epoch}")
            break
        if balancer is not None and balancer.observe(costs, settings.epochs - epoch):
            display.say(f"rebalanced: the ranks now hold {trainer.data.partition.counts} nodes")
    return best, records


def _undefined_metrics(trainer: Trainer, dataset: data.Dataset) -> list[str]:
    found = []
    for name in ("val", "test"):
        labels = torch.from_numpy(dataset.labels[getattr(dataset, name)])
        if not len(labels):
            found.append(f"the {name} split is empty, so it has no score")
        elif skipped := [dataset.targets[target] for target in trainer.task.undefined(labels)]:
            found.append(
                f"{trainer.task.metric} skips {', '.join(skipped)}: only one class in the {name} split"
            )
    return found
