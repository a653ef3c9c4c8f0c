"""The decoders of a link job, which score a pair of nodes from their two embeddings."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from gtscale.config import ModelConfig
from gtscale.errors import UserError
from gtscale.registry.tasks import LINK_CHUNK_PAIRS

ATTRIBUTE = "link_decoder"  # of the model, so that the decoder's weights are trained and saved with the others


class LinkDecoder(nn.Module):
    """Maps the `[..., width]` embeddings of sources and targets, which broadcast, to the `[...]` logits of links."""

    def all_pairs(self, sources: Tensor, targets: Tensor) -> Tensor:
        """Return the `[sources, targets]` logits of every pair, which it computes a chunk of pairs at a time."""
        logits = sources.new_empty(len(sources), len(targets))
        for lines, columns in pair_chunks(*logits.shape):
            logits[lines, columns] = self(sources[lines, None], targets[None, columns])
        return logits


class DotDecoder(LinkDecoder):
    """The dot product of the two embeddings."""

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        return (source * target).sum(-1)

    def all_pairs(self, sources: Tensor, targets: Tensor) -> Tensor:
        return sources @ targets.T


class MlpDecoder(LinkDecoder):
    """An MLP on the elementwise product of the two embeddings, added to their scaled dot product.

    The dot product lets similar nodes score high from the first step. The product is the same for a link and its
    reverse, so for `directed` links the MLP also reads the difference.
    """

    def __init__(self, width: int, directed: bool, seed: int = 0) -> None:
        super().__init__()
        self.directed = directed
        generator = torch.Generator().manual_seed(seed)
        self.hidden = _seeded_linear(2 * width if directed else width, width, generator)
        self.output = _seeded_linear(width, 1, generator)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        both = source * target
        features = torch.cat([both, source - target], -1) if self.directed else both
        return self.output(self.hidden(features).relu()).squeeze(-1) + both.sum(-1) / both.shape[-1] ** 0.5


def attach_decoder(model: nn.Module, config: ModelConfig, directed: bool, seed: int = 0) -> LinkDecoder:
    """Give `model` the decoder that `config` describes, unless it has such a one already, and return the decoder."""
    decoder = DotDecoder() if config.decoder == "dot" else MlpDecoder(config.link_width, directed, seed)
    present = getattr(model, ATTRIBUTE, None)
    if present is not None and not isinstance(present, LinkDecoder):
        raise UserError(f"{type(model).__name__} has an attribute {ATTRIBUTE}, where the decoder goes. Rename it.")
    if present is not None and repr(present) == repr(decoder):
        return present
    model.add_module(ATTRIBUTE, decoder.to(next((weight.device for weight in model.parameters()), None)))
    return decoder


def restore_decoder(model: nn.Module, config: ModelConfig, task_state: Mapping[str, Any]) -> None:
    """Make room in `model` for the decoder's weights, if `task_state` was saved by a link run."""
    if "directed" in task_state:
        attach_decoder(model, config, task_state["directed"])


def pair_chunks(lines: int, columns: int) -> Iterator[tuple[slice, slice]]:
    """Cut a matrix of pairs into blocks that are small enough to decode at once."""
    width = max(1, min(columns, LINK_CHUNK_PAIRS))
    height = LINK_CHUNK_PAIRS // width
    for line, column in product(range(0, lines, height), range(0, columns, width)):
        yield slice(line, line + height), slice(column, column + width)


def _seeded_linear(inputs: int, outputs: int, generator: torch.Generator) -> nn.Linear:
    """Return a linear map with torch's usual initial weights, which leaves torch's own generator as it is."""
    layer = nn.utils.skip_init(nn.Linear, inputs, outputs)
    for weight in layer.parameters():
        nn.init.uniform_(weight, -(inputs**-0.5), inputs**-0.5, generator)
    return layer
