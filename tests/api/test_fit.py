"""`gtscale.fit` and `gtscale.load` in one process, against the command and against plain PyG."""

import copy
import json
import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch_geometric.nn as pyg
from sklearn.metrics import f1_score
from torch import nn
from torch.nn import functional

import gtscale
from gtscale.errors import UserError
from tests.api.conftest import NODES, QUICK, SMALL, TABLES, frames, pyg_graph

SYNTHETIC = SMALL | {"data": {"name": "synthetic", "synthetic": {"nodes": 60, "degree": 4}}}


class Net(nn.Module):
    def __init__(self, in_channels=5, out_channels=3, gain=1.0):
        super().__init__()
        self.first, self.norm = pyg.GATConv(in_channels, 4, heads=2), nn.BatchNorm1d(8)
        self.second, self.gain = pyg.SAGEConv(8, out_channels), gain

    def forward(self, x, edge_index):
        return self.gain * self.second(self.norm(self.first(x, edge_index)).tanh(), edge_index)


def seeded_net(**options):
    torch.manual_seed(1)
    return Net(**options)


def smoothed(outputs, labels):
    return functional.cross_entropy(outputs, labels, reduction="none", label_smoothing=0.2)


def weighted_f1(scores, labels):
    return f1_score(labels, scores.argmax(1), average="weighted")


def two_rates(parameters):
    return torch.optim.SGD([{"params": parameters[3:], "lr": 0.2}, {"params": parameters[:3]}], 0.05, momentum=0.9)


class Events:
    def __init__(self, fail_in=None):
        self.seen, self.fail_in = [], fail_in

    def on_start(self, run):
        self.seen.append(("start", run.summary))

    def on_epoch(self, run, record):
        self.seen.append(record)
        assert len(run.metrics) == record["epoch"]
        if record["epoch"] == self.fail_in:
            raise ZeroDivisionError

    def on_end(self, run):
        self.seen.append(("end", run.summary))


def scores_of(table):
    return table.filter(like="score_").to_numpy()


def test_fit_makes_the_run_that_the_command_makes(command):
    Path("job.yaml").write_text(json.dumps(SYNTHETIC))
    assert command("gtscale train job.yaml train.lr=0.01 output=typed").status == 0
    assert command("gtscale predict typed --labels --embeddings --out typed.parquet").status == 0
    run, typed = gtscale.fit("job.yaml", "train.lr=0.01"), gtscale.load("typed")
    assert run.metrics[["loss", "val"]].equals(typed.metrics[["loss", "val"]])
    assert run.metrics.val.isna().tolist() == [True, False, True, False]
    assert run.summary == gtscale.load(run.folder).summary == json.loads((run.folder / "summary.json").read_text())
    pd.testing.assert_frame_equal(run.predict(labels=True, embeddings=True), pd.read_parquet("typed.parquet"))
    for same in (SYNTHETIC, Path("job.yaml"), run.config):
        assert gtscale.fit(same, "train.lr=0.01").folder == run.folder


def test_own_model_loss_metric_and_optimiser_train_as_in_plain_pyg():
    graph, model, plain = pyg_graph(), seeded_net(), seeded_net()
    objects = {"model": model, "loss": smoothed, "metric": weighted_f1, "optimizer": two_rates}
    run = gtscale.fit(QUICK, "train={clip: null, warmup: 2, eval_every: 1}", data=graph, **objects)

    optimizer, losses, scores, outputs = two_rates(list(plain.parameters())), [], [], []
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min(1, (done + 1) / 2))
    for _ in range(4):
        loss = smoothed(plain.train()(graph.x, graph.edge_index), graph.y)[graph.train_mask].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        outputs.append(plain.eval()(graph.x, graph.edge_index).detach())
        losses.append(loss.item())
        scores.append(weighted_f1(outputs[-1][graph.val_mask], graph.y[graph.val_mask]))
    assert run.metrics.loss.tolist() == pytest.approx(losses, rel=1e-5)
    assert run.metrics.val.tolist() == pytest.approx(scores)
    assert run.summary["metric"] == "weighted_f1" and run.summary["predicted"]["step_seconds"] > 0

    best = outputs[np.argmax(scores)]
    assert run.model is model and type(model.first) is pyg.GATConv and not model.training
    torch.testing.assert_close(model(graph.x, graph.edge_index), best)
    assert scores_of(run.predict()) == pytest.approx(best.softmax(1).numpy(), abs=1e-5)
    loaded = gtscale.load(run.folder, model=Net())
    torch.testing.assert_close(loaded.model(graph.x, graph.edge_index), best)
    newer = pyg_graph(seed=1)
    expected = model(newer.x, newer.edge_index).softmax(1).detach().numpy()
    del newer.y, newer.train_mask, newer.val_mask, newer.test_mask
    assert scores_of(loaded.predict(data=newer)) == pytest.approx(expected, abs=1e-5)


def test_a_loss_may_read_the_given_models_weights():
    def losses(penalty):
        model = seeded_net()
        loss = lambda outputs, labels: smoothed(outputs, labels) + penalty * model.norm.weight.square().sum()  # noqa: E731
        gtscale.fit(QUICK, "train.lr=0.1", data=pyg_graph(), model=model, loss=loss)
        return model.norm.weight.detach()

    assert (losses(100.0) < 0.85).all() and not (losses(0.0) < 0.85).all()


class Counting(torch.optim.Optimizer):
    """Its state is no tensors, and one part of it is in the group."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "calls": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["calls"] += 1
        for weight in group["params"]:
            steps = self.state[weight]["steps"] = self.state[weight].get("steps", 0) + 1
            weight -= group["lr"] * weight.grad / (steps + group["calls"])


@pytest.mark.parametrize("optimizer", [two_rates, torch.optim.Adam, Counting])
def test_a_run_with_objects_resumes_bit_for_bit(optimizer):
    def fit(*words, **options):
        return gtscale.fit(QUICK, *words, data=pyg_graph(), loss=smoothed, optimizer=optimizer, **options)

    whole, events = fit("output=whole", model=seeded_net()), Events(fail_in=3)
    with pytest.raises(ZeroDivisionError):
        fit("train.checkpoint_every=2", model=seeded_net(), callbacks=[events])
    assert events.seen[0] == ("start", None) and events.seen[-1] == ("end", None)

    events = Events()
    resumed = fit(model=Net(), callbacks=[events])  # Its own first weights are others.
    assert resumed.metrics.loss.tolist() == whole.metrics.loss.tolist()
    lines = (resumed.folder / "metrics.jsonl").read_text().splitlines()
    assert events.seen == [("start", None), *map(json.loads, lines[2:]), ("end", resumed.summary)]

    events = Events()
    again = fit(model=Net(), callbacks=[events])
    assert not events.seen
    torch.testing.assert_close(again.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_another_object_or_graph_is_another_run(capsys):
    def folder(*words, seed=0, gain=1.0, rate=0.1, weight=1.0, **objects):
        loss = nn.CrossEntropyLoss(torch.tensor([weight, 1, 1]), reduction="none")
        usual = {"model": Net(gain=gain), "loss": loss, "optimizer": lambda weights: torch.optim.SGD(weights, rate)}
        return gtscale.fit(QUICK, "train.epochs=1", *words, data=pyg_graph(seed), **usual | objects).folder

    first = folder()
    assert folder() == first
    lambdas = folder(metric=lambda scores, _: 1.0), folder(metric=lambda scores, _: 2.0)
    assert len({first, folder(seed=1), folder(gain=2.0), folder(rate=0.2), folder(weight=2.0), *lambdas}) == 7

    assert "not the same" not in capsys.readouterr().err
    folder(f"output={first}", weight=3.0)
    assert f"loss, metric or optimiser is not the same as when {first} was trained" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"holds another run: objects\.loss is smoothed, not CrossEntropyLoss"):
        folder(f"output={first}", loss=smoothed)
    for other, message in [({"rate": 0.3}, r"lr is 0\.3, not 0\.1"), ({"optimizer": lambda x: Counting(x)}, "not SGD")]:
        with pytest.raises(UserError, match=f"optimiser is not the one .* {message}"):
            folder(f"output={first}", "train.epochs=2", **other)
    with pytest.warns(UserWarning, match="a setting of this model is not the same"):
        gtscale.load(first, model=Net(gain=2.0))


def test_a_module_that_serves_several_runs(capsys):
    graph, model = pyg_graph(), Net()
    with pytest.raises(UserError):
        gtscale.fit(QUICK, "train.metric=rmse", data=graph, model=model)
    gtscale.fit(QUICK, data=graph, model=model)
    first = gtscale.fit(QUICK, "train.epochs=6", data=graph, model=model)
    outputs = model(graph.x, graph.edge_index)
    assert "weights" not in capsys.readouterr().err

    second = gtscale.fit(QUICK, "train.seed=1", data=graph, model=model)
    assert "this Net has been trained before" in capsys.readouterr().err
    assert second.model is model and not torch.equal(model(graph.x, graph.edge_index), outputs)
    assert torch.equal(first.model(graph.x, graph.edge_index), outputs)

    gtscale.fit(QUICK, "train.epochs=6", data=graph, model=Net())
    assert f"{first.folder} began with other weights than this model has" in capsys.readouterr().err


def test_odd_frames_and_a_caller_without_gradients():
    given = frames()
    nodes = given["nodes"].assign(churned=given["nodes"].age > 40, remark=[1, "a"] * 40)
    with torch.no_grad():
        found = gtscale.fit(TABLES, data=given | {"nodes": nodes}).predict(labels=True)
    assert found.label.equals(nodes.churned.rename("label")) and found.prediction.dtype == bool


@pytest.mark.parametrize("kind", ["class", "lazy", "converted"])
def test_other_forms_of_a_model(kind):
    graph = pyg_graph()
    make = {"class": lambda: Net, "lazy": lambda: Net(in_channels=-1), "converted": lambda: gtscale.nn.convert(Net())}
    run = gtscale.fit(QUICK, data=graph, model=make[kind]())
    assert run.metrics.loss.is_monotonic_decreasing
    for found in (run, gtscale.load(run.folder, model=make[kind]())):
        outputs = found.model(graph.x, graph.edge_index).detach()
        assert scores_of(found.predict()) == pytest.approx(outputs.softmax(1).numpy(), abs=1e-5)


def test_a_run_that_was_given_objects_asks_for_them_again(command):
    run = gtscale.fit(QUICK, "output=run", data=pyg_graph(), model=Net(), loss=smoothed)
    assert gtscale.load("run").summary == run.summary
    for use in (lambda run: run.model, gtscale.Run.predict):
        with pytest.raises(UserError, match=r"model, Net, was given as a Python object.*model="):
            use(gtscale.load("run"))
    with pytest.raises(UserError, match="loss, smoothed, was given as a Python object"):
        gtscale.fit("run/config.yaml", model=Net())
    for line in ("gtscale predict run", "gtscale train run/config.yaml", "agp plan run/config.yaml --cluster cpu.json"):
        ended = command(line)
        assert ended.status == 2 and "was given as a Python object" in ended.err
    assert command("gtscale report run").status == 0
    assert gtscale.fit("run/config.yaml", "train.epochs=6", model=Net(), loss=smoothed).summary["epochs"] == 6

    gtscale.fit(SMALL, "output=built-in", data=pyg_graph(), loss=smoothed, metric=weighted_f1, optimizer=two_rates)
    assert command("gtscale predict built-in").status == 0


def test_the_built_in_model_needs_no_graph_to_load():
    graph = pyg_graph()
    expected = scores_of(gtscale.fit(SMALL, "output=run", "data.store=store", data=graph).predict())
    Path("store").rename("gone")
    outputs = gtscale.load("run").model(graph.x, gtscale.Graph.from_edge_index(graph.edge_index, NODES))
    assert outputs.softmax(1).detach().numpy() == pytest.approx(expected, abs=1e-6)


def test_frames_train_as_their_files_do_and_predictions_join_back():
    given = frames()
    before = copy.deepcopy(given)
    for name, frame in given.items():
        frame.to_csv(f"{name}.csv", index=False)
    from_files = gtscale.fit(TABLES, "data.nodes.path=nodes.csv", "data.edges.path=edges.csv")
    run = gtscale.fit(TABLES, "data.store=store", data=given | {"nodes": given["nodes"].set_index("user")})
    assert run.metrics.loss.tolist() == pytest.approx(from_files.metrics.loss.tolist())
    assert all(given[name].equals(before[name]) for name in given)

    joined = given["nodes"].merge(run.predict(labels=True), left_on="user", right_on="id")
    assert len(joined) == NODES and joined.label.tolist() == joined.churned.tolist()

    kept = set(Path("store").iterdir())
    as_text = {
        "nodes": given["nodes"].drop(columns="churned").astype({"user": str}),
        "edges": given["edges"].astype(str),
    }
    newer = run.predict(data=as_text)
    assert newer.id.tolist() == as_text["nodes"].user.tolist() and set(Path("store").iterdir()) == kept
    assert scores_of(newer) == pytest.approx(scores_of(joined), abs=1e-6)
    by_files = run.predict("data.nodes.path=nodes.csv", "data.edges.path=edges.csv", new_graph=True)
    assert by_files.id.equals(joined.id) and scores_of(by_files) == pytest.approx(scores_of(joined), abs=1e-6)


def test_the_scripts_random_numbers_and_signal_handlers_are_left_alone():
    torch.manual_seed(5)
    state, handler = torch.get_rng_state(), signal.getsignal(signal.SIGINT)
    run = gtscale.fit(SYNTHETIC)
    assert len(run.predict()) == 60 and run.model is run.model
    assert torch.equal(torch.get_rng_state(), state) and signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_the_epoch(number, error, capsys):
    class Signals:
        def on_epoch(self, run, record):
            if record["epoch"] == 1:
                os.kill(os.getpid(), number)

    previous = signal.signal(number, signal.default_int_handler)  # A job in the background ignores SIGINT.
    try:
        with pytest.raises(error):
            gtscale.fit(SYNTHETIC, callbacks=[Signals()])
    finally:
        signal.signal(number, previous)
    assert len(gtscale.fit(SYNTHETIC).metrics) == 4 and "resuming after epoch 2" in capsys.readouterr().out


MISTAKES = [
    ({"config": "absent.yaml"}, "Cannot read the config absent.yaml"),
    ({"config": {"train": {"epoch": 3}}}, r"The config: unknown key train\.epoch\. Did you mean train\.epochs"),
    ({"config": {"data": {"nodes": frames()["nodes"]}}}, "value of type DataFrame.*data="),
    ({"config": pyg_graph()}, "The config is of type Data"),
    ({"data": None}, "no graph is named"),
    ({"data": "edges.csv"}, "The data is of type str"),
    ({"data": {"edge": frames()["edges"]}}, "has the keys 'edge'"),
    ({"data": {"edges": [[0, 1]]}}, "edges are of type list"),
    ({"data": {"edges": pd.DataFrame([[1, 2]], columns=["a", "a"])}}, "several columns named 'a'"),
    ({"data": frames()}, r"""^data\["nodes"\].* no column 'id'"""),
    ({"loss": nn.PReLU()}, "The loss has parameters"),
    ({"model": "Net"}, "The model is of type str"),
    ({"model": Net(out_channels=7)}, r"returns \[nodes, 7\], but this multiclass task needs"),
    ({"metric": "f1"}, r"set train\.metric"),
    ({"loss": functional.cross_entropy}, "one value for each of the 40 rows"),
    ({"optimizer": torch.optim.SGD(Net().parameters())}, "a function of the parameters"),
    ({"optimizer": lambda _: torch.optim.SGD(Net().parameters())}, "weights that are not the model's"),
    ({"optimizer": torch.optim.LBFGS}, "several times in a step"),
    ({"optimizer": lambda _: None}, "returned a NoneType"),
    ({"callbacks": Events()}, "takes a list"),
    ({"callbacks": [print]}, "is not a callback"),
    ({"callbacks": [Events]}, "is not a callback"),
]


@pytest.mark.parametrize(("arguments", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        gtscale.fit(**{"config": QUICK, "data": pyg_graph()} | arguments)


def test_a_frame_is_named_also_if_the_stores_path_has_a_space():
    with pytest.raises(UserError, match=r"""^data\["nodes"\].* no column 'id'"""):
        gtscale.fit(QUICK, "data.store=my stores/of graphs", data=frames())


def test_text_ids_in_parquet_parts_without_a_suffix_stay_text(capsys):
    given = frames()
    given["nodes"] = given["nodes"].astype({"user": str})
    for name, frame in given.items():
        Path(name).mkdir()
        frame.to_parquet(f"{name}/part-0")
    run = gtscale.fit(TABLES, "data.nodes.path=nodes", "data.edges.path=edges", "data.edges.separator=;")
    assert "data.edges.separator has no effect, because the table is not text" in capsys.readouterr().err
    assert run.predict().id.tolist() == given["nodes"].user.tolist()


def test_a_model_of_the_wrong_width_is_told_the_graphs():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as raised:
        gtscale.fit(QUICK, data=pyg_graph(), model=Net(in_channels=9))
    assert "in_channels=5, out_channels=3, edge_dim=None" in raised.value.__notes__[0]


def test_a_script_on_a_large_graph_is_told_of_the_commands_allocator(monkeypatch, capsys):
    gtscale.fit(SYNTHETIC)
    assert "allocator" not in capsys.readouterr().err
    monkeypatch.setattr("gtscale.runtime.allocator._GLIBC_KEEPS_BYTES", 1000)
    gtscale.fit(SYNTHETIC, "train.seed=1")
    assert "allocator of its own" in capsys.readouterr().err


def test_a_folder_without_a_run_is_refused():
    with pytest.raises(UserError, match=r"nowhere has no config\.yaml"):
        gtscale.load("nowhere")
