"""Small graphs in each published layout, and ways to look at a `Dataset`."""

import gzip
import pickle
import zipfile
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

from gtscale.config import DataConfig
from gtscale.data import load
from gtscale.errors import UserError

OGB_SPLITS = {"arxiv": "time", "products": "sales_ranking", "proteins": "species", "papers100M": "time"}


def dataset(**keys):
    """Load a graph. No test can reach a real site: a download needs a mirror of the test's own."""
    return load(DataConfig(**{"download": "mirror" in keys, **keys}))


def refusal(**keys):
    with pytest.raises(UserError) as caught:
        dataset(**keys)
    return str(caught.value)


def edge_list(data):
    """Sorted (source, target) pairs of node numbers."""
    targets = np.repeat(np.arange(data.num_nodes), np.diff(data.offsets))
    return sorted(zip(data.sources.tolist(), targets.tolist(), strict=True))


def named_edges(data):
    ids = data.ids().to_pylist()
    return sorted((ids[source], ids[target]) for source, target in edge_list(data))


def typed_edges(data):
    """For each relation, its sorted (source, target) pairs of ids. Each end must be of the relation's type."""
    ids, types = data.ids().to_pylist(), data.types
    targets = np.repeat(np.arange(data.num_nodes), np.diff(data.offsets))
    found = {relation: [] for relation in types.relations}
    for source, target, position in zip(data.sources.tolist(), targets.tolist(), types.edge_relations, strict=True):
        relation = types.relations[position]
        assert (source in types.nodes_of(relation[0]), target in types.nodes_of(relation[2])) == (True, True)
        found[relation].append((ids[source], ids[target]))
    return {relation: sorted(pairs) for relation, pairs in found.items()}


def dense(features):
    return features.toarray() if sparse.issparse(features) else features


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def write_npz(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(path, **arrays)
    return path


def write_zip(path, folder, inside=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for file in filter(Path.is_file, folder.rglob("*")):
            archive.write(file, Path(inside) / file.relative_to(folder))
    return path


def write_csv_gz(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    values = np.asarray(values)
    with gzip.open(path, "wt") as file:
        np.savetxt(file, values, "%d" if values.dtype.kind == "i" else "%.9g", ",")


def write_ogb(root, kind="arxiv", nodes=60, edges=None, outputs=4, seed=0):
    """Write `<root>/ogbn_<kind>` so that `ogb` itself reads it, and return the folder and what it holds.

    `edges` is `[E, 2]`; by default there are random ones, with no loop and no pair joined twice.
    """
    random, folder = np.random.default_rng(seed), Path(root) / f"ogbn_{kind}"
    if edges is None:
        pairs = np.transpose(np.triu_indices(nodes, 1))
        edges = random.permuted(pairs[random.choice(len(pairs), 4 * nodes, replace=False)], axis=1)
    edges, raw = np.asarray(edges), folder / "raw"
    written = SimpleNamespace(folder=folder, edges=edges, features=None, edge_features=None)
    if kind == "proteins":
        written.edge_features = random.random((len(edges), 8), np.float32)
        written.labels = random.integers(2, size=(nodes, outputs))
    else:
        written.features = random.standard_normal((nodes, 5), np.float32)
        written.labels = random.permutation(np.arange(nodes) % outputs)[:, None]
    order = random.permutation(nodes)
    *parts, spare = np.split(order, [nodes // 2, nodes * 7 // 10, nodes * 9 // 10])
    written.split = dict(zip(("train", "valid", "test"), parts, strict=True))

    write(folder / "RELEASE_v1.txt", "")
    (folder / "processed").mkdir(exist_ok=True)
    for part, members in written.split.items():
        write_csv_gz(folder / "split" / OGB_SPLITS[kind] / f"{part}.csv.gz", members)
    if kind == "papers100M":
        written.labels = written.labels.astype(np.float32)
        written.labels[spare] = np.nan
        counts = {"num_nodes_list": [nodes], "num_edges_list": [len(edges)]}
        write_npz(raw / "data.npz", edge_index=edges.T.copy(), node_feat=written.features, **counts)
        write_npz(raw / "node-label.npz", node_label=written.labels)
        return written
    files = {
        "edge": edges,
        "num-node-list": [nodes],
        "num-edge-list": [len(edges)],
        "node-label": written.labels,
        "node-feat": written.features,
        "edge-feat": written.edge_features,
        "node_species" if kind == "proteins" else "node_year": np.zeros(nodes, int),
    }
    for name, values in files.items():
        if values is not None:
            write_csv_gz(raw / f"{name}.csv.gz", values)
    return written


def write_reddit(folder, edges, nodes=6):
    features = np.arange(nodes * 3.0).reshape(nodes, 3)
    kinds = np.arange(nodes) % 3 + 1
    write_npz(folder / "reddit_data.npz", feature=features, label=np.arange(nodes) // 2, node_types=kinds)
    matrix = sparse.coo_matrix((np.ones(len(edges)), np.transpose(edges)), shape=(nodes, nodes))
    sparse.save_npz(folder / "reddit_graph.npz", matrix)
    return folder


def write_planetoid(folder, edges, name="tiny"):
    """Six nodes, of which the last two are test nodes, stored in reverse."""
    x, y = sparse.csr_matrix(np.eye(6, dtype=np.float32)), np.eye(3, dtype=np.int32)[np.arange(6) % 3]
    graph = defaultdict(list, {node: [b for a, b in edges if a == node] for node in range(6)})
    parts = {"x": x[:2], "y": y[:2], "allx": x[:4], "ally": y[:4], "tx": x[[5, 4]], "ty": y[[5, 4]]}
    for part, value in (parts | {"graph": graph}).items():
        write(folder / f"ind.{name}.{part}", pickle.dumps(value, protocol=4))
    write(folder / f"ind.{name}.test.index", "5\n4\n")
    return folder
