import pytest

from gtscale.parallel import collectives


@pytest.fixture(params=["point to point", "collectives"])
def transport(request, monkeypatch):
    """Both ways of moving rows. "collectives" is the code that runs over NCCL."""
    if request.param == "collectives":
        monkeypatch.setattr(collectives, "PointToPoint", collectives.Collectives)
