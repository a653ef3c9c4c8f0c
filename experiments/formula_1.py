"""Train on Formula 1's seasons up to 2018, and predict the podiums of all later races with one command.

    python -m experiments.formula_1 [--seeds N]

A node is one driver's entry in one race, and has only what is known before the start. An edge brings it the result of
an earlier entry of the same driver or team, so nothing reaches a node from its own race or a later one. The baseline
is the starting grid. The tables are read from graphs/formula-1 under $GTSCALE_TEST_DATA.
"""

import subprocess
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, roc_auc_score

from experiments.support import harness

LAST_TRAINING_SEASON, LAST_VALIDATION_SEASON = 2015, 2018
HISTORY = 10  # earlier entries of a driver, and earlier races of a team
JOB = """
data:
  nodes:
    path: entries-2018.csv
    id: resultId
    label: podium
    split: fold
    features: [grid, inverse_grid, round]
    categorical: [constructorRef, circuitRef, nationality]
    dates: [date, dob]
  edges: {path: history-2018.csv, features: [place, inverse_place, podium, finished, ago], categorical: [kind]}
  standardize: true
  undirected: false
model: {layers: 2, hidden: 32, heads: 4}
train: {epochs: 150, metric: average_precision}
"""


def race_entries(folder: Path) -> pd.DataFrame:
    """Join the tables into a row for each entry, in the order of time."""

    def table(name: str, columns: str) -> pd.DataFrame:
        return pd.read_csv(folder / f"{name}.csv", usecols=columns.split(), na_values=[r"\N"])

    entries = (
        table("results", "resultId raceId driverId constructorId grid position positionOrder")
        .merge(table("races", "raceId year round circuitId date"))
        .merge(table("drivers", "driverId dob nationality"))
        .merge(table("constructors", "constructorId constructorRef"))
        .merge(table("circuits", "circuitId circuitRef"))
        .sort_values(["date", "resultId"], ignore_index=True)
    )
    # A grid place of 0 or none is a start from the pit lane, or no start.
    last = entries.groupby("raceId").resultId.transform("size")
    grid = entries.grid.where(entries.grid > 0, last)
    seasons = [entries.year <= LAST_TRAINING_SEASON, entries.year <= LAST_VALIDATION_SEASON]
    return entries.assign(
        grid=grid,
        inverse_grid=1 / grid,
        podium=(entries.positionOrder <= 3).astype(int),
        fold=np.select(seasons, ["train", "val"], "test"),
    )


def history(entries: pd.DataFrame) -> pd.DataFrame:
    """Return the edges from earlier entries to later ones, each with the earlier one's result."""
    found = []
    for kind, key in (("driver", "driverId"), ("team", "constructorId")):
        numbered = entries.assign(race=entries.groupby(key).date.rank(method="dense"))
        for ago in range(1, HISTORY + 1):
            later = numbered[[key, "resultId"]].assign(race=numbered.race - ago).rename(columns={"resultId": "target"})
            found.append(numbered.merge(later, on=[key, "race"]).assign(kind=kind, ago=ago))
    edges = pd.concat(found).rename(columns={"resultId": "source", "positionOrder": "place"})
    edges = edges.assign(inverse_place=1 / edges.place, finished=edges.position.notna().astype(int))
    return edges[["source", "target", "kind", "ago", "place", "inverse_place", "podium", "finished"]]


def scores(entries: pd.DataFrame, ranking: pd.Series) -> dict[str, float]:
    """Score a ranking of the entries, also by how many of each race's first three it puts on the podium."""
    picked = ranking.groupby(entries.raceId).rank(ascending=False, method="first") <= 3
    return {
        "ROC-AUC": roc_auc_score(entries.podium, ranking),
        "average precision": average_precision_score(entries.podium, ranking),
        "share of podiums named": entries.podium[picked].mean(),
    }


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="how many (default: 3)")
    options = parser.parse_args()
    (folder := options.out / "formula-1").mkdir(parents=True, exist_ok=True)
    entries = race_entries(harness.data_folder() / "graphs" / "formula-1")
    for name, known in (("2018", entries[entries.year <= LAST_VALIDATION_SEASON]), ("now", entries)):
        known.drop(columns=["position", "positionOrder"]).to_csv(folder / f"entries-{name}.csv", index=False)
        history(known).to_csv(folder / f"history-{name}.csv", index=False)
    (folder / "job.yaml").write_text(JOB)

    later, by_seed = entries[entries.fold == "test"].set_index("resultId"), []
    for seed in range(options.seeds):
        for command in (
            f"train job.yaml train.seed={seed} output=run-{seed}",
            f"predict run-{seed} --new-graph data.nodes.path=entries-now.csv data.edges.path=history-now.csv",
        ):
            subprocess.run([sys.executable, "-m", "gtscale", *command.split()], cwd=folder, check=True)
        predictions = pd.read_csv(folder / f"run-{seed}" / "new-predictions.csv", index_col="id")
        by_seed.append(scores(later, predictions.score_1[later.index]))

    print(f"{len(later):,} entries in {later.raceId.nunique()} races, from {later.year.min()} to {later.year.max()}")
    rows: list[harness.Row] = [{"ranking": "starting grid", **scores(later, -later.grid)}]
    rows += [{"ranking": f"seed {seed}", **found} for seed, found in enumerate(by_seed)]
    rows.append({"ranking": "mean of the seeds", **{key: fmean(one[key] for one in by_seed) for key in by_seed[0]}})
    harness.report(rows, options.out / "formula_1.csv")


if __name__ == "__main__":
    main()
