"""Train the tuned link config on citeseer-links with three seeds, and list its scores.

    python -m experiments.link_scores [--seeds N] [OVERRIDE ...]

The graph and its links are read from graphs/ under $GTSCALE_TEST_DATA. The runs stay in the output folder, so the same
command goes on where it was interrupted.
"""

import subprocess
import sys
from statistics import fmean, stdev

from experiments.support import harness
from gtscale.config import load_config

CONFIG = harness.ROOT / "configs" / "citeseer-links.yaml"


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, choices=range(2, 11), default=3, help="how many (default: 3)")
    parser.add_argument("overrides", nargs="*", help="changes to the config")
    options = parser.parse_args()
    graphs, folder = harness.data_folder() / "graphs", options.out / "link-scores"
    tables = load_config(CONFIG).data.links.paths
    job = [str(CONFIG), f"data.root='{graphs}'", "data.download=false", *options.overrides]
    job += [f"data.links.{key}='{graphs / path.relative_to('data')}'" for key, path in tables.items()]
    job.append(f"train.seed={','.join(map(str, range(options.seeds)))}")
    subprocess.run([sys.executable, "-m", "gtscale", "sweep", *job, f"--out={folder}"], check=True)

    runs = harness.read_csv(folder / "results.csv")
    rows = []
    for split in ("val", "test"):
        scores = {f"seed {run['train.seed']}": float(run[split]) for run in runs}
        spread = {"mean": fmean(scores.values()), "deviation": stdev(scores.values())}
        rows.append({"split": split, "metric": runs[0]["metric"], **scores, **spread})
    harness.report(rows, options.out / "link-scores.csv")


if __name__ == "__main__":
    main()
