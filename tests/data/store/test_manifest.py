import json
import zlib

import numpy as np
import pytest

from gtscale.data.prepare import build
from gtscale.data.store.manifest import Manifest, StoredEdgeSet
from tests.conftest import ROOT
from tests.data.helpers import dataset, edge_list, refusal, write_npz

(RELEASED_STORE,) = (ROOT / "tests/released/v0.1.0/store").glob("*/")


@pytest.fixture
def graph(tmp_path, monkeypatch):
    """The keys of a graph that is already prepared, and must not be prepared again."""
    keys = {"path": write_npz(tmp_path / "g.npz", edges=[[0, 1], [1, 2]], x=np.ones((3, 2))), "store": tmp_path / "s"}
    dataset(**keys)
    monkeypatch.setattr(build, "build", lambda *_: pytest.fail("prepared again"))
    return keys


def edit_manifest(folder, edit):
    values = json.loads((folder / "store.json").read_text())
    del values["checksum"]
    edit(values)
    (folder / "store.json").write_text(json.dumps(values | {"checksum": zlib.crc32(json.dumps(values).encode())}))


def test_a_store_of_the_first_release_has_one_node_set_and_one_edge_set():
    manifest = Manifest.read(RELEASED_STORE)
    files = {"offsets": "offsets.npy", "sources": "sources.npy", "edge_features": "edge_features.npy"}
    assert manifest.edge_sets == {"edges": StoredEdgeSet(720, files, source="nodes", target="nodes")}
    shapes = {name: array.shape for name, array in manifest.node_sets["nodes"].open(RELEASED_STORE).items()}
    assert shapes == {"features": (120, 4), "labelled": (120,), "labels": (120, 1)}


def test_a_new_store_keeps_every_key_that_the_first_release_reads(graph):
    new, released = (json.loads((at / "store.json").read_text()) for at in (dataset(**graph).folder, RELEASED_STORE))
    assert new.keys() - released.keys() == {"node_sets", "edge_sets", "sets_version", "weight_map", "checksum"}
    assert new.keys() >= released.keys() and new["report"].keys() == released["report"].keys()
    assert (new["format"], new["arrays"]) == (released["format"], released["arrays"])


def test_arrays_are_found_through_the_manifest(graph):
    folder = dataset(**graph).folder
    (folder / "sources.npy").rename(folder / "moved.npy")
    (folder / "checksums.json").write_text((folder / "checksums.json").read_text().replace("sources", "moved"))
    edit_manifest(folder, lambda values: values["edge_sets"]["edges"]["files"].update(sources="moved.npy"))
    assert edge_list(dataset(**graph)) == [(0, 1), (1, 2)]


def test_a_later_key_is_ignored_and_a_later_version_is_refused(graph):
    folder = dataset(**graph).folder
    edit_manifest(folder, lambda values: values.update(later=1))
    assert dataset(**graph).num_edges == 2
    edit_manifest(folder, lambda values: values.update(sets_version=2))
    assert "manifest version 2" in refusal(**graph)
    assert folder.exists()
