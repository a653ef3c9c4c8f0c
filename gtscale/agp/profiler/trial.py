"""A trial takes real steps of the job's own model on samples of its shards, on the one device at hand.

No rank's peers exist, so a trial measures work and not transfers. Each sample's work is predicted too, and the ratio of
the two corrects the prediction for the whole shard.
"""

import time
from collections.abc import Sequence

import numpy as np
import torch

from gtscale.agp.calibration import Trial
from gtscale.agp.cost.replay import Replay
from gtscale.agp.cost.work import TOTAL, Scale, Work
from gtscale.agp.plan import Plan, Prediction
from gtscale.agp.profiler.hardware import local_hardware
from gtscale.agp.profiler.shard_sample import sample_shard
from gtscale.agp.profiler.timer import SHORTEST, clock, head_start
from gtscale.agp.search import Planner
from gtscale.agp.trace.lone_rank import AbsentPeers, LoneRank, chunked_as, model_of
from gtscale.agp.trace.lookup import variant_of
from gtscale.errors import UserError
from gtscale.kernels.cuda.autotuner import untuned

SECONDS = 18.0  # No round begins that would end later. The command's limit of 30 s also covers loading torch.
_MOST_PLANS, _ROUNDS, _MOST_ROUNDS = 6, 4, 15
_FIRST_GUESS_SECONDS = 0.03  # the predicted step on the sample that shows how far off the profile is
_SET_UP_SECONDS = 2e-7  # to cut, fold and transpose an edge


@untuned()
def run_trial(planner: Planner, candidates: Sequence[Prediction]) -> Trial:
    """Time one device's plan, which is the first of `candidates`, and the most promising of the others."""
    started, device = time.perf_counter(), _device(planner)
    here = local_hardware(device, 1)
    others = sorted(candidates[1:], key=lambda found: (not found.fits, found.seconds))
    models_that_fit = int(here.memory_bytes / 4 / max(candidates[0].memory["weights"], 1))  # Each plan has its own.
    chosen = [candidates[0], *others][: min(max(models_that_fit, 1), _MOST_PLANS)]

    def rank_for(found: Prediction, seconds: float, slowness: float) -> _TimedRank:
        """Set up as large a sample as suits a step of these seconds, the time to set it up, and the memory."""
        shards, compute = planner.counter.shards(found.plan), (found.whole_graph_time or found.time).compute
        longest = max(slowness * compute, _SET_UP_SECONDS * (shards.local + shards.remote).max() / 2)
        share = min(1.0, seconds / longest, here.memory_bytes / len(chosen) / 2 / found.peak_bytes)
        return _TimedRank(planner, found.plan, share, device)

    guess = rank_for(chosen[0], _FIRST_GUESS_SECONDS, 1.0)
    guess.take_step()
    slowness = sum(guess.measured[0]) / sum(guess.predicted)
    del guess
    step_seconds = max(started + SECONDS - time.perf_counter(), 1.0) / len(chosen) / (_ROUNDS + 3)
    ranks = [rank_for(found, step_seconds, slowness) for found in chosen]
    for _ in range(_MOST_ROUNDS):  # The plans take turns, so that a slow spell of the machine falls on all.
        before = time.perf_counter()
        for rank in ranks:
            rank.take_step()
        if 2 * time.perf_counter() - before > started + SECONDS:
            break
    scales = [(found.plan, rank.scale()) for found, rank in zip(chosen, ranks, strict=True)]
    return Trial(here.name, time.perf_counter() - started, scales)


class _TimedRank:
    """The first rank of a plan on a sample of its shard. Its times are pairs of sparse and dense seconds."""

    def __init__(self, planner: Planner, plan: Plan, share: float, device: torch.device) -> None:
        workload = planner.workload
        sample, smaller, shards = sample_shard(workload, plan, planner.counter.shards(plan), share)
        work = Work(Replay(workload, smaller, shards, device.type), planner.rates, planner.rates.crowding(1))
        self.predicted = work.whole_step()[TOTAL, :, 0]
        self.measured: list[tuple[float, float]] = []
        self._variant, self._peers = variant_of(workload, plan, device.type), AbsentPeers(smaller.ranks)
        self._rank = LoneRank(workload, self._variant, sample, self._peers, device, timed=True)
        self._model = model_of(workload, self._variant).to(device)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-9, fused=True)
        self._step()  # The first step derives what the graph keeps, and compiles the kernels.

    def take_step(self) -> None:
        self._peers.blocked.on = True
        head_start(self._rank.part.device)
        whole, sparse = clock(self._step, self._rank.part.device)
        self.measured.append((sparse, whole - sparse - self._peers.blocked.take()))

    def scale(self) -> Scale:
        ratios = np.maximum(np.median(self.measured, axis=0), SHORTEST) / np.maximum(self.predicted, SHORTEST)
        return Scale(*ratios.tolist())

    def _step(self) -> None:
        self._rank.prepare(self._model)
        with chunked_as(self._variant):
            self._rank.backward(self._model)
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()


def _device(planner: Planner) -> torch.device:
    """Return the device of the cluster's kind, and give a CPU as many threads as the profile's ranks had."""
    hardware = planner.cluster.hardware
    if hardware.device == "cuda" and not torch.cuda.is_available():
        raise UserError(
            f"--trial times the job on this machine, which has no GPU, and the cluster is of {hardware.name}. "
            "Run it on one of the cluster's GPUs, or leave the option out."
        )
    if hardware.threads is not None:
        torch.set_num_threads(hardware.threads)
    return torch.device(hardware.device, 0) if hardware.device == "cuda" else torch.device("cpu")
