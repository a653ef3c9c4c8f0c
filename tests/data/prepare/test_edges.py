import mmap
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gtscale.data.prepare.column_stats import ColumnStats
from gtscale.data.prepare.edges import write_edges
from gtscale.data.source import EdgeChunk
from tests.data.helpers import dataset, edge_list, named_edges, write, write_npz


@settings(max_examples=40)
@given(st.integers(1, 30), st.integers(0, 200), st.booleans(), st.booleans(), st.integers(0, 2), st.integers(0))
def test_any_edges_match_plain_python(tmp_path_factory, small_chunks, nodes, count, undirected, hub, width, seed):
    random = np.random.default_rng(seed)
    edges, features = random.integers(nodes, size=(count, 2)), random.random((count, width), np.float32)
    if hub:  # One row longer than a chunk.
        edges[: count * 3 // 4, 1] = 0
    path = write_npz(tmp_path_factory.mktemp("g") / "g.npz", edges=edges, edge_attr=features, num_nodes=nodes)
    data = dataset(path=path, undirected=undirected)

    by_pair = defaultdict(list)
    for (source, target), row in zip(edges.tolist(), features, strict=True):
        for pair in {(target, source), (source, target)} if undirected else [(target, source)]:
            by_pair[pair].append(row)
    if undirected:
        by_pair = {pair: [np.mean(rows, axis=0)] for pair, rows in by_pair.items()}
    expected = [(pair, row) for pair in sorted(by_pair) for row in by_pair[pair]]

    assert (data.offsets.dtype, data.sources.dtype) == (np.int64, np.int32)
    targets = np.repeat(np.arange(nodes), np.diff(data.offsets))
    assert list(zip(targets, data.sources, strict=True)) == [pair for pair, _ in expected]
    if width:
        rows = np.reshape([row for _, row in expected], (-1, width))
        np.testing.assert_allclose(data.edge_features, rows, rtol=1e-5)
    else:
        assert data.edge_features is None
    assert data.report.duplicates == count - len(set(map(tuple, edges.tolist())))
    assert data.report.self_loops == sum(a == b for (a, b), _ in expected)
    assert data.report.isolated == nodes - len(np.unique(edges))


def test_many_runs_are_merged_from_one_file_without_maps(tmp_path, small_chunks, monkeypatch):
    edges, scratch = np.random.default_rng(0).integers(500, size=(40, 2, 32)), tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.delattr(mmap, "mmap")
    chunks = (EdgeChunk(sources, targets, None) for sources, targets in edges)
    write_edges(chunks, 500, ColumnStats(0, False, "edge", ""), False, tmp_path, scratch)
    sources, targets = edges[:, 0].ravel(), edges[:, 1].ravel()
    assert np.load(tmp_path / "sources.npy").tolist() == sources[np.lexsort((sources, targets))].tolist()
    assert len(list(scratch.iterdir())) == 1


def test_doubled_loops_follow_one_rule_with_counts(tmp_path):
    path = write(tmp_path / "e.csv", "source,target\na,a\na,b\na,b\nb,a\n")
    merged, kept = dataset(path=path, undirected=True), dataset(path=path)
    assert named_edges(merged) == [("a", "a"), ("a", "b"), ("b", "a")]
    assert "3 (undirected: 4 given, 1 duplicate merged, 0 reverse edges added; 1 self-loop)" in str(merged.report)
    assert named_edges(kept) == [("a", "a"), ("a", "b"), ("a", "b"), ("b", "a")]
    assert "4 (directed as given, 1 duplicate kept; 1 self-loop)" in str(kept.report)


def test_degrees_are_reported(tmp_path):
    data = dataset(path=write_npz(tmp_path / "g.npz", edges=[[1, 0], [2, 0], [3, 0], [1, 2]], num_nodes=5))
    assert data.report.in_degree == [0, 0, 0.8, 3]
    assert data.report.out_degree == [0, 1, 0.8, 2]
    assert (data.report.isolated, data.report.no_incoming) == (1, 3)


@pytest.mark.parametrize(
    ("edges", "undirected", "warned"),
    [([[0, 1], [1, 2]], None, True), ([[0, 1], [1, 2]], False, False), ([[0, 1], [1, 0]], None, False)],
)
def test_one_way_edges_are_pointed_out_unless_the_user_chose(tmp_path, edges, undirected, warned):
    data = dataset(path=write_npz(tmp_path / "g.npz", edges=edges), undirected=undirected)
    assert edge_list(data) == sorted(map(tuple, edges))
    assert any("data.undirected=true" in warning for warning in data.warnings) == warned
