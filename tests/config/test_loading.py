import re
from pathlib import Path

import pytest
import yaml

from gtscale.config import dump_config, load_config
from gtscale.data.datasets.catalog import named_set
from gtscale.errors import UserError
from tests.conftest import ROOT

DATA = "data:\n  name: synthetic\n"
TABLES = "data:\n  edges: {path: e.csv}\n  nodes: {path: n.csv}\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, *overrides):
        Path("job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(Path("job.yaml"), overrides)

    return read


def test_scientific_notation_is_a_number(read):
    config = read(DATA + "train: {lr: 1e-3}\nmodel: {args: {a: 1e-3, b: '1e-3', c: [true, 2]}}")
    assert config.train.lr == 0.001
    assert config.model.args == {"a": 0.001, "b": "1e-3", "c": [True, 2]}
    config = read(DATA, "train.lr=2E-4", "data.synthetic.nodes=2e6", "model.args.eps=1e-5")
    assert (config.train.lr, config.data.synthetic.nodes, config.model.args) == (
        2e-4,
        2_000_000,
        {"eps": 1e-5},
    )


def test_names_keep_their_spelling(read):
    config = read("data:\n  edges: {path: 2024-01-01, source: no, target: 007, features: [1.10, on]}\noutput: 010")
    edges = config.data.edges
    assert (str(edges.path), edges.source, edges.target, edges.features) == (
        "2024-01-01",
        "no",
        "007",
        ("1.10", "on"),
    )
    assert config.output == Path("010")


def test_overrides_apply_in_order_and_merge(read):
    overrides = ["train.epochs=3", "train={lr: 0.5}", "train.epochs=4", "train.clip=null", "output=a=b #1: c"]
    config = read(DATA + "train: {seed: 7, epochs: 1}", *overrides)
    assert (config.train.epochs, config.train.lr, config.train.seed, config.train.clip) == (4, 0.5, 7, None)
    assert config.output == Path("a=b #1: c")
    assert load_config(None, ["data.name=cora"]).data.name == "cora"


def test_a_lone_table_path_merges_with_the_tables_other_keys(read):
    edges = read("data:\n  edges: e.csv", "data.edges.features=w", "data.edges=f.csv").data.edges
    assert (edges.path, edges.features) == (Path("f.csv"), ("w",))


@pytest.mark.parametrize(
    ("text", "override", "left"),
    [
        (DATA + "  synthetic: {nodes: 50}", "data.path=g.npz", {"path"}),
        (DATA + "  synthetic: {nodes: 50}", "data.name=cora", {"name"}),
        (DATA, "data.edges.path=e.csv", {"edges"}),
        (TABLES, "data.name=cora", {"name"}),
        (TABLES, "data.edges.path=other.csv", {"edges", "nodes"}),
    ],
)
def test_an_override_that_names_a_graph_replaces_the_files(read, text, override, left):
    data = read(text, override).data
    assert {key for key in ("name", "path", "edges", "nodes", "synthetic") if getattr(data, key)} == left


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DATA + "train:\n  lr: 1\n  lr: 2", "job.yaml, line 5: train.lr is given twice (first on line 4)"),
        (DATA + DATA, "job.yaml, line 3: data is given twice"),
        (DATA + "model:\n  haeds: 8", "job.yaml, line 4: unknown key model.haeds. Did you mean model.heads?"),
        (DATA + "model:\n  lr: 1", "line 4: unknown key model.lr. Did you mean train.lr?"),
        (DATA + "train.lr: 1", "Dotted keys are for the command line"),
        (DATA + "model: {zzz: 1}", "The keys here are "),
        ("Data: {name: cora}", "Did you mean data?"),
        (DATA + "train:\n  epochs: true", "line 4: train.epochs must be a whole number, but is 'true'"),
        (DATA + "train:\n  lr: yes", "line 4: train.lr must be a number"),
        (DATA + "train:\n  lr: .nan", "line 4: train.lr must be a number"),
        (DATA + "train:\n  lr:", "line 4: train.lr must be a number, such as 0.003 or 3e-3, but is empty"),
        (DATA + "train:\n  epochs: 0", "line 4: train.epochs must be greater than or equal to 1"),
        (DATA + "  task: ranking", "line 3: data.task must be 'auto', 'multiclass'"),
        (DATA + "model: 3", "line 3: model must be a block"),
        (DATA + "model: {heads: 7}", "line 3: model: hidden (128) must be a multiple of heads (7)"),
        (DATA + "  path: g.npz", "exactly one of name, path and edges (found name and path)"),
        (DATA + "  fractions: [0.9, 0.2, 0]", "line 3: data.fractions: the train, val and test shares"),
        ("data:\n  edges: {source: a, target: b}", "line 2: data.edges.path is missing"),
        ("data:\n  edges: {path: e, encoding: klingon}", "'klingon' is not an encoding. Try utf-8"),
        ("", "job.yaml: no graph is named"),
        ("- a\n- b", "job.yaml is not a config"),
        ("data:\n\tname: cora", "job.yaml, line 2: not valid YAML"),
        ("data: {name: cora\n", "job.yaml, line 2: not valid YAML (while parsing a flow mapping from line 1"),
        ("data: &a {edges: *a}", "an alias refers to the block that holds it"),
        (DATA + "model: {args: {a: !!python/name:os.getcwd x}}", "line 3: not valid YAML"),
        (DATA + 'output: "\\U00110000"', "line 3: not valid YAML (a number is out of range)"),
        (DATA + 'output: "runs\\0"', "line 3: '\\x00' is not a character of text"),
        (DATA + 'parallel: {cluster: "\\ud800"}', "line 3: '\\ud800' is not a character of text"),
        (DATA + "model: {args: {a: !!bool tab}}", "line 3: 'tab' is not a valid bool"),
        (DATA + "model: {args: {a: !!float ''}}", "line 3: '' is not a valid float"),
        (DATA + "model: {args: {a: !!timestamp x}}", "line 3: 'x' is not a valid timestamp"),
        (DATA + "model: {<<: {[a]: b}}", "line 3: a key must be a plain name"),
        (DATA + "model: {<<: [1]}", "line 3: `<<` takes blocks of keys"),
        (b"data: {name: caf\xe9}", "not UTF-8"),
        ("version: 2\n" + DATA, "line 1: this config has format version 2"),
    ],
)
def test_a_mistake_in_the_file_gets_one_line_with_its_place(read, text, message):
    with pytest.raises(UserError) as caught:
        read(text)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.haeds=8"], "Override model.haeds=8: unknown key model.haeds. Did you mean model.heads?"),
        (["epochs=3"], "Did you mean train.epochs?"),
        (["train.epochs"], "'train.epochs' is not an override"),
        (["train.lr=fast", "train.seed=1"], "Override train.lr=fast: train.lr must be a number"),
        (["data.fractions=[1, 0"], "not valid YAML"),
        (["model.args.since=2024-13-01"], "since=2024-13-01: '2024-13-01' is not a valid timestamp"),
        (['output="\\U00110000"'], "not valid YAML"),
        (["model.args.a=" + "[" * 70 + "]" * 70], "the limit of 64 levels"),
        (["model.args" + ".a" * 2000 + "=1"], "the limit of 64 levels"),
        (["data.path=a", "data.name=b"], "exactly one of"),
    ],
)
def test_a_mistake_in_an_override_names_it(read, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(DATA, *overrides)


def aliases(count, copies, first="x"):
    lines = [f"    a{n + 1}: &a{n + 1} [{f'*a{n}, ' * copies}]\n" for n in range(count)]
    return f"{DATA}model:\n  args:\n    a0: &a0 {first}\n{''.join(lines)}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(DATA + "#" * 2_000_000, "larger than the limit of 2.0 MB", id="bytes"),
        pytest.param(aliases(30, 9), "line 10: with its aliases written out", id="aliases"),
        pytest.param(aliases(3, 9, "x" * 10_000), "limit of 50,000 values or 2.0 MB", id="aliases of long text"),
        pytest.param(aliases(1500, 1), "line 67: the values are nested deeper", id="nested aliases"),
        pytest.param(DATA + "model: " + "[" * 5000, "line 3: the values are nested deeper", id="brackets"),
        pytest.param(
            "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
            "with its aliases written out",
            id="merges",
        ),
    ],
)
def test_yaml_past_a_limit_is_refused_with_it(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_a_config_may_name_20000_columns_and_nest_to_the_limit(read):
    columns, deepest = tuple(f"column_{n}" for n in range(20_000)), "model.args" + ".a" * 62 + "=1"
    config = read(f"data: {{edges: e.csv, nodes: {{path: n.csv, features: [{', '.join(columns)}]}}}}", deepest)
    assert config.data.nodes.features == columns
    assert read(dump_config(read(DATA, deepest))).model == config.model


def test_a_flood_of_mistakes_is_cut_short(read):
    with pytest.raises(UserError, match="more mistakes after these") as caught:
        read(DATA + "".join(f"key{n}: 1\n" for n in range(3000)))
    assert str(caught.value).count("unknown key") == 20


def test_merges_are_yamls_own(read):
    args = "{a: &a {x: 1, y: 1}, b: &b {x: 2, <<: *a, z: 2}, c: {<<: [*b, *a], z: 3}, d: *b, e: {'<<': 1}}"
    assert read(f"{DATA}model: {{args: {args}}}").model.args == yaml.safe_load(args)


@pytest.mark.parametrize("override", ["data.unlabelled=a\x85b", "parallel.cluster=" + "c" * 300], ids=["NEL", "long"])
def test_odd_text_survives_a_dump(read, override):
    config = read(DATA, override)
    again = read(dump_config(config))
    assert (again.data.unlabelled, again.parallel.cluster) == (config.data.unlabelled, config.parallel.cluster)


def test_an_absent_file():
    with pytest.raises(UserError, match=r"absent\.yaml: No such file"):
        load_config(Path("absent.yaml"))


def test_files_as_editors_save_them(read):
    text = "data:\n  edges: &csv {path: e.csv, separator: tab}\n  nodes: {<<: *csv, path: n.csv}\nmodel:\n"
    plain = read(text)
    assert (plain.data.nodes.path.name, plain.data.nodes.separator) == ("n.csv", "\t")
    assert read("\ufeff---\r\n" + text.replace("\n", "  # note\r\n")) == read(text.encode("utf-16")) == plain


def test_a_dumped_config_reruns_from_another_folder(read, tmp_path, monkeypatch):
    Path("cluster.json").touch()
    overrides = ["parallel.cluster=cluster.json", "output=~/run", "model.class=a.b:Net", "train.lr=1e-7"]
    overrides += ["model.args={a: '1e-3', b: 1e-9}", "data.nodes.label='null'", "data.nodes.separator=tab"]
    config = read(TABLES, *overrides, "train.clip=null")
    text = dump_config(config)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    again = read(text)
    assert text.startswith("version: 1\n") and dump_config(again) == text
    assert (again.model, again.train) == (config.model, config.train)
    assert (again.data.edges.path, again.data.root) == (tmp_path / "e.csv", tmp_path / "data")
    assert (again.data.nodes.label, again.data.nodes.separator) == (("null",), "\t")
    assert (again.parallel.cluster, again.output) == (str(tmp_path / "cluster.json"), Path.home() / "run")


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_config_loads_and_names_its_graph(path):
    data = load_config(path).data
    assert data.name in (path.stem.removesuffix("-links"), "synthetic") or path.stem in str(data.edges.path)


def test_the_config_of_arxiv_is_undirected_and_the_named_set_is_not():
    assert load_config(ROOT / "configs/ogbn-arxiv.yaml").data.undirected
    assert not named_set("ogbn-arxiv").undirected


def test_a_cluster_file_may_start_at_home(read):
    assert read(DATA, "parallel.cluster=~/c.json").parallel.cluster == str(Path.home() / "c.json")
