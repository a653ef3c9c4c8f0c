"""`hgt`, `sehgnn` and a user's typed classes under the trainer and the commands."""

import json
from pathlib import Path

import pytest

from gtscale import data
from gtscale.config import load_config
from gtscale.config.unused import unused_in_any_launch
from gtscale.errors import UserError
from gtscale.train.console import Console
from gtscale.train.model_check import check_model
from gtscale.train.subgraph import sample_subgraph
from tests.graphs import assert_near
from tests.pyg.conftest import on_jobs
from tests.train.jobs import on_trainers
from tests.train.tasks import link_graphs
from tests.typed_graphs import write_job

pytestmark = pytest.mark.filterwarnings("ignore:There exist node types")
NETS = "model.class=tests.models.typed_nets"
ALONE = "parallel.strategy=single parallel.cluster=cpu.json"
SHALLOW = "model.layers=1"
LAYOUTS = [
    (2, "parallel.strategy=gp-a2a"),
    (3, "parallel.strategy=gp-ag parallel.partition=locality parallel.recompute=true"),
    (4, "parallel.strategy=gp-halo"),
    (4, "parallel.strategy=gp-2d parallel.head_groups=2 parallel.partition=locality"),
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("typed"))


def gradients(trainer):
    """The loss and the gradients of a step, and the outputs that an evaluation then gives."""
    loss, part = trainer.backward(3), trainer.data.part
    found = {name: part.job.all_reduce(x.grad) for name, x in trainer.model.named_parameters() if x.grad is not None}
    trainer.model.eval()
    return found | {"loss": loss, "outputs": part.gather(trainer.outputs(part).detach())}


def assert_same_on(layouts, run, words):
    (expected,) = run(1, f"{words} parallel.strategy=single")
    for ranks, layout in layouts:
        for found in run(ranks, f"{words} {layout}"):
            assert found.keys() == expected.keys()
            for name in expected:
                assert_near(found[name], expected[name], 2e-5, f"{layout}: {name}")


@pytest.mark.parametrize(
    ("words", "layouts"),
    [
        ("model.conv=hgt model.attention_dropout=0.2 train.edge_dropout=0.2", LAYOUTS),
        ("model.conv=hgt model.norm=batch model.label_input=0.5 model.node_embedding=4", LAYOUTS[1:2]),
        ("model.conv=hgt model.block=plain model.global_attention=linear", LAYOUTS[2:3]),
        (f"model.conv=sehgnn model.attention_dropout=0.2 {SHALLOW}", LAYOUTS),
        ("model.conv=sehgnn model.norm=batch model.node_embedding=4 model.feature_hops=1", LAYOUTS[1:2]),
        (f"{NETS}:Hgt train.edge_dropout=0.2", LAYOUTS[::3]),
        (f"{NETS}:Rgcn train.edge_dropout=0.2", LAYOUTS[3:]),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_step_is_that_of_one_rank(job, words, layouts):
    assert_same_on(layouts, lambda ranks, line: on_trainers(load_config(job, line.split()), ranks, gradients), words)


def test_a_model_may_edit_the_dict_that_it_is_given(job):
    def outputs(name, ranks):
        config = load_config(job, [f"{NETS}:{name}", "parallel.strategy=gp-halo"])
        return on_trainers(config, ranks, gradients)[0]["outputs"]

    expected = outputs("LeavesItsInput", 1)
    for ranks in (1, 3):
        assert_near(outputs("EditsItsInput", ranks), expected, 2e-5)


def test_a_table_of_one_types_nodes_cannot_carry_over_to_a_new_graph(command, job):
    assert command(f"gtscale train {job} {NETS}:EditsItsInput train.epochs=1 {ALONE} output=run").status == 0
    assert "has a row for each of the 25 'author' nodes" in command("gtscale predict run --new-graph").err


def test_an_assignment_by_ids_that_types_share_is_refused(command, job):
    Path("ranks.csv").write_text("id,rank\n" + "".join(f"{paper},0\n" for paper in range(40)))
    assert "share ids" in command(f"agp plan {job} parallel.assignment=ranks.csv --cluster h100-nvlink").err


def test_a_step_on_links_is_that_of_one_rank(tmp_path):
    job = link_graphs.typed_job(tmp_path)
    words = "model.conv=hgt train.edge_dropout=0.2"
    assert_same_on(
        LAYOUTS[1::2], lambda ranks, line: link_graphs.on_trainers(job, ranks, gradients, *line.split()), words
    )


def test_the_fused_blocks_compute_their_definition(job):
    def both(trainer):
        fused, trainer.model.fuses = gradients(trainer), False
        return fused, gradients(trainer)

    ((fused, defined),) = on_trainers(load_config(job, ["model.conv=hgt", "parallel.strategy=single"]), 1, both)
    for name in defined:
        assert_near(fused[name], defined[name], 2e-5, name)


@pytest.mark.parametrize("conv", ["hgt", "sehgnn"])
def test_bf16_stays_near_fp32(job, conv):
    def run(precision):
        words = [f"model.conv={conv}", f"train.precision={precision}", "parallel.strategy=gp-halo"]
        return on_trainers(load_config(job, words), 2, gradients)[0]["outputs"]

    assert 0 < (run("bf16") - run("fp32")).abs().max() < 0.05


def losses(run):
    return [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("conv", ["hgt", "sehgnn"])
def test_a_run_learns_resumes_and_predicts(command, job, conv):
    line = f"gtscale train {job} model.conv={conv} train.lr=0.01 {SHALLOW} {ALONE}"
    for words in ("train.epochs=16 output=whole", "train.epochs=8 output=cut", "train.epochs=16 output=cut"):
        ended = command(f"{line} {words}")
        assert ended.status == 0 and "no effect" not in ended.err, ended.err
    assert losses("cut") == losses("whole") and losses("whole")[-1] < losses("whole")[0] / 2
    assert command("gtscale predict cut --out p.csv --embeddings").status == 0


@pytest.mark.parametrize(
    "model", ["model.conv=hgt", "model.conv=sehgnn", f"{NETS}:Hgt", f"{NETS}:LazyHetero", f"{NETS}:Rgcn"]
)
def test_verify(command, job, model):
    ended = command(f"gtscale verify {job} {model} --ranks 2 --nodes {72 if 'Hgt' in model else 50}")
    assert ended.status == 0 and "verified" in ended.out, ended
    assert ("against PyG" in ended.out) == ("sehgnn" not in model)


def test_the_check_before_training_tells_a_sound_class_from_one_that_counts_its_own_rows(job, capsys):
    def check(name):
        config = load_config(job, [f"{NETS}:{name}", "parallel.strategy=gp-halo"])
        dataset = data.load(config.data)
        on_jobs(2, lambda each: check_model(config, dataset, each, Console(each.is_main)))

    check("LazyHetero")
    assert "2 ranks give the outputs and gradients of one" in capsys.readouterr().out
    with pytest.raises(UserError, match="computes something else on 2 ranks"):
        check("CountsRows")


def test_the_smallest_sample_has_a_labelled_node(job):
    dataset = data.load(load_config(job).data)
    assert all(sample_subgraph(dataset, 2, seed).types.nodes_of("paper") for seed in range(20))


@pytest.mark.parametrize(
    "words",
    [
        "verify job.yaml model.conv=hgt --ranks 2",
        f"train job.yaml model.conv=sehgnn data.task=regression {ALONE}",
    ],
)
def test_a_plain_graph_is_one_type(command, words):
    Path("job.yaml").write_text("data: {name: synthetic, synthetic: {nodes: 60, degree: 4, features: 4}}")
    ended = command(f"gtscale {words} model.hidden=16 model.layers=1 train.epochs=2")
    assert ended.status == 0, ended


def test_another_conv_reads_the_union_of_the_relations_and_says_so(command, job):
    ended = command(f"gtscale train {job} model.conv=gcn train.epochs=1 {ALONE}")
    assert ended.status == 0 and "gcn runs on the union of the graph's relations" in ended.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{NETS}:NoPapers", "must return a dict with a tensor for 'paper'"),
        (f"{NETS}:TakesData", "gets only x_dict and edge_index_dict"),
        (f"{NETS}:Hgt model.label_input=0.5", "Set model.label_input=0"),
        ("model.conv=sehgnn model.feature_hops=6", "sehgnn takes at most 128"),
    ],
)
def test_what_cannot_work_is_refused(command, job, words, message):
    ended = command(f"gtscale train {job} {words} {ALONE}")
    assert ended.status == 2 and message in ended.err, ended


def test_sehgnn_is_refused_for_links(command, tmp_path):
    ended = command(f"gtscale train {link_graphs.typed_job(tmp_path)} model.conv=sehgnn {ALONE}")
    assert ended.status == 2 and "sehgnn" in ended.err, ended


def test_a_key_without_effect_says_so_and_changes_nothing(command, job):
    line = f"gtscale train {job} model.conv=sehgnn model.feature_hops=1 train.epochs=2 {SHALLOW} {ALONE}"
    keys = "model.block=plain model.label_input=0.5 train.edge_dropout=0.5"
    warned = command(f"{line} {keys} output=with").err
    command(f"{line} output=without")
    assert all(key.partition("=")[0] in warned for key in keys.split()) and losses("with") == losses("without")
    assert "model.label_hops" in unused_in_any_launch(load_config(job, ["model.conv=hgt"]))
