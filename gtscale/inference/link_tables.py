"""The tables of a link run: the scores of given pairs, and each source's best new links."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gtscale.data.readers.tables.pairs import read_pairs
from gtscale.errors import UserError
from gtscale.parallel.across_nodes import fetch
from gtscale.train.tasks.link.pairs import directed_links
from gtscale.train.tasks.link.task import Link
from gtscale.train.trainer import Trainer

_ROUND_PAIRS = 2**20  # whose scores a rank holds at a time, unless one source has more targets there
_NO_LINK = -(2**63)  # the sort key of a pair that must not be proposed


class LinkTables:
    """Yields the columns `source`, `target` and `score` in chunks, on every rank. Each must make the same calls.

    Args:
        trainer: It holds the run's best model.
        embeddings: The model's outputs on this rank.
    """

    def __init__(self, trainer: Trainer, embeddings: Tensor) -> None:
        assert isinstance(trainer.task, Link)
        self._trainer, self._task, self._embeddings = trainer, trainer.task, embeddings
        self._job, self._part, self._ids = trainer.job, trainer.data.part, trainer.dataset.ids()

    def of_pairs(self, path: Path) -> Iterator[dict[str, Any]]:
        """Score the pairs of a table in its order. Only the main rank reads the file."""
        job, score = self._job, self._task.scorer(self._embeddings, self._part)
        batches = read_pairs(path, self._trainer.dataset, self._trainer.config.data)
        rounds = (x[:, start : start + _ROUND_PAIRS] for x in batches for start in range(0, x.shape[1], _ROUND_PAIRS))
        yield self._columns(torch.empty(2, 0, dtype=torch.int64), torch.empty(0))  # A table may have no rows.
        while True:
            with job.raising_together():
                batch = next(rounds, np.empty(0)) if job.is_main else np.empty(0)
            if not (content := job.broadcast(batch.astype(np.int64).tobytes())):
                return
            pairs = torch.tensor(np.frombuffer(content, np.int64).reshape(2, -1), device=job.device)
            shares = pairs.tensor_split(job.world_size, 1)
            with torch.no_grad():
                logits = score(shares[job.rank][0], shares[job.rank][1, :, None])[:, 0]
            yield self._columns(pairs, job.collectives.concatenate(logits, [share.shape[1] for share in shares]))

    def top_k(self, k: int) -> Iterator[dict[str, Any]]:
        """Yield each source's `k` best targets, best first, but for itself and those that any split links it to.

        Each rank holds an equal range of the targets, and scores every source against it.
        """
        job, links = self._job, self._task.links
        size = -(-len(links.target_nodes) // job.world_size)
        own = links.target_nodes[job.rank * size : (job.rank + 1) * size]
        targets = torch.arange(own.start, own.stop, device=job.device)
        table = fetch(self._embeddings, targets, self._part)
        known = directed_links(self._task.known_links(), links.symmetric, 1, own).to(job.device)
        step = max(1, _ROUND_PAIRS // size)
        for start in range(links.source_nodes.start, links.source_nodes.stop, step):
            stop = min(start + step, links.source_nodes.stop)
            sources = torch.arange(start, stop, device=job.device)
            with torch.no_grad():
                logits = self._task.decoder.all_pairs(fetch(self._embeddings, sources, self._part), table)
            keys = _sort_keys(logits, targets).masked_fill_(sources[:, None] == targets, _NO_LINK)
            first, last = torch.searchsorted(known[0], known.new_tensor([start, stop])).tolist()
            keys[known[0, first:last] - start, known[1, first:last] - own.start] = _NO_LINK
            best = keys.topk(min(k, len(own))).values.T
            best = job.collectives.concatenate(best, job.all_gather_counts(len(best))).T
            best = best.topk(min(k, best.shape[1])).values
            rows, places = (best != _NO_LINK).nonzero().T
            logits, found = _from_sort_keys(best[rows, places])
            yield self._columns(torch.stack([sources[rows], found]), logits)

    def _columns(self, pairs: Tensor, logits: Tensor) -> dict[str, Any]:
        if logits.isnan().any():
            raise UserError("The decoder's scores are not finite. The run diverged, so train with a lower train.lr.")
        sources, targets = (self._ids.take(nodes.cpu().numpy()) for nodes in pairs)
        return {"source": sources, "target": targets} | self._task.columns(self._task.scores(logits.double()).cpu())


def _sort_keys(logits: Tensor, targets: Tensor) -> Tensor:
    """Pack each fp32 logit and its target into an integer that sorts as the logit does.

    Among equal logits the first target is the greatest, so any number of ranks breaks ties alike.
    """
    return _flip_negatives(logits.view(torch.int32)).long().bitwise_left_shift_(32).bitwise_or_(0xFFFFFFFF - targets)


def _from_sort_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    return _flip_negatives((keys >> 32).int()).view(torch.float32), 0xFFFFFFFF - (keys & 0xFFFFFFFF)


def _flip_negatives(bits: Tensor) -> Tensor:
    """Map the bits of floats to integers in the same order, or back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
