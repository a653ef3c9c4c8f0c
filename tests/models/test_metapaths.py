"""SeHGNN's inputs against dense products in fp64."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

from gtscale import data
from gtscale.config import load_config
from tests.graphs import assert_near
from tests.train.jobs import on_trainers
from tests.typed_graphs import COUNTS, FOLDS, METADATA, write_job

IS_TRAIN = torch.tensor([fold == "train" for fold in FOLDS])


def inputs_of(job, ranks=1, words="parallel.strategy=single", change=lambda dataset: dataset):
    """Return every paper's input for each metapath, and the dataset."""
    config = load_config(job, ["model.conv=sehgnn", *words.split()])
    dataset = change(data.load(config.data))

    def gather(trainer):
        papers = trainer.data.part.node_set("paper")
        return dict(zip(trainer.model.paths, map(papers.gather, trainer.data.features.blocks), strict=True))

    return on_trainers(config, ranks, gather, dataset)[0], dataset


def mean_matrix(relation, dataset):
    types = dataset.types
    targets = np.repeat(np.arange(dataset.num_nodes), np.diff(dataset.offsets))
    own = types.edge_relations == types.relations.index(relation)
    counts = np.zeros((dataset.num_nodes, dataset.num_nodes))
    np.add.at(counts, (targets[own], dataset.sources[own]), 1)
    counts = counts[types.nodes_of(relation[2])][:, types.nodes_of(relation[0])]
    return counts / counts.sum(1, keepdims=True).clip(min=1)


def by_definition(path, dataset):
    types, matrix = dataset.types, np.eye(COUNTS[path.source])
    for step in path.steps:
        matrix = mean_matrix(step, dataset) @ matrix
    nodes, place = types.nodes_of(path.source), types.node_types.index(path.source)
    if path.of_labels:
        np.fill_diagonal(matrix, 0)
        labels = np.c_[np.eye(3)[dataset.labels[nodes, 0].astype(int)], np.ones(len(nodes))]
        return matrix @ (labels * dataset.train[nodes, None])
    features = csr_array(dataset.features).toarray()[nodes].astype(np.float64)
    own = features[:, types.feature_bounds[place] : types.feature_bounds[place + 1]]
    return matrix @ np.c_[own, features[:, types.feature_bounds[-1] :]]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("metapaths"))


def sparse(dataset):
    return replace(dataset, features=csr_array(dataset.features))


@pytest.mark.parametrize(
    ("ranks", "words", "change"),
    [
        (1, "parallel.strategy=single model.feature_hops=3 data.encodings.degree=true", sparse),
        (3, "parallel.strategy=gp-halo parallel.wire=bf16", lambda dataset: dataset),
        (4, "parallel.strategy=gp-2d parallel.head_groups=2", lambda dataset: dataset),
    ],
)
def test_the_inputs_are_the_means_along_each_metapath(job, ranks, words, change):
    found, dataset = inputs_of(job, ranks, words, change)
    for path, block in found.items():
        assert_near(block, torch.from_numpy(by_definition(path, dataset)), 1e-6, str(path))


def test_by_default_they_are_all_metapaths_of_up_to_two_hops(job):
    paths, relations = inputs_of(job)[0], METADATA[1]
    last = [(r,) for r in relations if r[2] == "paper"]
    chains = {*last, *((first, r) for (r,) in last for first in relations if first[2] == r[0])}
    assert {path.steps for path in paths if not path.of_labels} == {(), *chains}
    assert {path.steps for path in paths if path.of_labels} == {x for x in chains if x[0][0] == "paper"}
    assert not any(path.of_labels for path in inputs_of(job, words="parallel.strategy=single model.label_hops=0")[0])


def test_validation_and_test_labels_change_no_input(job, tmp_path):
    changed, dataset = inputs_of(write_job(tmp_path, lambda labels: torch.where(IS_TRAIN, labels, (labels + 1) % 3)))
    original, first = inputs_of(job)
    assert (dataset.labels != first.labels)[dataset.val | dataset.test].all()
    assert all(torch.equal(changed[path], original[path]) for path in original)


def test_a_nodes_own_label_reaches_its_neighbours_and_not_itself(job, tmp_path):
    """The first paper cites itself, and it reads itself back through its authors and its venue."""
    changed, _ = inputs_of(write_job(tmp_path, lambda labels: torch.cat([(labels[:1] + 1) % 3, labels[1:]])))
    original, _ = inputs_of(job)
    differences = torch.cat([changed[path] - original[path] for path in original], 1).abs()
    assert differences[0].max() < 1e-6 and differences[1:].max() > 0.1
