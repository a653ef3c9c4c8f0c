"""The training loop: the steps, evaluations and checkpoints of a run's epochs."""

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from statistics import fmean, median
from typing import Any

import torch

from gtscale.errors import UserError
from gtscale.kernels.cuda.autotuner import untuned
from gtscale.kernels.dispatch import backend_for
from gtscale.parallel.replicas import sync_parameters
from gtscale.runs.checkpoint import Best, Checkpoint, Tensors, snapshot, strip_prefix
from gtscale.runs.folder import RunFolder
from gtscale.runs.records import EpochRecord, Summary
from gtscale.runtime.memory import PeakMemory
from gtscale.runtime.signals import Stopped
from gtscale.train.assessment import assess
from gtscale.train.batches import BatchSource, LoadBatch
from gtscale.train.callbacks import Callback
from gtscale.train.console import Console
from gtscale.train.gradient_checks import OutlierDetector, advice_on_diverging, explain_non_finite
from gtscale.train.kernel_tuning import record_tuning
from gtscale.train.launch_monitor import LaunchMonitor
from gtscale.train.race import Race
from gtscale.train.rebalance import Balancer
from gtscale.train.timing import StepCosts, mean_costs, timed
from gtscale.train.trainer import NotFinite, Step, Trainer


class TrainingLoop:
    """Runs the epochs that follow the checkpoint `start`, whose weights `trainer` already holds.

    Every rank must make the same calls. Only the main rank has a `folder`, and only it keeps the best weights.
    """

    def __init__(
        self, trainer: Trainer, start: Checkpoint, folder: RunFolder | None, console: Console, memory: PeakMemory
    ) -> None:
        self.trainer, self.state, self.job = trainer, start.state, trainer.job
        self._folder, self._console, self._memory = folder, console, memory
        self._best_weights = {} if folder is None else strip_prefix(start.tensors, "best/")
        self._outliers, self._bytes_sent = OutlierDetector(), 0
        # By strategy, and by whether the steps were on clusters.
        self._step_seconds: dict[tuple[str, bool], array[float]] = defaultdict(lambda: array("d"))
        self._race = None if self.state.race is None else Race(trainer, self.state, console, self._save_checkpoint)

    def run(self, source: BatchSource, callbacks: Sequence[Callback]) -> None:
        """Train until the last epoch or an early stop, which `finish` then saves. A signal raises `Stopped`."""
        trainer, state, console, settings = self.trainer, self.state, self._console, self.trainer.config.train
        race, balancer, launches = self._race, None, LaunchMonitor(trainer, console)
        if race is not None:
            race.start()
        self.job.loop_state.training_began = True
        for epoch in range(state.epoch + 1, settings.epochs + 1):
            self.job.loop_state.epoch = epoch
            record, costs, stop_signal = self._train_epoch(epoch, source)
            if epoch % settings.eval_every == 0 or epoch == settings.epochs:
                self._evaluate(record)
            state.epoch = epoch
            for callback in callbacks:
                callback(record)
            console.epoch(record, settings.epochs)
            if race is not None and race.is_running:
                race.observe(record)

            if epoch == settings.epochs:
                return
            if record.is_evaluated and state.out_of_patience(settings.patience):
                console.info(f"stopping early: no better validation score since epoch {state.best.epoch}")
                if record.is_on_clusters and settings.whole_graph_epochs:
                    console.warn("train.patience has ended the run before its train.whole_graph_epochs")
                return
            if stop_signal and race is not None:
                race.end_trial()
            if stop_signal or epoch % settings.checkpoint_every == 0:
                self._save_checkpoint()
            if stop_signal:
                self.job.barrier()  # When one rank exits, a launcher kills the rest. So the save comes first.
                raise Stopped(stop_signal, f"after epoch {epoch}, which is saved: the same command resumes")

            if race is not None and race.is_running:  # Shards are balanced and steps captured only in the kept layout.
                if race.advance():
                    self._outliers = OutlierDetector()
                continue
            if trainer.config.parallel.rebalance and not trainer.config.model.precomputes:
                balancer = balancer or Balancer(trainer)
                if balancer.observe(costs, record.steps * (settings.epochs - epoch)):
                    console.info(f"rebalanced: the ranks now hold {trainer.data.partition.counts} nodes")
                    self._outliers = OutlierDetector()
            if source.is_static:
                launches.observe(costs, settings.epochs - epoch)

    def finish(self, predicted: dict[str, Any] | None) -> Summary:
        """Save the last checkpoint and the summary, and leave the best weights in the model.

        `predicted` is what the planner expected of its choice.
        """
        trainer, state, race = self.trainer, self.state, self._race
        strategy = trainer.config.parallel.strategy
        if race is not None:
            race.end_trial()
        peaks = self.job.all_gather_counts(self._memory.bytes())
        last = None if self._folder is None else trainer.tensors()
        self._load_best_weights()
        assessment = assess(trainer, state.best)
        state.diagnostics = assessment.diagnostics
        state.summary = Summary(
            metric=trainer.task.metric,
            higher_is_better=trainer.task.higher_is_better,
            best_epoch=state.best.epoch,
            val=state.best.val,
            test=state.best.test,
            epochs=state.epoch,
            graph=trainer.dataset.name,
            nodes=trainer.dataset.num_nodes,
            edges=trainer.dataset.num_edges,
            strategy=strategy,
            ranks=self.job.world_size,
            backend=backend_for(self.job.device, torch.float32).name,
            step_seconds=median(self._step_seconds[strategy, True] or self._step_seconds[strategy, False]),
            peak_memory_bytes=max(peaks),
            rank_peak_memory_bytes=peaks,
            bytes_sent=self._bytes_sent,
            cuda_graph=trainer.is_captured,
            predicted=predicted if race is None else race.current.predicted,
            race=None if race is None else race.result(),
            scores=assessment.scores,
            baseline=assessment.baseline,
            positive_class=assessment.positive_class,
            threshold=assessment.threshold,
            warnings=assessment.warnings,
            clusters=trainer.config.train.clusters if trainer.config.train.cluster_epochs else None,
        )
        self._save_checkpoint(last)
        if self._folder is not None:
            self._folder.save_results(state)
        return state.summary

    def _train_epoch(self, epoch: int, source: BatchSource) -> tuple[EpochRecord, StepCosts, int]:
        """Return the epoch's record, the costs of its mean step, and the signal that any rank has had, or 0."""
        batches = source.batches(self.trainer.data, epoch)
        on_clusters = epoch <= self.trainer.config.train.cluster_epochs
        with untuned() if on_clusters else nullcontext():  # A graph that serves one step cannot repay a search.
            steps, edges, step_costs = zip(*(self._step(epoch, load) for load in batches), strict=True)
        costs = mean_costs(step_costs)
        norms, (_, peaks, signals) = costs.extras[0], step_costs[-1].extras
        strategy, seconds = self.trainer.config.parallel.strategy, max(costs.seconds)
        self._step_seconds[strategy, on_clusters].append(seconds)
        self._bytes_sent = int(sum(costs.bytes_sent))
        record = EpochRecord(
            epoch=epoch,
            loss=fmean(step.loss.item() for step in steps),
            grad_norm=fmean(step.grad_norm.item() for step in steps),
            step_seconds=seconds,
            bytes_sent=self._bytes_sent,
            peak_memory_bytes=int(max(peaks)),
            strategy=strategy,
            rank_grad_norms=[float(f"{norm:.7g}") for norm in norms],
            rank_seconds=costs.phases(),
        )
        if on_clusters:
            record.steps, record.edge_share = len(steps), sum(edges) / max(1, self.trainer.dataset.num_edges)
        if self.job.is_main and (outliers := self._outliers.observe(norms)):
            record.outliers = list(outliers)
            jumps = (f"{norms[rank]:.3g} on rank {rank} (usually {usual:.3g})" for rank, usual in outliers.items())
            self._console.warn(f"in epoch {epoch} the gradient norm jumped to {', '.join(jumps)}")
        return record, costs, int(max(signals))

    def _step(self, epoch: int, load: LoadBatch) -> tuple[Step, int, StepCosts]:
        """Load a batch and take a step on it, and return the step, the batch's number of edges, and the costs of both.

        The costs' `extras` are each rank's gradient norm, peak memory and stop signal.
        """

        def load_and_step() -> Step:
            self.trainer.batch = load()
            return self.trainer.step(epoch)

        step, costs = timed(
            self.job,
            load_and_step,
            lambda step: (step.own_grad_norm.item(), self._memory.bytes(), self.job.loop_state.stop_signal),
        )
        if not math.isfinite(step.grad_norm.item()):
            raise UserError(explain_non_finite(self.trainer, epoch, costs.extras[0]))
        if not math.isfinite(step.loss.item()):
            advice = advice_on_diverging(self.trainer.config)
            raise UserError(f"The loss is not finite in epoch {epoch}, so that epoch is not saved. {advice}")
        edges = self.trainer.step_data.part.total_edges
        self.trainer.drop_batch()
        return step, edges, costs

    def _evaluate(self, record: EpochRecord) -> None:
        """Add the scores to `record`, and keep the weights if they are the best so far."""
        state = self.state
        try:
            scores = self.trainer.evaluate()
        except NotFinite as error:
            best = f"The best weights remain those of epoch {state.best.epoch}. " if state.best.epoch else ""
            advice = advice_on_diverging(self.trainer.config)
            raise UserError(f"{error} So epoch {record.epoch} has no score. {best}{advice}") from None
        record.val, record.test, state.evaluated = scores["val"], scores["test"], record.epoch
        if state.best.is_beaten_by(record.val, self.trainer.task.higher_is_better):
            state.best = Best(epoch=record.epoch, val=record.val, test=record.test, task=self.trainer.task.state())
            if self._folder is not None:
                self._best_weights = snapshot(self.trainer.model.state_dict())
                self._folder.save_best(self._best_weights, state)

    def _load_best_weights(self) -> None:
        if self.state.best.epoch != self.state.epoch:
            if self._folder is not None:
                self.trainer.model.load_state_dict(self._best_weights)
            sync_parameters(self.trainer.model, self.trainer.data.part)

    def _save_checkpoint(self, tensors: Tensors | None = None) -> None:
        """Save the trainer's present tensors, or else those given."""
        record_tuning(self.state, self.job)
        if self._folder is not None:
            best = {f"best/{name}": x for name, x in self._best_weights.items()}
            self._folder.save_checkpoint(Checkpoint(self.state, (tensors or self.trainer.tensors()) | best))
