"""A checkpoint keeps the settings that the CUDA kernels were tuned to."""

import torch

from gtscale.kernels.cuda import CudaBackend
from gtscale.kernels.dispatch import backend_for
from gtscale.runs.checkpoint import State
from gtscale.runtime.job import Job


def record_tuning(state: State, job: Job) -> None:
    """Put all ranks' tuned CUDA settings into `state`. Every rank must call it.

    The settings change how sums round, so a run that is to resume bit for bit must keep them.
    """
    backend = backend_for(job.device, torch.float32)
    tuner = backend.tuner if isinstance(backend, CudaBackend) else None
    records = job.all_gather_json({} if tuner is None else tuner.record())
    state.cuda_tuning = records if any(records) else []


def restore_tuning(state: State, job: Job) -> None:
    """Give this rank's kernels their earlier settings, unless another number of ranks has given it another shard."""
    backend = backend_for(job.device, torch.float32)
    if isinstance(backend, CudaBackend) and backend.tuner is not None:
        backend.tuner.restore(state.cuda_tuning[job.rank] if len(state.cuda_tuning) == job.world_size else {})
