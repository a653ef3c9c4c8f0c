"""Run examples/labelling_loop.py on cora-text, with a language model, the true labels and no answers as labellers.

    python -m experiments.labelling_loop [--language-model google/flan-t5-base]

It starts from three training labels for each topic, 140 validation labels and 1,000 test labels.
"""

import runpy
import shutil

import pandas as pd

from experiments.support import harness

# The data numbers its topics. These names of Cora's were matched to the numbers by each topic's commonest words.
TOPICS = [
    "neural networks",
    "reinforcement learning",
    "probabilistic methods",
    "learning theory",
    "genetic algorithms",
    "case-based reasoning",
    "rule learning",
]


def papers_and_citations() -> tuple[pd.DataFrame, pd.DataFrame, pd.Series]:
    """Return the example's two tables, and the true topics, most of which the first table hides."""
    source = harness.data_folder() / "graphs" / "cora-text"
    texts, groups = (pd.Series((source / name).read_text().splitlines()) for name in ("data.txt", "group.txt"))
    truth = groups.map(lambda group: TOPICS[int(group)] if group.strip() else "").reindex(texts.index, fill_value="")
    nodes = pd.DataFrame({"id": texts.index.astype(str), "text": texts, "label": "", "split": ""})
    shuffled = truth[truth != ""].sample(frac=1, random_state=0)
    train = shuffled.groupby(shuffled).head(3).index
    others = shuffled.index.drop(train)
    for split, rows in {"train": train, "val": others[:140], "test": others[140:1140]}.items():
        nodes.loc[rows, "label"], nodes.loc[rows, "split"] = truth[rows], split
    return nodes, pd.read_csv(source / "graph.txt", sep=r"\s+", names=["source", "target"], dtype=str), truth


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--language-model", default="google/flan-t5-base")
    options = parser.parse_args()
    example, rows = runpy.run_path(str(harness.ROOT / "examples" / "labelling_loop.py")), []
    given, edges, truth = papers_and_citations()
    labellers = {
        f"model-labelled: {options.language_model}": example["from_language_model"](options.language_model),
        "the true labels": lambda asked, _classes, _round: truth[asked.index].tolist(),
        "no answers": lambda asked, _classes, _round: [""] * len(asked),
    }
    for number, (name, labeller) in enumerate(labellers.items()):
        nodes, out = given.copy(), options.out / "labelling_loop" / str(number)
        shutil.rmtree(out, ignore_errors=True)
        settings = example["parse_options"](["nodes", "edges", f"--out={out}"])
        runs = example["run_loop"](nodes, edges, labeller, name, settings)
        right = (nodes["label"] == truth)[truth != ""].groupby(nodes["labelled_by"]).mean()
        scores = {f"round {round_}": (run.summary or {})["test"] for round_, run in enumerate(runs)}
        shares = {"answers right": right.get(name), "own labels right": right[example["OWN_LABEL"]]}
        rows.append({"labeller": name} | shares | scores)
    harness.report(rows, options.out / "labelling_loop.csv")


if __name__ == "__main__":
    main()
