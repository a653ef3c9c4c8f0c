"""Link runs, and typed node runs, through the commands and through `gtscale.fit`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import average_precision_score
from torch import nn
from torch_geometric.nn import SAGEConv

import gtscale
from gtscale import data
from gtscale.config import load_config
from gtscale.inference import link_tables, predict
from gtscale.models import link_decoder
from gtscale.train.run import train
from tests.commands import QUICK, TINY
from tests.data.readers.test_ogb_sets import write_link_set
from tests.pyg.conftest import on_jobs
from tests.sweep.test_sweep import starred, trained_here
from tests.train.tasks.link_graphs import as_set, plain_job, typed_job, write_table

TRAIN = "gtscale train job.yaml parallel.cluster=cpu.json output=run"


@pytest.fixture
def trained(command, tmp_path):
    """Trains a job into the folder `run`, and returns its graph."""

    def run(make_job, overrides=""):
        job = make_job(tmp_path)
        ended = command(f"{TRAIN} {overrides}")
        assert ended.status == 0, ended.err
        return data.load(load_config(job).data)

    return run


def every_score(run):
    """Return the scores of all pairs of nodes, from the embeddings and the decoder that a user is given."""
    z = torch.tensor(run.predict(embeddings=True).filter(like="embedding_").to_numpy())
    with torch.no_grad():
        return run.model.link_decoder(z[:, None], z[None]).double().sigmoid().numpy()


def test_a_run_learns_and_says_how_well(command, trained):
    trained(plain_job, "train.epochs=30 train.lr=0.02 train.metric=hits@7 model.link_width=16")
    summary = json.loads(Path("run/summary.json").read_text())
    scores = summary["scores"]["test"]
    assert list(scores) == ["mrr", *(f"hits@{k}" for k in (1, 3, 7, 10, 20, 50, 100)), "roc_auc"]
    assert (summary["metric"], summary["test"], summary["warnings"]) == ("hits@7", scores["hits@7"], [])
    assert scores["roc_auc"] > 0.7 and summary["baseline"]["test"]["hits@7"] == pytest.approx(7 / 21)

    assert command("gtscale report run").status == 0
    page = " ".join(Path("run/report.html").read_text().split())
    assert f"Hits@7 on the test links is {summary['test']:.4f}, against 0.3333 for random scores" in page
    assert f"20 negatives of its own, and {scores['hits@1']:.0%} come first" in page
    assert page.index("The baseline is chance") < page.index("<b>Hits@K</b>") < page.index("Training loss")


def test_a_model_that_cannot_tell_nodes_apart_draws_warnings(command, tmp_path):
    plain_job(tmp_path)
    blind = "data.nodes=null data.featureless=constant model.conv=gat model.block=plain"
    assert "no better than chance on the" in command(f"{TRAIN} {blind}").err
    assert "hits@20 is nearly always 1" in command(f"{TRAIN}2 train.metric=hits@20").err


@pytest.mark.parametrize(("make_job", "settings"), [(plain_job, "model.decoder=dot"), (typed_job, "model.conv=hgt")])
def test_top_k_and_pairs_are_those_of_a_full_table_on_any_ranks(command, trained, monkeypatch, make_job, settings):
    dataset = trained(make_job, settings)
    links, ids, run = dataset.links, np.array(dataset.ids().to_pylist()), gtscale.load("run")
    scores, known = every_score(run), as_set(links.train, links.val, links.test, symmetric=links.symmetric)
    rows = []
    for source in links.source_nodes:
        targets = [target for target in links.target_nodes if target != source and (source, target) not in known]
        rows += [(source, target) for target in sorted(targets, key=lambda target: -scores[source, target])[:20]]
    sources, targets = np.array(rows).T
    best = pd.DataFrame({"source": ids[sources], "target": ids[targets], "score": scores[sources, targets]})
    given = best.sample(100, replace=True, random_state=0).reset_index(drop=True)
    given[["target", "source"]].to_csv("pairs.csv", index=False)

    def check(path, expected):
        found = pd.read_csv(path, dtype={"source": str, "target": str})
        pd.testing.assert_frame_equal(found, expected, atol=1e-5)

    assert f"wrote {len(best):,} predictions" in command("gtscale predict run --top-k 20 --out best.csv").out
    check("best.csv", best)
    assert command("gtscale predict run --pairs pairs.csv --out scores.csv").status == 0
    check("scores.csv", given)
    for frame, expected in ((run.predict(top_k=20), best), (run.predict(pairs=given[["source", "target"]]), given)):
        assert pd.api.types.is_integer_dtype(frame.source) == (make_job is typed_job)
        pd.testing.assert_frame_equal(frame.astype({"source": str, "target": str}), expected, atol=1e-5)

    monkeypatch.setattr(link_tables, "_ROUND_PAIRS", 64)
    monkeypatch.setattr(link_decoder, "LINK_CHUNK_PAIRS", 16)
    out = Path("ranks.csv")
    config = predict.load_run(run.folder, out, ["parallel.strategy=gp-halo", "parallel.partition=locality"])
    for request, expected in (({"top_k": 20}, best), ({"pairs": Path("pairs.csv")}, given)):
        on_jobs(3, lambda job, request=request: predict.predict(config, job, run.folder, out, **request))
        check(out, expected)


def test_ties_go_to_the_first_target_even_with_more_ranks_than_targets(command, trained, tmp_path, monkeypatch):
    write_table(tmp_path / "likes-some.csv", source=[0, 1, 2, 2], target=[0, 1, 0, 1])
    settings = "data.links.type=likes data.edge_types.likes.path=likes-some.csv data.fractions=[1,0,0] model.conv=sage"
    trained(typed_job, settings)
    monkeypatch.setattr(link_decoder.LinkDecoder, "all_pairs", lambda _, a, b: -torch.ones(len(a), len(b)))
    config = predict.load_run(Path("run"), Path("best.csv"), ["parallel.strategy=gp-ag"])
    on_jobs(4, lambda job: predict.predict(config, job, Path("run"), Path("best.csv"), top_k=1))
    found = pd.read_csv("best.csv")
    assert dict(zip(found.source, found.target, strict=True)) == {0: 1, 1: 0} | dict.fromkeys(range(3, 30), 0)


def test_a_new_graph_gets_links_and_keeps_its_own(command, trained):
    trained(plain_job)
    write_table("few.csv", source=["n0", "n0"], target=["n1", "n2"])
    assert command("gtscale predict run --new-graph data.edges.path=few.csv --top-k 100").status == 0
    found = pd.read_csv("run/new-predictions.csv")
    assert set(found.target[found.source == "n0"]) == {f"n{k}" for k in range(3, 60)}


def test_predict_refuses_what_a_run_cannot_give(command, trained):
    trained(plain_job)
    write_table("pairs.csv", source=["n0", "n1"], target=["n1", "nobody"])
    assert command(f"gtscale train {TINY} {QUICK} model.hidden=8 output=nodes").status == 0
    for line, message in {
        "run": "exactly one of --pairs",
        "run --top-k 3 --pairs pairs.csv": "exactly one of --pairs",
        "run --top-k 0": "at least 1",
        "run --top-k 3 --labels": "--labels is for labels of nodes",
        "run --pairs absent.csv": "absent.csv does not exist",
        "run --pairs pairs.csv": "'nobody'",
        "run --pairs pairs.csv --out pairs.csv": "pairs.csv",
        "run --top-k 3 model.decoder=dot": "model.decoder is dot, not mlp",
        "nodes --top-k 3": "--top-k is for link runs",
    }.items():
        ended = command(f"gtscale predict {line}")
        assert ended.status == 2 and message in ended.err, line
    assert not Path("run/predictions.csv").exists() and len(pd.read_csv("pairs.csv").columns) == 2
    Path("none.csv").write_text("source,target\n")
    assert "wrote 0 predictions" in command("gtscale predict run --pairs none.csv").out


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.label_input=0.5", "model.label_input is about the labels of nodes"),
        ("train.class_weight=balanced", "train.class_weight is about the labels of nodes"),
        ("train.threshold=0.3", "train.threshold is for binary"),
        ("train.positive_class=1", "train.positive_class is for binary"),
        ("train.metric=accuracy", "does not suit the task link. Choose among mrr, hits@1"),
        ("train.metric=hits@0", "hits@K as in hits@20"),
        ("train.link_share=0.001", "most steps would score none"),
        ("model.conv=sehgnn", "could not hide the links"),
    ],
)
def test_keys_that_make_no_sense_for_links_are_refused(command, tmp_path, setting, message):
    typed_job(tmp_path)
    ended = command(f"{TRAIN} {setting}")
    assert ended.status == 2 and message in ended.err


def test_the_keys_of_links_do_not_pass_unnoticed_in_a_node_job(command):
    line = f"gtscale train {TINY} {QUICK} model.hidden=8"
    assert "model.decoder, train.negatives have no effect" in command(f"{line} model.decoder=dot train.negatives=2").err
    assert "does not suit the task multiclass" in command(f"{line} train.metric=hits@5").err


def test_a_run_resumes_on_other_ranks(runs, tmp_path):
    job = plain_job(tmp_path)

    def losses(output, *launches):
        for ranks, epochs in launches:
            layout = f"parallel.strategy={'gp-halo' if ranks > 1 else 'single'}"
            config = load_config(job, [f"output={output}", f"train.epochs={epochs}", "train.eval_every=2", layout])
            summary = runs.each_rank(ranks, lambda job, config=config: train(config, job))[0]
        return [record["loss"] for record in runs.records(output)], summary["scores"]["test"]

    whole, resumed = losses("whole", (1, 6)), losses("resumed", (3, 2), (2, 4), (1, 6))
    assert resumed[0] == pytest.approx(whole[0], rel=1e-4) and resumed[1] == pytest.approx(whole[1], abs=1e-3)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = SAGEConv(4, 6)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


def test_fit_trains_a_module_in_place_with_a_loss_and_a_metric_of_ones_own(command, tmp_path):
    job, model, sizes = plain_job(tmp_path), Encoder(), []

    def hinge(outputs, labels):
        return 100 + (1 - outputs * (2 * labels - 1)).relu()

    def average_precision(scores, labels):
        sizes.append((int(labels.sum()), len(labels)))
        return average_precision_score(labels, scores)

    def fit(*overrides):
        settings = job, "parallel.cluster=cpu.json", *overrides
        return gtscale.fit(*settings, model=model, loss=hinge, metric=average_precision)

    first = fit()
    assert first.model is model and 100 < first.metrics.loss[0] < 102
    assert all(pairs == 21 * links for links, pairs in sizes) and "mrr" in first.summary["scores"]["test"]
    before = model.link_decoder.hidden.weight.clone()
    sizes.clear()
    longer = fit("train.epochs=20")
    assert longer.folder == first.folder and not torch.equal(model.link_decoder.hidden.weight, before)
    loaded = gtscale.load(longer.folder, model=Encoder())
    torch.testing.assert_close(loaded.model.state_dict(), model.state_dict())
    pd.testing.assert_frame_equal(loaded.predict(top_k=2), longer.predict(top_k=2))


@pytest.mark.parametrize(("name", "metric", "negatives"), [("citation2", "roc_auc", 7), ("collab", "hits@5", 18)])
def test_ogbs_sets_are_scored_against_their_own_negatives(command, tmp_path, name, metric, negatives):
    write_link_set(tmp_path, name)
    ended = command(f"gtscale train data.name=ogbl-{name} data.root=. {QUICK} train.metric={metric} output=run")
    assert ended.status == 0, ended.err
    summary, ranking = gtscale.load("run").summary, json.loads(Path("run/diagnostics.json").read_text())["ranking"]
    assert (summary["metric"], ranking["negatives"], ranking["shared"]) == (metric, negatives, name == "collab")
    assert 0 <= summary["test"] <= 1 and len(gtscale.load("run").predict(top_k=2)) == 60


def test_verify_checks_the_encoder_of_a_link_job(command, tmp_path):
    typed_job(tmp_path)
    assert "every comparison agrees" in command("gtscale verify job.yaml model.conv=hgt --ranks 2").out


def test_a_link_run_starts_a_node_run_and_the_reverse(command, trained):
    trained(plain_job)
    nodes = f"{TRAIN}2 data.task=multiclass data.labels=random data.fractions=[0.6,0.2,0.2] train.init_from=run"
    assert "with a new head" in command(nodes).out
    assert "the link decoder starts afresh" in command(f"{TRAIN}3 train.init_from=run2").out


def test_a_sweep_compares_only_runs_with_the_same_negatives(command, tmp_path):
    plain_job(tmp_path)
    line = "gtscale sweep job.yaml parallel.cluster=cpu.json model.decoder=mlp,dot train.eval_negatives=5,50 --out out"
    ended, results = trained_here(command, line), pd.read_csv("out/results.csv")
    assert ended.status == 0 and set(results.metric) == {"mrr"} and results.val.nunique() == 4
    best = results.loc[results.groupby("train.eval_negatives").val.idxmax()]
    expected = best[["model.decoder", "train.eval_negatives"]].astype(str).to_numpy().tolist()
    assert sorted(row[:2] for row in starred(ended.out)) == sorted(expected)


def test_a_typed_node_run_predicts_for_its_labelled_type(command, tmp_path):
    typed_job(tmp_path)
    items = pd.read_csv("item.csv").assign(kind=lambda table: np.where(table.x > 0, "dear", "cheap"))[::-1]
    items.to_csv("item.csv", index=False)
    node_job = "data.task=auto data.links=null data.node_types.item.label=kind model.conv=hgt"
    assert command(f"{TRAIN} {node_job} train.epochs=30 train.lr=0.02").status == 0
    run = gtscale.load("run")
    found = run.predict(labels=True, embeddings=True)
    assert found.id.tolist() == items.id.tolist() and found.label.tolist() == items.kind.tolist()
    assert (found.prediction == found.label)[found.split == "train"].all()

    config = predict.load_run(run.folder, Path("ranks.csv"), ["parallel.strategy=gp-halo"])
    assert on_jobs(3, lambda job: predict.predict(config, job, run.folder, Path("ranks.csv"))) == [25] * 3
    assert pd.read_csv("ranks.csv").score_dear.to_numpy() == pytest.approx(found.score_dear, abs=1e-5)
    assert command("gtscale report run").status == 0
    assert f"{(found.split == 'test').sum()} test nodes" in Path("run/report.html").read_text()


@pytest.mark.parametrize("trained_with", ["0.5", "0.7", "f1"])
def test_predict_applies_a_threshold_that_is_given_as_a_number(command, trained_with):
    binary = f"{TINY} {QUICK} model.hidden=8 data.task=binary data.synthetic.classes=2"
    assert command(f"gtscale train {binary} train.threshold={trained_with} output=run").status == 0
    threshold = round(gtscale.load("run").predict().score_1.median(), 4)
    assert command(f"gtscale predict run train.threshold={threshold}")[::2] == (0, "")
    found = pd.read_csv("run/predictions.csv")
    assert (found.prediction == (found.score_1 > threshold)).all() and found.prediction.nunique() == 2
    assert "only training chooses" in command("gtscale predict run train.threshold=accuracy").err


def test_overrides_that_predict_does_not_read_warn_and_stop_nothing(command, trained):
    trained(plain_job)
    overrides = "train.metric=mae data.nodes.min_count=5 data.nodes.text_model=other"
    ended = command(f"gtscale predict run --new-graph --top-k 1 {overrides}")
    assert ended.status == 0 and "train.metric has no effect" in ended.err
    assert "data.nodes.min_count, data.nodes.text_model have no effect" in ended.err


def test_a_new_graph_cannot_ask_for_another_relation(command, tmp_path):
    typed_job(tmp_path)
    assert command(TRAIN).status == 0
    ended = command("gtscale predict run --new-graph data.links.type=views --top-k 1")
    assert ended.status == 2 and "data.links.type is views, not buys" in ended.err
