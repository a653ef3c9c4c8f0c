"""The metrics of link prediction, as OGB's evaluator defines them (Hu et al., arXiv 2005.00687)."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from gtscale.registry.metrics import hits_cutoff
from gtscale.runs.diagnostics import Diagnostics, Ranking
from gtscale.train.tasks.scorecards import Scorecard


def count_in_rows(positives: Tensor, negatives: Tensor) -> Tensor:
    """Return `[links, 2]`: how many of its own `[links, k]` negatives score above each link, and how many not below."""
    return torch.stack([(negatives > positives[:, None]).sum(1), (negatives >= positives[:, None]).sum(1)], 1)


def count_in_sorted(scores: Tensor, others: Tensor) -> Tensor:
    """Return `[scores, 2]`: how many of the sorted `others` are above each score, and how many are not below it."""
    return len(others) - torch.stack([torch.searchsorted(others, scores, right=right) for right in (True, False)], 1)


@dataclass(frozen=True)
class RankingCard(Scorecard):
    """Where each link of a split ranks among its negatives."""

    counts: Tensor  # [links, 2]: the negatives that score above the link, and those that do not score below it
    negatives: int  # that each link is ranked against
    shared: bool  # whether they are the same for all links
    roc_auc: float | None  # of all links against all negatives, if it was asked for

    @classmethod
    def against_shared(cls, positives: Tensor, negatives: Tensor) -> Self:
        """Rank the `[links]` scores against the same `[negatives]` scores."""
        counts = count_in_sorted(positives, negatives.sort().values)
        return cls(counts, len(negatives), True, 1 - counts.double().mean().item() / len(negatives))

    @property
    def ranks(self) -> Tensor:
        """Each link's rank, from 1. A tie counts half."""
        return 1 + self.counts.double().mean(1)

    def hits(self, cutoff: int) -> float:
        """Return Hits@K. Against shared negatives, OGB counts a tie with the K-th of them as a miss."""
        ranks = 1 + self.counts[:, 1] if self.shared else self.ranks
        return (ranks <= cutoff).double().mean().item()

    def measure(self, metric: str) -> float | None:
        if self.counts.isnan().any():  # The scores were not finite.
            return torch.nan
        if cutoff := hits_cutoff(metric):
            return self.hits(cutoff)
        return self.roc_auc if metric == "roc_auc" else self.ranks.reciprocal().mean().item()

    def baseline(self) -> Self:
        """Return the scorecard of random scores, under which every rank is equally likely."""
        return replace(self, counts=torch.arange(self.negatives + 1)[:, None].expand(-1, 2), roc_auc=0.5)

    def diagnostics(self, split: str) -> Diagnostics:
        steps = (digit * 10**power for power in range(len(str(self.negatives))) for digit in range(1, 10))
        cutoffs = [*(step for step in steps if step < self.negatives), self.negatives]
        hits = [self.hits(cutoff) for cutoff in cutoffs]
        ranking = Ranking(negatives=self.negatives, shared=self.shared, cutoffs=cutoffs, hits=hits)
        return Diagnostics(split=split, nodes=len(self.counts), ranking=ranking)
