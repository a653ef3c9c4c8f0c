"""`gtscale train`."""

from gtscale.cli.job import Words, load_job


def train(words: Words = None) -> None:
    """Train on the whole graph: in this process, or on every rank under torchrun."""
    settings = load_job(words)

    from gtscale.train import loop
    from gtscale.train.job import join

    with join(settings) as job:
        loop.train(settings, job)
