"""The task `link`: the model embeds every node, and a decoder scores pairs of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from gtscale.config import Config
from gtscale.data import Dataset
from gtscale.data.messages import plural
from gtscale.errors import UserError
from gtscale.models.link_decoder import LinkDecoder, attach_decoder
from gtscale.parallel.shard import Shard
from gtscale.registry.metrics import hits_cutoff
from gtscale.runtime.job import Job
from gtscale.train.tasks.base import Targets, Task
from gtscale.train.tasks.link.evaluation import HeldOutLinks, Scorer
from gtscale.train.tasks.link.negatives import NegativeSampler
from gtscale.train.tasks.link.pairs import directed_links, own_sources, pair_ids, unscored_links
from gtscale.train.tasks.link.ranking import RankingCard
from gtscale.train.tasks.link.scoring import score_pairs
from gtscale.train.tasks.link.supervision import choose_links, hide_links
from gtscale.train.tasks.user_functions import call_loss, call_metric

_USUAL_CUTOFFS = 1, 3, 10, 20, 50, 100


@dataclass(frozen=True, kw_only=True)
class TrainingLinks(Targets):
    """One rank's share of the training links. `draw` leaves only those of one step, and adds their negatives."""

    links: Tensor  # [2, links]; a symmetric one in both directions
    ids: Tensor  # their `pair_ids`
    sampler: NegativeSampler
    negatives: Tensor | None = None  # [links, negatives], as targets for each link's source


@dataclass(frozen=True, kw_only=True)
class EvaluationLinks(Targets):
    """One rank's share of the validation or test links."""

    links: HeldOutLinks


class Link(Task):
    """Whether two nodes are linked, learned with binary cross-entropy against drawn negatives, and scored by MRR.

    `losses`, `scores` and `columns` have a row for each pair, where those of other tasks have one for each node.
    See `Task` for the arguments.
    """

    metric = "mrr"
    draws_targets = True
    decoder: LinkDecoder

    def __init__(self, dataset: Dataset, device: torch.device) -> None:
        super().__init__(dataset, device)
        assert dataset.links is not None
        self.links = dataset.links

    def configure(self, config: Config) -> None:
        if config.model.label_input or config.train.class_weight is not None:
            key = "model.label_input" if config.model.label_input else "train.class_weight"
            raise UserError(f"{key} is about the labels of nodes, but data.task is link. Leave it out.")
        self._config = config
        cutoffs = sorted({*_USUAL_CUTOFFS, hits_cutoff(config.train.metric) or 1})
        self.standard_metrics = ("mrr", *(f"hits@{cutoff}" for cutoff in cutoffs), "roc_auc")

    @classmethod
    def output_width(cls, config: Config, dataset: Dataset) -> int:
        if config.model.precomputes:  # Whatever builds a model asks for its width first.
            raise UserError(
                f"model.conv is {config.model.conv}, which aggregates over the whole graph before training, so a step "
                "could not hide the links that it scores. Choose another layer, such as hgt."
            )
        return config.model.link_width

    def add_head(self, model: nn.Module) -> None:
        self.decoder = attach_decoder(model, self._config.model, not self.links.symmetric, self._config.train.seed)

    def state(self) -> dict[str, Any]:
        return {"directed": not self.links.symmetric}

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, labels, reduction="none")

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def compute_metric(self, predictions: Tensor, labels: Tensor) -> float | None:
        return RankingCard.against_shared(predictions[labels == 1], predictions[labels == 0]).measure(self.metric)

    def columns(self, scores: Tensor) -> dict[str, Any]:
        return {"score": scores.numpy()}

    @staticmethod
    def require_examples(dataset: Dataset) -> None:
        assert dataset.links is not None
        if not (dataset.links.train[0] != dataset.links.train[1]).any():
            raise UserError(
                f"{dataset.name} has no training link between two nodes. Give more edges, or hold out fewer."
            )

    def check_labels(self) -> None:
        share, links = self._config.train.link_share, self.links.train.shape[1]
        if share * links < 0.5:
            raise UserError(
                f"train.link_share is {share:g} of {plural(links, 'training link')}, so most steps would score none. "
                "Raise it."
            )

    def warnings(self, split: str) -> list[str]:
        if not getattr(self.links, split).size:
            return [f"the {split} split is empty, so it has no score"]
        given = getattr(self.links, f"{split}_negatives")
        negatives = self._config.train.eval_negatives if given is None else given.shape[-1]
        if split == "val" and (hits_cutoff(self.metric) or 0) >= negatives:
            return [f"{self.metric} is nearly always 1, as a link is ranked against only {negatives:,} negatives"]
        return []

    def loss_nodes(self) -> NDArray[np.bool_]:
        return np.ones(self.dataset.num_nodes, bool)

    def targets(self, split: str, nodes: NDArray[np.int64], job: Job) -> Targets:
        no_nodes = torch.empty(0, dtype=torch.int64, device=self.device), torch.empty(0, 0, device=self.device), None
        if split != "train":
            held_out = HeldOutLinks(self.links, split, self.known_links(), self._config.train.eval_negatives, job)
            return EvaluationLinks(*no_nodes, held_out.counts, links=held_out)
        sources = own_sources(self.links, job)
        links, known = (
            directed_links(splits, self.links.symmetric, 0, sources).to(self.device)
            for splits in ([self.links.train], unscored_links(self.dataset, self._config.data))
        )
        # Avoiding the held-out links too would tell the model which they are.
        sampler = NegativeSampler(torch.cat([links, known], 1), sources, self.links.target_nodes)
        links = links[:, (links[0] != links[1]) & (sampler.choices(links[0]) > 0)]
        counts = job.all_gather_counts(links.shape[1])
        return TrainingLinks(*no_nodes, counts, links=links, ids=pair_ids(links), sampler=sampler)

    def known_links(self) -> Iterator[NDArray[np.int64]]:
        """Yield every link that the data gave, as `[2, links]`."""
        yield from (self.links.train, self.links.val, self.links.test)
        yield from unscored_links(self.dataset, self._config.data)

    def draw(self, targets: Targets, part: Shard, key: Tensor) -> tuple[Targets, Shard]:
        assert isinstance(targets, TrainingLinks)
        train = self._config.train
        links = choose_links(targets.links, targets.ids, self.links.symmetric, train.link_share, key)
        negatives = targets.sampler.draw(links, train.negatives, key)
        return replace(targets, links=links, negatives=negatives), hide_links(part, self.dataset, train.link_share, key)

    def loss(self, forward: Callable[[Tensor | None], Tensor], targets: Targets, part: Shard) -> Tensor:
        assert isinstance(targets, TrainingLinks) and targets.negatives is not None
        sources, linked = targets.links
        logits = self.scorer(forward(None), part)(sources, torch.cat([linked[:, None], targets.negatives], 1))
        labels = torch.zeros_like(logits)
        labels[:, 0] = 1
        logits, labels = logits.view(-1, 1), labels.view(-1, 1)
        if self.user_loss is None:
            return part.mean(self.losses(logits, labels))
        return part.mean(call_loss(self.user_loss, "binary", logits, labels, self.scores))

    def scorer(self, outputs: Tensor, part: Shard) -> Scorer:
        """Return the function that gives the logits of pairs, given the model's `outputs` on this rank's shard."""
        return partial(score_pairs, self.decoder, outputs, part=part)

    def assess(self, outputs: Tensor, targets: Targets, job: Job) -> RankingCard:
        assert isinstance(targets, EvaluationLinks) and targets.part is not None
        return targets.links.scorecard(self.scorer(outputs, targets.part))

    def evaluate(self, outputs: Tensor, targets: Targets, job: Job) -> float | None:
        assert isinstance(targets, EvaluationLinks) and targets.part is not None
        if not sum(targets.counts):
            return None
        score = self.scorer(outputs, targets.part)
        if self.user_metric is None:
            return targets.links.scorecard(score, self.metric == "roc_auc").measure(self.metric)
        positives, negatives = targets.links.logits(score)
        labels = torch.cat([torch.ones_like(positives), torch.zeros_like(negatives)])[:, None]
        scores = self.scores(torch.cat([positives, negatives]).double())[:, None]
        return job.all_gather(call_metric(self.user_metric, "binary", scores, labels))[0][0]
