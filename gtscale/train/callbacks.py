"""The hooks that receive each epoch's record: metrics.jsonl, TensorBoard and a trace from torch.profiler."""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import torch

from gtscale.config import Config
from gtscale.errors import UserError, explain_os_errors
from gtscale.runs.folder import RunFolder
from gtscale.runs.records import EpochRecord
from gtscale.runtime.job import Job

WARM_UP_EPOCHS, TRACED_EPOCHS = 2, 3
Callback = Callable[[EpochRecord], None]
# Its block begins before the first epoch of a launch, and ends after the summary is saved or the launch has failed.
Observer = Callable[[], AbstractContextManager[Callback]]


@contextmanager
def open_callbacks(config: Config, job: Job, folder: RunFolder | None, epochs_done: int) -> Iterator[list[Callback]]:
    """Yield this rank's callbacks for the remaining epochs. Only the main rank has a `folder`."""
    assert config.output is not None
    callbacks: list[Callback] = []
    with ExitStack() as stack:
        if folder is not None:
            callbacks.append(folder.log)
            if config.train.tensorboard:
                callbacks.append(stack.enter_context(_tensorboard(folder, epochs_done + 1)))
        if config.train.trace:
            callbacks.append(stack.enter_context(_trace(config.output, job, config.train.epochs - epochs_done)))
        yield callbacks


@contextmanager
def _tensorboard(folder: RunFolder, first_epoch: int) -> Iterator[Callback]:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise UserError("train.tensorboard needs a package that is missing. Run `pip install tensorboard`.") from None

    def log(record: EpochRecord) -> None:
        scalars = record.model_dump(include={"loss", "val", "test", "grad_norm", "step_seconds", "peak_memory_bytes"})
        scalars |= {f"seconds/{phase}": fmean(ranks) for phase, ranks in record.rank_seconds}
        scalars |= {f"grad_norm/rank_{rank}": norm for rank, norm in enumerate(record.rank_grad_norms)}
        with folder.writing():
            for name, value in scalars.items():
                if value is not None:
                    writer.add_scalar(name, value, record.epoch)

    # purge_step hides the epochs that an earlier attempt logged and then lost.
    with folder.writing():
        writer = SummaryWriter(str(folder.path / "tensorboard"), purge_step=first_epoch)
    try:
        yield log
    finally:
        with folder.writing():
            writer.close()


@contextmanager
def _trace(folder: Path, job: Job, epochs_left: int) -> Iterator[Callback]:
    """Profile a few epochs. Every rank writes a file for Perfetto or chrome://tracing."""
    path = folder / "trace" / f"rank-{job.rank}.json"
    with explain_os_errors("write", "Set train.trace=false.", path):
        path.parent.mkdir(parents=True, exist_ok=True)
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(
        activities=[kinds.CPU, kinds.CUDA] if job.device.type == "cuda" else [kinds.CPU],
        schedule=torch.profiler.schedule(
            wait=0, warmup=min(WARM_UP_EPOCHS, epochs_left - 1), active=TRACED_EPOCHS, repeat=1
        ),
        on_trace_ready=lambda done: _export(done, path),
        record_shapes=True,
    ) as profiler:
        yield lambda _: profiler.step()


def _export(profiler: torch.profiler.profile, path: Path) -> None:
    try:
        # When a write fails, torch raises nothing, and leaves a cut file under this name or another.
        with TemporaryDirectory(".partial", ".", path.parent) as scratch:
            profiler.export_chrome_trace(str(partial := Path(scratch, path.name)))
            json.loads(partial.read_text(errors="replace"), strict=False)
            partial.replace(path)
    except (OSError, ValueError) as error:
        warnings.warn(f"{path} could not be written, perhaps because the disk is full ({error})", stacklevel=1)
