"""`model.conv: gin` against PyG's `GINConv`, and on several ranks."""

from tests.commands import QUICK, TINY


def test_it_trains_and_computes_what_pyg_and_one_rank_do(command):
    job = f"{TINY} model.conv=gin model.hidden=8 model.layers=2"
    assert command(f"gtscale train {job} {QUICK} output=run").status == 0
    ended = command("gtscale verify run/config.yaml --ranks 3")
    assert ended.status == 0 and "against PyG" in ended.out
