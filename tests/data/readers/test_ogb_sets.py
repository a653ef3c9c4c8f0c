"""OGB's typed and link sets, in small folders that the `ogb` package itself reads."""

import gzip
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from gtscale.data.readers.torch_file import load_arrays
from gtscale.errors import UserError
from tests.data.helpers import dataset, dense, edge_list, refusal, typed_edges, write, write_csv_gz, write_ogb

pytestmark = pytest.mark.usefixtures("small_chunks")

LINK_SPLITS = {"ppa": "throughput", "collab": "time", "ddi": "target", "citation2": "time"}
PAIRS = np.random.default_rng(0).permutation(np.transpose(np.triu_indices(30, 1)))


@pytest.fixture(autouse=True)
def offline_ogb(monkeypatch):
    monkeypatch.setitem(sys.modules, "outdated", None)  # Or importing ogb asks the network for its version.


def write_table(path, text):
    write(path, gzip.compress(text.encode()))


def write_mag(root):
    random, folder, sizes = np.random.default_rng(0), root / "ogbn_mag", {"paper": 20, "author": 31, "institution": 2}
    raw, split = folder / "raw", folder / "split" / "time"
    relations = [("paper", "cites", "paper"), ("author", "writes", "paper"), ("author", "works_at", "institution")]
    write(folder / "RELEASE_v2.txt", "")
    (folder / "processed").mkdir()
    write_table(raw / "num-node-dict.csv.gz", "paper,author,institution\n20,31,2\n")
    write_table(raw / "triplet-type-list.csv.gz", "".join(",".join(relation) + "\n" for relation in relations))
    for path in (raw / "nodetype-has-label.csv.gz", split / "nodetype-has-split.csv.gz"):
        write_table(path, "paper,author,institution\nTrue,False,False\n")
    for k, relation in enumerate(relations):
        edges = random.integers([sizes[relation[0]], sizes[relation[2]]], size=(50, 2))
        for name, values in {"edge": edges, "num-edge-list": [50], "edge_reltype": [k] * 50}.items():
            write_csv_gz(raw / "relations" / "___".join(relation) / f"{name}.csv.gz", values)
    write_csv_gz(raw / "node-feat/paper/node-feat.csv.gz", random.standard_normal((20, 4), np.float32))
    write_csv_gz(raw / "node-feat/paper/node_year.csv.gz", [2019] * 20)
    write_csv_gz(raw / "node-label/paper/node-label.csv.gz", np.arange(20) % 3)
    for part, members in zip(("train", "valid", "test"), np.split(random.permutation(20), [10, 14]), strict=True):
        write_csv_gz(split / "paper" / f"{part}.csv.gz", members)
    return folder


def test_the_layout_of_ogbn_mag_reads_as_ogb_reads_it(tmp_path):
    from ogb.nodeproppred import NodePropPredDataset

    folder = write_mag(tmp_path)
    data, theirs = dataset(name="ogbn-mag", root=tmp_path), NodePropPredDataset("ogbn-mag", tmp_path)
    (graph, labels), types = theirs[0], data.types
    assert dict(zip(types.node_types, np.diff(types.node_bounds), strict=True)) == graph["num_nodes_dict"]
    assert types.relations == list(graph["edge_index_dict"])
    assert typed_edges(data) == {x: sorted(map(tuple, ends.T.tolist())) for x, ends in graph["edge_index_dict"].items()}
    papers = types.nodes_of(types.labelled_type)
    np.testing.assert_array_equal(dense(data.features)[papers, -5:-1], graph["node_feat_dict"]["paper"])
    np.testing.assert_array_equal(data.labels[papers], labels["paper"])
    for mask, members in zip((data.train, data.val, data.test), theirs.get_idx_split().values(), strict=True):
        assert (np.flatnonzero(mask) - papers.start).tolist() == sorted(members["paper"])
    assert dataset(path=folder).fingerprint == data.fingerprint

    write_csv_gz(folder / "raw/relations/author___works_at___institution/edge.csv.gz", [[0, 2]] * 50)
    assert "edge.csv.gz, row 1: there is no node 2" in refusal(path=folder)


def write_link_set(root, kind, **options):
    """Write `<root>/ogbl_<kind>`. In collab, a validation link repeats a training link."""
    folder = write_ogb(root, nodes=30, edges=PAIRS[:60]).folder.rename(root / f"ogbl_{kind}")
    for path in [*folder.glob("split/*/*"), folder / "raw/node-label.csv.gz"]:
        path.unlink()
    for name in ("edge_weight", "edge_year"):
        write_csv_gz(folder / "raw" / f"{name}.csv.gz", [1] * 60)
    (split := folder / "split" / LINK_SPLITS[kind]).mkdir(exist_ok=True)
    parts = {"train": PAIRS[:60], "valid": PAIRS[59 if kind == "collab" else 60 : 66], "test": PAIRS[66:75]}
    for k, (part, links) in enumerate(parts.items()):
        arrays = {"edge": links, "edge_neg": PAIRS[100 * k : 100 * k + 2 * len(links)]}
        if kind == "citation2":
            others = np.random.default_rng(k).integers(30, size=(len(links), 7))
            arrays = {"source_node": links[:, 0], "target_node": links[:, 1], "target_node_neg": others}
        arrays = {key: value for key, value in arrays.items() if part != "train" or not key.endswith("_neg")}
        arrays |= {"year": np.full(len(links), 2017 + k)} if kind == "collab" else {}
        torch.save(arrays, split / f"{part}.pt", **options)
    return folder


@pytest.mark.parametrize("kind", LINK_SPLITS)
def test_link_sets_read_as_ogb_reads_them(tmp_path, monkeypatch, kind):
    from ogb.linkproppred import LinkPropPredDataset

    write_link_set(tmp_path, kind, _use_new_zipfile_serialization=kind == "citation2")
    data, theirs = dataset(name=f"ogbl-{kind}", root=tmp_path), LinkPropPredDataset(f"ogbl-{kind}", tmp_path)
    monkeypatch.setattr(torch, "load", partial(torch.load, weights_only=False))  # These files are the test's own.
    split, links = theirs.get_edge_split(), data.links
    assert (data.task, links.symmetric) == ("link", kind != "citation2")
    assert edge_list(data) == sorted(map(tuple, theirs[0]["edge_index"].T.tolist()))
    np.testing.assert_array_equal(data.features, theirs[0]["node_feat"])
    for ours, part in zip((links.train, links.val, links.test), split.values(), strict=True):
        np.testing.assert_array_equal(ours, part["edge"].T if "edge" in part else list(part.values())[:2])
    for ours, part in ((links.val_negatives, split["valid"]), (links.test_negatives, split["test"])):
        if kind == "citation2":
            np.testing.assert_array_equal(
                ours, np.broadcast_arrays(part["source_node"][:, None], part["target_node_neg"])
            )
        else:
            np.testing.assert_array_equal(ours, part["edge_neg"].T)
    assert ["share 1 link" in warning for warning in data.warnings if "seem to run" not in warning] == [True] * (
        kind == "collab"
    )


@pytest.mark.parametrize("is_zip", [False, True])
@pytest.mark.parametrize("protocol", [2, 4])
def test_arrays_and_tensors_are_read_as_torch_saved_them(tmp_path, is_zip, protocol):
    base = torch.arange(24).reshape(4, 6)
    saved = {"view": base[1:, ::2].T, "whole": base, "floats": base.float(), "none": np.zeros((0, 2), int)}
    saved |= {"fortran": np.asfortranarray(base.numpy()), "big": np.arange(5, dtype=">i4")}
    torch.save({"valid": saved}, tmp_path / "x.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    found = load_arrays(tmp_path / "x.pt")["valid"]
    assert {key: x.tolist() for key, x in found.items()} == {key: x.tolist() for key, x in saved.items()}


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("is_zip", [False, True])
def test_a_pickle_that_would_run_code_is_refused(tmp_path, is_zip):
    folder, mark = write_link_set(tmp_path, "ddi"), tmp_path / "ran"
    content = {"edge": PAIRS[60:66], "edge_neg": MakesAFile(mark)}
    torch.save(content, folder / "split/target/valid.pt", _use_new_zipfile_serialization=is_zip)
    message = refusal(path=folder)
    assert ("valid.pt is not a plain dict of arrays" in message, "is not allowed" in message) == (True, True)
    assert not mark.exists()
    pickle.loads(pickle.dumps(content))
    assert mark.exists()


def test_odd_splits_are_refused_by_file(tmp_path):
    folder = write_link_set(tmp_path, "ddi")
    path = folder / "split/target/test.pt"
    for content, message in [
        ({"edge": np.array([[0, 30]])}, "there is no node 30"),
        ({"edge": np.arange(6).reshape(2, 3)}, "does not hold the test links"),
        ({"edge": np.array([None, 1])}, "holds object values"),
    ]:
        torch.save(content, path)
        assert message in refusal(path=folder)
    with pytest.raises(UserError, match=r"test\.pt is not a plain dict"):
        load_arrays(write(path, path.read_bytes()[:50]))


def test_knowledge_graphs_are_refused_by_name_and_by_layout(tmp_path):
    for name in ("ogbl-biokg", "ogbl_wikikg2"):
        assert f"{name} is a knowledge graph" in refusal(name=name, root=tmp_path)
    assert "give its folder as data.path" in refusal(name="ogbl-vessel", root=tmp_path)
    write_csv_gz((folder := write_link_set(tmp_path, "ddi")) / "raw/edge_reltype.csv.gz", [0] * 60)
    assert "is a knowledge graph" in refusal(path=folder)
