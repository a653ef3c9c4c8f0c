"""Every model of the zoo computes what PyG computes, on any number of ranks, or is refused by name."""

from dataclasses import replace

import pytest
import torch

import gtscale
from gtscale.errors import UserError
from gtscale.nn import convert
from tests.pyg.zoo import across_nodes, layers
from tests.pyg.zoo.harness import GRAPH, NODES

ZOO = layers.MODELS | across_nodes.MODELS
EXACT = [name for name, entry in ZOO.items() if entry.refused is None]
UNEVEN = [2] + [0, 3] * (NODES // 2)  # Rank 1 has no node, and rank 2 has one.
pytestmark = pytest.mark.filterwarnings("ignore:no fused kernel")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Even a rank's share of this small graph then has several chunks."""
    monkeypatch.setattr("gtscale.pyg.layers.chunked_layers._chunk_size", lambda work, device: 64)


@pytest.mark.parametrize("name", EXACT)
def test_it_matches_pyg_on_one_rank_and_on_three(name):
    entry = ZOO[name]
    expected, model = entry.step(entry.build()), convert(entry.build())
    entry.warm_up(model)
    for result in (entry.step(model, gtscale.shard(GRAPH)), *entry.on_ranks(model, 3, ["gp-halo"])):
        entry.assert_same(result, expected)


@pytest.mark.parametrize("name", EXACT)
def test_every_strategy_matches_one_rank_with_dropout_on(name):
    entry = ZOO[name]
    model = convert(entry.build(dropout=0.3))
    entry.warm_up(model)
    expected = entry.step(model, gtscale.shard(GRAPH))
    strategies = ["gp-ag", "gp-a2a", "gp-halo", "gp-2d"]
    if name in across_nodes.MODELS.keys() - across_nodes.ON_EVERY_STRATEGY:
        strategies = ["gp-2d"]
    for result in entry.on_ranks(model, 4, strategies, partition=UNEVEN, head_groups=2):
        entry.assert_same(result, expected)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("name", EXACT)
def test_on_a_gpu_it_matches_pyg_on_the_cpu(name):
    entry = replace(ZOO[name], dtype=torch.float32)  # The CUDA kernels take no fp64.
    found = entry.step(convert(entry.build()).to("cuda"), gtscale.shard(GRAPH, device="cuda"))
    entry.assert_same(found, entry.step(entry.build()))


@pytest.mark.parametrize("name", sorted(ZOO.keys() - EXACT))
def test_it_is_refused_by_name(name):
    entry = ZOO[name]
    entry.step(entry.build())  # PyG itself runs it.
    with pytest.raises(UserError, match=entry.refused):
        entry.on_ranks(convert(entry.build()), 3, ["gp-halo"])
