from gtscale.data import GraphSize, known_size
from gtscale.data.datasets.catalog import NAMED_SETS, NOT_NAMED


def test_known_sizes():
    assert known_size("ogbn-proteins") == GraphSize(132_534, 79_122_504, 8, 8, 112)
    assert known_size("ogbn_arxiv", undirected=True).edges == 2 * known_size("ogbn-arxiv").edges
    assert known_size("reddit", undirected=True) == known_size("reddit")
    assert known_size("mine") is None


def test_the_catalog_agrees_with_ogbs_own_facts():
    from importlib.metadata import distribution

    import pandas as pd

    files = (distribution("ogb").locate_file(f"ogb/{kind}proppred/master.csv") for kind in ("node", "link"))
    facts = pd.concat([pd.read_csv(file, index_col=0) for file in files], axis=1)
    entries = [entry for entry in NAMED_SETS if entry.name.startswith("ogb")]
    assert sorted([*(entry.name for entry in entries), *NOT_NAMED]) == sorted(facts)
    for entry in entries:
        theirs = facts[entry.name]
        assert f"{entry.site}/{entry.files[0]}" == theirs["url"].replace("http:", "https:")
        assert str(entry.undirected) == theirs["add_inverse_edge"]
        if entry.task == "link":
            assert theirs["task type"] == "link prediction"
        else:
            assert entry.size.outputs == int(theirs["num tasks" if entry.task == "multilabel" else "num classes"])
