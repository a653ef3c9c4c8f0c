"""Decides from the first steps of a run whether to replay the step as a CUDA graph."""

import os
import statistics

import torch

from gtscale.agp.workload import SHORTEST_CAPTURED_RUN
from gtscale.errors import UserError
from gtscale.kernels.dispatch import backend_for
from gtscale.models.graph_model import GraphModel
from gtscale.models.inputs import HostFeatures
from gtscale.runtime.collectives import backend_of
from gtscale.runtime.job import Job
from gtscale.train.console import Console
from gtscale.train.cuda_graph import CaptureError
from gtscale.train.timing import StepCosts
from gtscale.train.trainer import Trainer
from gtscale.units import time_text

WINDOW = 3  # steps whose median is taken, after one that builds what the kernels keep or uploads the graph
LAUNCH_BOUND = 0.8  # If the host is launching for this share of a step, the GPU is taken to be waiting for it.
MIN_GAIN = 0.05  # of a step; a graph that saves less is not worth its memory
MIN_EPOCHS_LEFT = SHORTEST_CAPTURED_RUN - WINDOW - 1  # A capture costs a few steps.


class LaunchMonitor:
    """Captures the trainer's step if launching it takes about as long as running it, and keeps the graph if it helps.

    It calls no collective, and says what it found and did.
    """

    def __init__(self, trainer: Trainer, console: Console) -> None:
        self._trainer, self._console, self._allowed = trainer, console, _is_allowed()
        self._steps: list[StepCosts] = []
        self._eager_seconds: float | None = None  # of a step before the capture
        self._has_decided = not _queues_work(trainer.job)

    def observe(self, costs: StepCosts, epochs_left: int) -> None:
        """Note the costs of a step, and decide once a window of steps is full."""
        if self._has_decided:
            return
        self._steps.append(costs)
        if len(self._steps) <= WINDOW:
            return
        launching = statistics.median(step.launching for step in self._steps[1:])
        seconds = statistics.median(step.seconds[self._trainer.job.rank] for step in self._steps[1:])
        self._steps.clear()
        self._has_decided = True
        if self._eager_seconds is not None:
            self._keep_if_faster(self._eager_seconds, seconds)
        elif launching >= LAUNCH_BOUND * seconds and self._capture(launching, seconds, epochs_left):
            self._eager_seconds, self._has_decided = seconds, False

    def _capture(self, launching: float, seconds: float, epochs_left: int) -> bool:
        finding = f"launching takes {time_text(launching)} of a step's {time_text(seconds)}"
        if reason := self._obstacle(epochs_left):
            self._console.info(f"{finding}, but the step is not captured as a CUDA graph: {reason}")
            return False
        try:
            self._trainer.capture()
        except CaptureError as error:
            self._console.warn(
                f"{finding}, but capturing it as a CUDA graph failed, so it goes on without "
                f"(GTSCALE_CUDA_GRAPH=0 skips the attempt): {error}"
            )
            return False
        self._console.info(f"{finding}, so the step is captured as a CUDA graph (GTSCALE_CUDA_GRAPH=0 turns this off)")
        return True

    def _keep_if_faster(self, eager: float, replayed: float) -> None:
        finding = f"a step takes {time_text(replayed)} as a CUDA graph and {time_text(eager)} without"
        if replayed <= (1 - MIN_GAIN) * eager:
            self._console.info(finding)
        else:
            self._trainer.release_capture()
            self._console.info(f"{finding}, so the graph is dropped")

    def _obstacle(self, epochs_left: int) -> str | None:
        """Return why the step must not be captured, if it must not. The planner foresees it in `can_be_captured`."""
        trainer, device = self._trainer, self._trainer.job.device
        if not self._allowed:
            return "GTSCALE_CUDA_GRAPH is 0"
        if trainer.job.world_size > 1:
            return "the job has several ranks, and one rank alone may be faster"
        if not isinstance(trainer.model, GraphModel):
            return "a model of your own may run Python that a replay would skip"
        if trainer.task.user_loss is not None:
            return "a loss of your own may run Python that a replay would skip"
        if trainer.task.draws_targets:
            return "each step draws other targets, whose number varies"
        if trainer.config.train.prioritises_edges:
            return "train.edge_priority waits for the device to count the edges between classes"
        if epochs_left < MIN_EPOCHS_LEFT:
            return f"fewer than {MIN_EPOCHS_LEFT} epochs are left"
        if trainer.config.train.trace:
            return "train.trace records the launches"
        if isinstance(trainer.data.features, HostFeatures) and trainer.data.features.rest:
            return "its features come from the host"
        if backend_for(device, torch.float32).name == "reference":
            return "the reference backend waits for the device"
        # A graph keeps the step's tensors in a pool of its own, which evaluations cannot use.
        if torch.cuda.mem_get_info(device)[0] < torch.cuda.max_memory_allocated(device):
            return "the GPU has no room for a second set of activations"
        return None


def _is_allowed() -> bool:
    choice = os.environ.get("GTSCALE_CUDA_GRAPH") or "auto"
    if choice not in ("auto", "0"):
        raise UserError(f"GTSCALE_CUDA_GRAPH must be 'auto' or '0', not {choice!r}. Correct it, or unset it.")
    return choice == "auto"


def _queues_work(job: Job) -> bool:
    """Tell whether the host can run ahead of the device. Gloo makes it wait at every transfer."""
    group = job.collectives.group
    return job.device.type != "cpu" and (group is None or backend_of(group, job.device).name() == "nccl")
