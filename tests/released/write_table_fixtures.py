"""Writes `v0.1.0-tables/`: a run of gtscale 0.1.0 on tables that later releases read differently.

Run this file with the interpreter of an installation of commit bc9a732, never with a later one:

    PATH/TO/RELEASE/.venv/bin/python -m tests.released.write_table_fixtures
"""

import json
import os
import random
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

from tests.released.write_fixtures import EPOCHS, _command, _train, losses

FIXTURES = Path(__file__).parent.absolute() / "v0.1.0-tables"
JOB = "data.edges=roads.csv data.edges.features=lanes data.nodes=towns.csv data.nodes.label=kind data.nodes.features=*"
JOB += " data.standardize=true data.store=store model.layers=1 model.hidden=8 model.heads=2 train.device=cpu"
JOB += " train.eval_every=2 parallel.strategy=single"
# Files that the release misread, or that now get a message, with the keys that read them.
MISREAD = {
    "8 9\n9 7\n2 1\n7 8\n": "data.edges.source=1 data.edges.target=2",
    "from,to\na,b\n#c,d,e\n": "",
    "1 2  0.5\n2 3  1.5\n": "data.edges.header=false data.edges.features=3",
    "% bip unweighted\n1 1\n2 1\n": "data.edges.header=false",
    "1 2\n# note\n2 3\n": "data.edges.header=false",
    "# source target\n1 2 9\n": "",
    "1 2 0,5\n": "data.edges.header=false",
    "from,to,w\na,b,-1750000000001\nb,c,-1750000000002\nc,a,-1750000000009\n": (
        "data.edges.features=w data.standardize=true"
    ),
}


def misread_job(text):
    Path("edges.txt").write_text(text)
    return ["data.edges=edges.txt", *MISREAD[text].split()]


def main():
    from gtscale.config import load_config
    from gtscale.data import load

    draw = random.Random(0)
    shutil.rmtree(FIXTURES, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["GTSCALE_CACHE"] = str(Path(scratch, "cache"))
        towns = [f"{k},t{k},{draw.random():.3f},{175 * 10**10 + 9000 * k},{k % 2},{'abc'[k % 3]}\n" for k in range(30)]
        Path("towns.csv").write_text("".join(["Unnamed: 0,id,size,seen,train_mask,kind\n", *towns]))
        roads = [f"t{draw.randrange(30)},t{draw.randrange(30)},{draw.randint(1, 4)}\n" for _ in range(60)]
        Path("roads.csv").write_text("".join(["source,target,lanes\n", *roads]))
        job = [*JOB.split(), f"train.epochs={EPOCHS}"]
        _train(job, stop_after=4)
        (run,) = Path("runs").iterdir()
        _command("predict", str(run))
        shutil.copytree(".", FIXTURES, ignore=shutil.ignore_patterns("cache", "store", "*.lock"))
        config = FIXTURES / run / "config.yaml"
        config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))  # Relative paths let the fixtures move.

        _train(job)
        fingerprints = {text: load(load_config(None, misread_job(text)).data).fingerprint for text in MISREAD}
        expected = {"folder": str(run), "losses": losses(run), "fingerprints": fingerprints}
    (FIXTURES / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
