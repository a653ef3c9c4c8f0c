"""Scores the validation or test links and their negatives, a bounded round of pairs at a time."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from gtscale.data.links import Links
from gtscale.kernels.hashing import mix64
from gtscale.nn.dropout import make_key
from gtscale.registry.tasks import LINK_ROUND_PAIRS
from gtscale.runtime.job import Job
from gtscale.train.tasks.link.negatives import NegativeSampler
from gtscale.train.tasks.link.pairs import directed_links, is_among, own_sources, pair_ids
from gtscale.train.tasks.link.ranking import RankingCard, count_in_rows, count_in_sorted

Scorer = Callable[[Tensor, Tensor], Tensor]  # `score_pairs`, given only the sources and the targets


class HeldOutLinks:
    """One rank's share of the links of the split "val" or "test", and their negatives. Every rank makes every call.

    Where the data has no negatives, each link gets `drawn` of its own, which avoid the `known` links and which no seed
    changes. A link whose source is linked to every target can get none, and is left out.

    Attributes:
        counts: The number of links on each rank.
    """

    def __init__(self, links: Links, split: str, known: Iterable[np.ndarray], drawn: int, job: Job) -> None:
        self._job, self._given = job, getattr(links, f"{split}_negatives")
        self._is_shared = self._given is not None and self._given.ndim == 2
        self._negatives = drawn if self._given is None else self._given.shape[-1]
        pairs = getattr(links, split)
        if self._given is None:
            self._key, sources = make_key(split, "negatives").to(job.device), own_sources(links, job)
            taken = directed_links(known, links.symmetric, 0, sources)
            self._sampler = NegativeSampler(taken.to(job.device), sources, links.target_nodes)
            pairs = self._tensor(pairs)
            if links.symmetric:  # The end that was stored first must not always be the one that stays.
                pairs = pairs.sort(0).values
                pairs = pairs.where(mix64(pair_ids(pairs) ^ self._key) < 0, pairs.flip(0))
            pairs = pairs[:, is_among(pairs[0], sources)]
            pairs = pairs[:, pairs[0].argsort(stable=True)]  # The sampler's searches then stay in the cache.
            self._pairs = pairs[:, self._sampler.choices(pairs[0]) > 0]
        else:
            self._pairs = self._tensor(self._of_this_rank(pairs))
        self.counts = self._job.all_gather_counts(self._pairs.shape[1])

    def scorecard(self, score: Scorer, with_roc_auc: bool = True) -> RankingCard:
        """Rank all ranks' links among their negatives. The split must not be empty.

        ROC-AUC looks each negative up among all links, which takes about as long as scoring it.
        """
        own = self._score(score, self._pairs)
        positives = self._gather(own)
        if not positives.isfinite().all():
            return RankingCard(positives.new_full((1, 2), torch.nan), self._negatives, False, torch.nan)
        if self._is_shared:
            return RankingCard.against_shared(positives, self._gather(self._shared_scores(score)))
        ordered, counts, half_wins = positives.sort().values, [], own.new_zeros(1, dtype=torch.float64)
        for links, negatives in self._per_link_scores(score):
            counts.append(count_in_rows(own[links], negatives))
            if with_roc_auc:
                half_wins += count_in_sorted(negatives.flatten(), ordered).sum()
        roc_auc = self._job.collectives.all_reduce(half_wins).item() / (2 * len(positives) ** 2 * self._negatives)
        return RankingCard(self._gather(torch.cat(counts)), self._negatives, False, roc_auc if with_roc_auc else None)

    def logits(self, score: Scorer) -> tuple[Tensor, Tensor]:
        """Return the logits of all ranks' links, and of all their negatives, for a metric of the user's own."""
        if self._is_shared:
            negatives = self._shared_scores(score)
        else:
            negatives = torch.cat([logits.flatten() for _, logits in self._per_link_scores(score)])
        return self._gather(self._score(score, self._pairs)), self._gather(negatives)

    def _shared_scores(self, score: Scorer) -> Tensor:
        """Return the logits of this rank's part of the negatives that all links are ranked against."""
        return self._score(score, self._tensor(self._of_this_rank(self._given)))

    def _per_link_scores(self, score: Scorer) -> Iterator[tuple[slice, Tensor]]:
        """Yield some of this rank's links at a time, with the `[links, negatives]` logits of their own negatives."""
        for links in _rounds(max(self.counts), max(1, LINK_ROUND_PAIRS // self._negatives)):
            if self._given is None:
                pairs = self._pairs[:, links]
                yield links, score(pairs[0], self._sampler.draw(pairs, self._negatives, self._key))
            else:
                sources, targets = self._tensor(self._of_this_rank(self._given)[:, links]).flatten(1)
                yield links, score(sources, targets[:, None]).view(-1, self._negatives)

    def _score(self, score: Scorer, pairs: Tensor) -> Tensor:
        rounds = _rounds(max(self._job.all_gather_counts(pairs.shape[1])), LINK_ROUND_PAIRS)
        return torch.cat([score(pairs[0, some], pairs[1, some, None])[:, 0] for some in rounds])

    def _of_this_rank(self, pairs: np.ndarray) -> np.ndarray:
        """Return a view of this rank's share of `[2, links, ...]`."""
        return np.array_split(pairs, self._job.world_size, 1)[self._job.rank]

    def _tensor(self, pairs: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(pairs, np.int64)).to(self._job.device)

    def _gather(self, rows: Tensor) -> Tensor:
        return self._job.collectives.concatenate(rows, self._job.all_gather_counts(len(rows)))


def _rounds(total: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, total, size)]
