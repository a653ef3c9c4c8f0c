"""`model.class` under the trainer."""

import copy
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch_geometric.data import Data

from gtscale import data
from gtscale.config import load_config
from gtscale.errors import UserError
from gtscale.train import run, trainer
from gtscale.train.trainer import Trainer, build_model
from tests.graphs import assert_near
from tests.pyg import nets
from tests.pyg.conftest import SMALL, on_jobs, small
from tests.ranks import launch

NETS = "model.class=tests.pyg.nets"


def whole_graph(dataset):
    targets = np.repeat(np.arange(dataset.num_nodes), np.diff(dataset.offsets))
    x = dataset.features if isinstance(dataset.features, np.ndarray) else dataset.features.toarray()
    return torch.tensor(x), torch.tensor(np.stack([dataset.sources, targets]))


def build(config):
    return build_model(config, data.load(config.data))


@pytest.mark.parametrize("strategy", ["gp-halo", "gp-a2a"])
def test_ranks_train_as_one_with_edge_features_and_every_dropout(strategy, job, monkeypatch):
    options = f"{NETS}:Net", "data.synthetic.edge_features=2", "train.edge_dropout=0.2"
    config = small(*options, f"parallel.strategy={strategy}")
    dataset, model = data.load(config.data), build(config)
    assert model.attend.edge_dim == 2
    monkeypatch.setattr(trainer, "build_model", lambda *_, **__: copy.deepcopy(model))  # Threads share a generator.

    def losses(job):
        own = Trainer(config, dataset, job)
        return [own.step(epoch).loss.item() for epoch in range(1, 4)]

    assert on_jobs(3, losses)[0] == pytest.approx(losses(job), abs=1e-4)


def test_the_best_weights_load_into_the_pyg_class(job, tmp_path):
    config = small(f"{NETS}:Net", "model.args.hidden=4", f"output={tmp_path / 'run'}")
    summary, dataset = run.train(config, job), data.load(config.data)
    model = nets.Net(6, 3, hidden=4).eval()
    model.load_state_dict(load_file(tmp_path / "run" / "best.safetensors"))
    right = model(*whole_graph(dataset)).argmax(1).numpy() == dataset.labels[:, 0]
    assert right[dataset.test].mean() == pytest.approx(summary["test"])


def test_sparse_features_two_logits_and_a_data_argument(job, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.random((40, 30), np.float32) * (rng.random((40, 30)) < 0.05)
    arrays = {"node_features": x, "node_labels": np.arange(40) % 2, "edges": rng.integers(40, size=(90, 2))}
    np.savez(tmp_path / "graph.npz", **arrays)
    options = f"{NETS}:FromData", "model.args.classes=2", "parallel.strategy=single", "train.device=cpu"
    config = load_config(None, [f"data.path={tmp_path / 'graph.npz'}", *options])
    dataset = data.load(config.data)
    assert dataset.task == "binary" and not isinstance(dataset.features, np.ndarray)

    own, model = Trainer(config, dataset, job), nets.FromData(2).eval()
    model.load_state_dict(own.model.eval().state_dict())
    expected = model(Data(*whole_graph(dataset))).exp()[:, 1:]
    assert_near(own.task.scores(own.outputs(own.data.part)), expected)


def test_a_softmax_of_one_logit_is_refused(job):
    binary = "data.synthetic.classes=2", "data.task=binary"
    config = small(f"{NETS}:FromData", "model.args.classes=1", "parallel.strategy=single", *binary)
    with pytest.raises(UserError, match=r"softmax of one output.*out_channels=2"):
        Trainer(config, data.load(config.data), job).step(1)


@pytest.mark.parametrize("count", [1, 2])
def test_pygs_classes_can_be_named_and_unread_edge_features_are_reported(count):
    options = "model.args={hidden_channels: 8, num_layers: 2}", f"data.synthetic.edge_features={count}"
    with pytest.warns(UserWarning, match=f"does not read the graph's {count} edge features"):
        model = build(small("model.class=torch_geometric.nn:GraphSAGE", *options))
    assert (model.in_channels, model.out_channels) == (6, 3)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, which is not on the import path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    return tmp_path


def test_a_module_in_the_working_directory_is_found(folder):
    (folder / "here_only.py").write_text("import gtscale\ndef make(width): return gtscale.nn.SAGEConv(6, width)")
    assert build(small("model.class=here_only:make", "model.args.width=3")).out_channels == 3


def test_a_missing_import_is_named(folder, monkeypatch):
    (folder / "needs_pyg.py").write_text("import torch_geometric")
    (folder / "needs_more.py").write_text("import not_installed_anywhere")
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    with pytest.raises(UserError, match="pip install torch-geometric"):
        build(small("model.class=needs_pyg:Net"))
    with pytest.raises(UserError, match="imports not_installed_anywhere, which is missing"):
        build(small("model.class=needs_more:Net"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.class=nowhere.models:Net"], "there is no module nowhere.models in"),
        ([f"{NETS}:Nett"], "has no attribute 'Nett'"),
        (["model.class=math:pi"], "is a float"),
        (["model.class=argparse:Namespace"], "must give a torch.nn.Module"),
        ([f"{NETS}:Net", "model.args.hiden=4"], "takes in_channels, .*hidden.*'hiden'"),
        ([f"{NETS}:FromData"], "missing a required argument: 'classes'"),
        ([f"{NETS}:FromData", "model.args.classes=5"], r"returns \[nodes, 5\].*\[nodes, 3\]"),
        ([f"{NETS}:Net", "parallel.recompute=true"], "parallel.recompute does not know"),
        ([f"{NETS}:Net", "parallel.features=host"], "parallel.features=host needs"),
        ([f"{NETS}:NeedsPositions"], "forward needs positions"),
        ([f"{NETS}:Weighted", "data.synthetic.edge_features=2"], "needs edge_weight, .* has 2 edge features"),
        (["model.class=torch_geometric.nn:DenseGCNConv"], "DenseGCNConv.*dense adjacency"),
        (["model.args.hidden=4"], "name it in model.class"),
    ],
)
def test_mistakes_are_named_before_training(overrides, message):
    with pytest.raises(UserError, match=message):
        build(small(*overrides))


@pytest.mark.slow
def test_a_file_that_the_users_module_leaves_open_is_flushed_at_exit(tmp_path):
    (tmp_path / "logged.py").write_text(
        "import torch\n"
        "log = open('calls.txt', 'w')\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, in_channels, out_channels):\n"
        "        super().__init__(in_channels, out_channels)\n"
        "    def forward(self, x, edge_index):\n"
        "        log.write('called ')\n"
        "        return super().forward(x)\n"
    )
    done = launch("-m", "gtscale", "train", *SMALL, "model.class=logged:Net", "output=run", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "calls.txt").read_text().count("called") >= 3
