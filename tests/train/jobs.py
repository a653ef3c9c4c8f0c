"""Small training jobs, with ranks as threads."""

import torch

from gtscale import data
from gtscale.agp.plan import Plan
from gtscale.config import ParallelConfig, load_config
from gtscale.runs.checkpoint import Entrant
from gtscale.runtime.collectives import connect
from gtscale.runtime.job import Job
from gtscale.train.trainer import Trainer, build_model
from tests.ranks import run_ranks

CPU = torch.device("cpu")
SMALL = ["data.name=synthetic", "data.synthetic.nodes=200", "data.synthetic.degree=8", "data.synthetic.skew=0.5"]
MODEL = ["model.hidden=16", "model.heads=4", "model.layers=2", "parallel.strategy=single"]


def config_of(*overrides, source=SMALL):
    return load_config(None, [*source, *MODEL, *overrides])


def entrant(strategy, seconds, **settings):
    """A candidate for a race, whose step is predicted to take `seconds`."""
    parallel = ParallelConfig(strategy=strategy, **settings)
    predicted = {"step_seconds": seconds, "peak_memory_bytes": 1, "overrides": Plan(2, parallel).overrides}
    predicted["memory_bytes"] = {"activations": 1}
    planned = parallel.model_dump(include={"strategy", "partition", "send_inputs", "recompute"})
    return Entrant(settings=planned, predicted=predicted, capacity=1e15)


def on_trainers(config, ranks, function, dataset=None):
    """The results of `function(trainer)` on each rank. All start from the weights of one rank alone."""
    dataset = dataset or data.load(config.data)
    weights = build_model(config, dataset).state_dict()

    def rank_main(group):
        trainer = Trainer(config, dataset, Job(connect(group, CPU), CPU))
        trainer.model.load_state_dict(weights)  # Threads share torch's generator, so their own draws are mixed up.
        return function(trainer)

    return run_ranks(ranks, rank_main)


def ten_epochs(trainer):
    steps = [trainer.step(epoch) for epoch in range(1, 11)]
    return [step.loss.item() for step in steps], [step.grad_norm.item() for step in steps], trainer.evaluate()
