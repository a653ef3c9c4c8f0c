"""`data.encodings`, against PyG's transforms and dense NumPy."""

import itertools

import numpy as np
import pytest
import torch
from scipy import sparse
from torch_geometric.data import Data
from torch_geometric.transforms import AddLaplacianEigenvectorPE, AddRandomWalkPE
from torch_geometric.utils import to_undirected

from gtscale.data import arrays
from gtscale.data.prepare import encodings, laplacian, random_walk
from tests.commands import QUICK, TINY
from tests.data.helpers import dataset, dense, refusal, write_npz

ALL = {"degree": True, "random_walk": 4, "laplacian": 3}


def random_edges(nodes, count):
    return np.random.default_rng(0).integers(nodes, size=(count, 2))


def ring(nodes, first=0):
    return [(first + node, first + (node + 1) % nodes) for node in range(nodes)]


# By name, the number of nodes and the edges. Most repeat an eigenvalue, some more often than the block has room for.
GRAPHS = {
    "random, with loops, repeats and isolated nodes": (90, random_edges(80, 300)),
    "ring": (60, ring(60)),
    "grid": (64, [(a, b) for a, b in itertools.combinations(range(64), 2) if b - a == 8 or (b - a == 1 and b % 8)]),
    "star": (50, [(0, leaf) for leaf in range(1, 50)]),
    "spider": (61, [(0, 1 + leg) for leg in range(30)] + [(1 + leg, 31 + leg) for leg in range(30)]),
    "clique": (30, list(itertools.combinations(range(30), 2))),
    "pairs": (60, [(node, node + 1) for node in range(0, 60, 2)]),
    "equal components": (140, [edge for first in range(0, 140, 7) for edge in ring(7, first)]),
    "tiny": (5, ring(5)),
}


@pytest.fixture
def encode(tmp_path):
    """Prepare a graph with one feature in a store of its own, and return the further columns."""
    stores = itertools.count()

    def prepare(nodes, edges, **wanted):
        path = write_npz(tmp_path / "g.npz", edges=edges, x=np.ones((nodes, 1)))
        return dense(dataset(path=path, encodings=wanted, store=tmp_path / str(next(stores))).features)[:, 1:]

    return prepare


def counted(nodes, edges):
    matrix = np.zeros((nodes, nodes))
    np.add.at(matrix, tuple(np.transpose(edges)), 1)
    return matrix


def walk_powers(nodes, edges, steps):
    matrix = counted(nodes, edges)
    return [np.linalg.matrix_power(matrix / matrix.sum(1, keepdims=True).clip(1), k + 1) for k in range(steps)]


@pytest.mark.parametrize("name", GRAPHS)
def test_degrees_and_random_walks_match_dense_powers(encode, small_chunks, name):
    nodes, edges = GRAPHS[name]
    found, matrix = encode(nodes, edges, degree=True, random_walk=5), counted(nodes, edges)
    expected = [np.log1p(matrix.sum(0)), np.log1p(matrix.sum(1)), *map(np.diag, walk_powers(nodes, edges, 5))]
    np.testing.assert_allclose(found, np.transpose(expected), atol=1e-6)


@pytest.mark.parametrize("steps", [1, 16])
def test_random_walks_on_a_directed_graph_match_pyg(encode, steps):
    edges = np.unique(random_edges(300, 1500), axis=0)
    theirs = AddRandomWalkPE(steps)(Data(edge_index=torch.from_numpy(edges.T), num_nodes=300)).random_walk_pe
    np.testing.assert_allclose(encode(300, edges, random_walk=steps), theirs, atol=1e-6)


@pytest.mark.parametrize("steps", [1, 4])
def test_random_walks_on_an_undirected_graph_match_dense_powers(tmp_path, steps):
    edges = np.random.default_rng(0).integers(20, size=(50, 2))
    path = write_npz(tmp_path / "g.npz", edges=np.vstack([edges, [3, 3]]), x=np.ones((20, 1)))
    matrix = np.zeros((20, 20))
    matrix[*edges.T] = matrix[*edges.T[::-1]] = matrix[3, 3] = 1
    walk = matrix / matrix.sum(1, keepdims=True).clip(1)
    expected = np.stack([np.linalg.matrix_power(walk, step + 1).diagonal() for step in range(steps)], axis=1)
    found = dataset(path=path, undirected=True, encodings={"random_walk": steps}).features[:, 1:]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_estimated_random_walks_say_so_and_have_the_stated_error(tmp_path, monkeypatch):
    monkeypatch.setattr(random_walk, "EXACT_WORK", 0)
    edges = random_edges(400, 800)
    edges = np.concatenate((edges, edges[:, ::-1]))
    data = dataset(path=write_npz(tmp_path / "g.npz", edges=edges, x=np.ones((400, 1))), encodings={"random_walk": 6})
    assert "6 estimated random walk" in str(data.report) and "estimated from 256" in data.warnings[0]
    for step, power in enumerate(walk_powers(400, edges, 6)):
        error = np.sqrt(np.mean((data.features[:, 1 + step] - power.diagonal()) ** 2))
        stated = np.sqrt(((power**2).sum(1) - power.diagonal() ** 2).mean() / 256)
        assert 0.5 * stated < error < 1.2 * stated if step else error < 1e-7


def test_estimated_random_walks_are_as_good_at_hubs(encode, monkeypatch):
    monkeypatch.setattr(random_walk, "EXACT_WORK", 0)
    spokes = [(leaf % 8, leaf) for leaf in range(8, 808)]
    found = encode(808, spokes + [edge[::-1] for edge in spokes], random_walk=3)
    np.testing.assert_allclose(found[:8], [[0, 1, 0]] * 8, atol=4 / 160)  # Four standard errors, for M = 100.


def test_standardising_does_not_magnify_the_rounding_of_equal_probabilities(tmp_path):
    edges = [(node, (node + step) % 100) for node in range(100) for step in (1, 2, 3)]
    path = write_npz(tmp_path / "g.npz", edges=edges, x=np.ones((100, 1)))
    data = dataset(path=path, undirected=True, standardize=True, encodings={"random_walk": 8})
    assert not dense(data.features).any()


def test_eigenvectors_match_pyg_up_to_sign(encode):
    edges = np.concatenate((random_edges(300, 900), ring(300)))
    graph = Data(edge_index=to_undirected(torch.from_numpy(edges.T)), num_nodes=300)
    theirs = AddLaplacianEigenvectorPE(8, is_undirected=True)(graph).laplacian_eigenvector_pe.numpy()
    ours = encode(300, edges, laplacian=8) / 300**0.5
    np.testing.assert_allclose(ours, theirs * np.sign((ours * theirs).sum(0)), atol=2e-4)  # PyG solves in fp32.


@pytest.mark.parametrize("name", GRAPHS)
def test_eigenvectors_are_the_lowest_and_do_not_follow_rounding(encode, monkeypatch, name):
    nodes, edges = GRAPHS[name]
    joined = (counted(nodes, edges) + counted(nodes, edges).T > 0) & ~np.eye(nodes, dtype=bool)
    root = np.sqrt(joined.sum(0).clip(1))
    matrix = np.diag(joined.any(0) * 1.0) - joined / root / root[:, None]
    values = np.linalg.eigvalsh(matrix)
    vectors = encode(nodes, edges, laplacian=3) / nodes**0.5
    np.testing.assert_allclose(matrix @ vectors, vectors * values[values > 1e-9][:3], atol=1e-6)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(3), atol=1e-6)

    # Another machine rounds otherwise, and its LAPACK may choose other signs.
    random = np.random.default_rng(0)

    def other_eigh(small, real=np.linalg.eigh):
        values, vectors = real(small + 1e-15 * random.standard_normal(small.shape))
        return values, vectors * random.choice([-1, 1], len(values))

    monkeypatch.setattr(np.linalg, "eigh", other_eigh)
    monkeypatch.setattr(arrays, "CHUNK", 50)
    np.testing.assert_allclose(encode(nodes, edges, laplacian=3) / nodes**0.5, vectors, atol=1e-6)


def test_the_choice_of_signs_and_bases_never_changes(encode):
    """A run's fingerprint takes it for granted."""
    np.testing.assert_allclose(encode(5, ring(5), laplacian=4)[0], [-1.0039, 0.9961, 1.3851, -0.2853], atol=1e-4)


@pytest.mark.parametrize(("edges", "found"), [([[0, 1], [1, 2]], 2), ([[0, 0]], 0), (np.zeros((0, 2), int), 0)])
def test_too_few_eigenvectors_end_in_zeros(tmp_path, edges, found):
    data = dataset(path=write_npz(tmp_path / "g.npz", edges=edges, x=np.ones((4, 1))), encodings=ALL)
    assert dense(data.features)[:, -3:].any(0).tolist() == [True] * found + [False] * (3 - found)
    assert f"only {found} eigenvalues above 0" in data.warnings[-1]


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize(("width", "share", "is_sparse"), [(3, 1, False), (20, 0.05, False), (400, 0.02, True)])
def test_the_given_features_stay_as_they_are(tmp_path, encode, small_chunks, standardize, width, share, is_sparse):
    edges, x = random_edges(30, 90), sparse.random(30, width, share, random_state=0).toarray()
    keys = {"path": write_npz(tmp_path / "given.npz", edges=edges, x=x), "standardize": standardize}
    plain, data = dataset(**keys), dataset(**keys, encodings=ALL)
    assert sparse.issparse(plain.features) == (share < 1)
    assert sparse.issparse(data.features) == data.report.sparse == is_sparse
    np.testing.assert_array_equal(dense(data.features)[:, :width], dense(plain.features))
    added = encode(30, edges, **ALL)
    expected = (added - added.mean(0)) / added.std(0) if standardize else added
    np.testing.assert_allclose(dense(data.features)[:, width:], expected, atol=1e-5)


def test_the_fingerprint_follows_the_keys_and_not_the_last_bits(tmp_path, monkeypatch):
    path = write_npz(tmp_path / "g.npz", edges=random_edges(50, 200))
    choices = [{}, {"expander": 1}, {"expander": 2}, *({"encodings": {key: 2}} for key in ("laplacian", "random_walk"))]
    assert len({dataset(path=path, **keys).fingerprint for keys in choices}) == len(choices)
    first = dataset(path=path, encodings=ALL)
    monkeypatch.setattr(laplacian, "TOLERANCE", 1e-5)
    second = dataset(path=path, encodings=ALL, store=tmp_path / "elsewhere")
    assert first.fingerprint == second.fingerprint and not np.array_equal(first.features, second.features)
    other = write_npz(tmp_path / "other.npz", edges=random_edges(50, 201))
    assert dataset(path=other, encodings=ALL).fingerprint != first.fingerprint


@pytest.mark.parametrize("array", ["features", "sources"])
def test_damage_to_what_was_added_is_found(tmp_path, array):
    keys = {"path": write_npz(tmp_path / "g.npz", edges=ring(9)), "encodings": ALL, "expander": 1}
    np.load(dataset(**keys).folder / f"{array}.npy", mmap_mode="r+").flat[-1] += 1
    assert f"{array}.npy is damaged" in refusal(**keys)


def test_work_past_a_limit_is_refused(tmp_path, monkeypatch):
    path = write_npz(tmp_path / "g.npz", edges=ring(1000))
    monkeypatch.setattr(encodings, "MAX_WORK", 5000)
    for key in ("random_walk", "laplacian"):
        message = refusal(path=path, encodings={key: 6})
        assert f"data.encodings.{key} is 6" in message and "at most 5." in message
    monkeypatch.setattr(laplacian, "MAX_PRODUCTS", 100)
    assert "not converged in 100 passes" in refusal(path=path, encodings={"laplacian": 5})


def test_the_commands_take_the_keys(command, tmp_path):
    job = f"{TINY} data.undirected=true data.expander=3 " + " ".join(f"data.encodings.{k}={v}" for k, v in ALL.items())
    report = command(f"gtscale prepare {job}").out
    assert "the last 9 of the features (2 degree, 4 exact random walk, 3 Laplacian)" in report
    assert "360 of the edges; each degree is 6 more than above" in report
    assert command(f"gtscale train {job} {QUICK} model.hidden=16 output=run").status == 0
    assert command("gtscale predict run --out first.csv").status == 0
    assert command("gtscale predict run --out again.csv data.store=another").status == 0
    assert (tmp_path / "again.csv").read_text() == (tmp_path / "first.csv").read_text()
