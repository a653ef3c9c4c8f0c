"""The rules for the default settings, and the variable that overrides them."""

import pytest

from gtscale.errors import UserError
from gtscale.kernels.cuda import Tuning
from tests.kernels.cuda.emulator import H100


@pytest.mark.parametrize(
    ("nodes", "edges", "head_bytes", "edge_bytes", "heads"),
    [
        # In the first five cases, this was the fastest setting on an H100.
        pytest.param(232_965, 114_600_000, 128, 4, 2, id="Reddit"),
        pytest.param(232_965, 114_600_000, 64, 4, 4, id="Reddit in bf16"),
        pytest.param(132_534, 79_100_000, 64, 4, 4, id="proteins in bf16"),
        pytest.param(500_000, 50_000_000, 128, 4, 1, id="one head fits"),
        pytest.param(1_000_000, 100_000_000, 64, 4, 8, id="one head fits, but is only half a cache line"),
        pytest.param(132_534, 79_100_000, 128, 76, 2, id="proteins with edge features"),
        pytest.param(500_000, 50_000_000, 64, 76, 8, id="edge tensors would be read too often"),
        pytest.param(2_449_029, 123_700_000, 128, 4, 8, id="products: no head fits"),
        pytest.param(169_343, 1_166_243, 128, 4, 8, id="arxiv: rows are seldom reused"),
        pytest.param(11_758, 1_038_000, 128, 4, 8, id="tolokers: all fit"),
    ],
)
def test_heads_in_a_pass(nodes, edges, head_bytes, edge_bytes, heads):
    assert Tuning().pass_heads_for(8, head_bytes, edge_bytes, nodes, edges, H100) == heads


def test_smaller_graphs_have_smaller_hubs():
    assert [Tuning().hub_degree_for(edges, H100) for edges in (0, 10**7, 10**9)] == [128, 295, 1024]


def test_settings_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("GTSCALE_CUDA_TUNING", "hub_degree = 512, short_degree=0,")
    assert Tuning.from_environment() == Tuning(short_degree=0, hub_degree=512)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hubs=5", "settings are short_degree"),
        ("of", "Write 'off'"),
        ("pack_rows=2", "from 0 to 1"),
        ("in_flight=two", "whole numbers"),
        ("hub_degree=0", "from 1 to"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, text, message):
    monkeypatch.setenv("GTSCALE_CUDA_TUNING", text)
    with pytest.raises(UserError, match=f"GTSCALE_CUDA_TUNING.*{message}"):
        Tuning.from_environment()
