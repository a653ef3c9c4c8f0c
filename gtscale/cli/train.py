"""The `gtscale train` command."""

from gtscale.cli.job import JobArguments, load_job
from gtscale.runtime.allocator import reuse_buffers_on_cpu


def train(words: JobArguments = None) -> None:
    """Train on the whole graph: in this process, or on every rank under torchrun."""
    config = load_job(words)
    reuse_buffers_on_cpu(config)  # It must come before the imports that load torch.

    from gtscale.api import training
    from gtscale.runtime.job import join

    with join(config) as job:
        training.train(config, job)
