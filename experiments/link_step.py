"""Measure what share of a link job's training step goes into drawing and fetching negatives.

    python -m experiments.link_step [--graph NAME] [--steps N] [OVERRIDE ...]
    torchrun --nproc-per-node 2 -m experiments.link_step parallel.strategy=gp-halo

Each part is timed alone on the step's own pairs, right after a whole step. The fetch is that of all the step's pairs,
forward and backward, so the negatives are also charged for the links' ends. "Negatives' rows" is what it takes to read
the negatives' embeddings out of the fetched table, chunk by chunk and twice, and to add their gradients back.
"""

from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from experiments.support import harness
from gtscale import data
from gtscale.config import load_config
from gtscale.models.link_decoder import pair_chunks
from gtscale.nn.dropout import make_key
from gtscale.runtime.job import join
from gtscale.train.tasks.link.scoring import fetch_distinct
from gtscale.train.tasks.link.task import TrainingLinks
from gtscale.train.trainer import Trainer


def parts_of_step(trainer: Trainer, epoch: int) -> dict[str, Callable[[], object]]:
    """Return the step, and the work in it that is to be timed alone, by name."""
    train, part, key = trainer.config.train, trainer.data.part, make_key(trainer.config.train.seed, epoch, "targets")
    targets, _ = trainer.task.draw(trainer.data.splits["train"], part, key)
    assert isinstance(targets, TrainingLinks) and targets.negatives is not None
    ids = torch.cat([targets.links.T, targets.negatives], 1)
    z = torch.randn(part.num_nodes, trainer.config.model.link_width, requires_grad=True)
    table, rows = fetch_distinct(z.detach(), ids, part)

    def fetch() -> None:
        fetched = fetch_distinct(z, ids, part)[0]
        fetched.backward(fetched.detach())

    def read_rows() -> None:
        negatives, d_table = rows[:, 2:], torch.zeros_like(table)
        for chunk in pair_chunks(*negatives.shape):
            table.index_select(0, places := negatives[chunk].flatten())
            d_table.index_add_(0, places, table.index_select(0, places))

    return {
        "whole step": partial(trainer.step, epoch),
        "drawing negatives": partial(targets.sampler.draw, targets.links, train.negatives, key),
        "fetching": fetch,
        "negatives' rows": read_rows,
    }


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--graph", choices=harness.PUBLIC_GRAPHS, default="tolokers")
    parser.add_argument("--steps", type=int, default=20, help="how many to time, after two others (default: 20)")
    parser.add_argument("overrides", nargs="*", help="changes to the default link job")
    options = parser.parse_args()
    graph = [f"data.path={harness.data_folder() / 'graphs' / options.graph}", "data.undirected=true"]
    config = load_config(None, [*graph, "data.task=link", "parallel.strategy=single", *options.overrides])
    with join(config) as job:
        trainer = Trainer(config, data.load(config.data), job)
        times: list[dict[str, float]] = []
        for epoch in range(1, options.steps + 3):
            times.append({})
            for name, work in parts_of_step(trainer, epoch).items():
                job.barrier()
                times[-1][name] = max(job.all_gather(harness.elapsed(work))[0])
        seconds = {name: median(step[name] for step in times[2:]) for name in times[0]}
        step = seconds["whole step"]
        seconds["the three together"] = sum(seconds.values()) - step
        if job.is_main:
            rows = [{"part": name, "ms": 1e3 * x, "% of the step": 100 * x / step} for name, x in seconds.items()]
            harness.report(rows, options.out / f"link-step-{job.world_size}.csv")


if __name__ == "__main__":
    main()
