"""Learn from few labels: suggest nodes, ask a labeller, add the model's most confident answers, and train again.

    python examples/labelling_loop.py nodes.csv edges.csv --out loop
    python examples/labelling_loop.py nodes.csv edges.csv --out loop --language-model google/flan-t5-base

nodes.csv has the columns id, text, label and split, of which most nodes leave the last two empty. edges.csv has the
columns source and target. Without a language model, each round writes a file for you to fill in, and the same command
then goes on. loop/labels.csv ends up with every label and who gave it.
"""

import argparse
import csv
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd
import torch

import gtscale

JOB = {
    "data": {"nodes": {"id": "id", "label": "label", "split": "split", "text": ["text"]}, "undirected": True},
    "model": {"conv": "gcn", "block": "plain", "layers": 2, "hidden": 64, "dropout": 0.5},
    "train": {"epochs": 60, "lr": 0.01},
}
OWN_LABEL = "model-labelled: the graph model"

# It is given some nodes' rows, the classes and the round's number. It returns a class for each row, or "" for none.
Labeller = Callable[[pd.DataFrame, list[str], int], Sequence[str]]


def read_table(path: Path, *columns: str) -> pd.DataFrame:
    """Read a table that has these columns, as text and without its empty rows."""
    try:
        table = pd.read_csv(path, sep=None, engine="python", dtype=str, encoding="utf-8-sig", keep_default_na=False)
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"Cannot read {path} ({error}). Save it as CSV in UTF-8, with the columns' names in its first row.")
    table = table.rename(columns=lambda name: name.strip().lower()).fillna("").map(str.strip)
    if missing := [name for name in columns if name not in table]:
        sys.exit(f"{path} has no column {missing[0]}. Its first row must name {', '.join(columns)}.")
    return table[(table != "").any(axis=1)].reset_index(drop=True)


def from_file(folder: Path) -> Labeller:
    """Return a labeller that writes its questions to a file, and stops until someone has answered them there."""

    def label(nodes: pd.DataFrame, classes: list[str], round_: int) -> list[str]:
        path = folder / f"questions-{round_}.csv"
        if not path.exists():  # A spreadsheet would run a cell that starts like a formula.
            shown = nodes[["id", "text"]].replace(r"^(?=\s*[-+=@])", "'", regex=True)
            shown.assign(label="").to_csv(path, index_label="row", encoding="utf-8-sig")
        answers = read_table(path, "row", "label")
        by_row = dict(zip(answers["row"].astype(int), answers["label"], strict=True))
        if not any(by_row.values()):
            sys.exit(f"Fill in the column label of {path} with {', '.join(classes)}, and run this command again.")
        spellings = {name.casefold(): name for name in ["", *classes]}
        if unknown := [answer for answer in by_row.values() if answer.casefold() not in spellings]:
            sys.exit(f"{path} has the label {unknown[0]!r}, which is none of {', '.join(classes)}. Correct it.")
        if by_row.keys() - set(nodes.index):
            sys.exit(f"{path} answers other questions than this round's. Give the earlier settings, or another --out.")
        return [spellings[by_row.get(row, "").casefold()] for row in nodes.index]

    return label


def from_language_model(name: str) -> Labeller:
    """Return a labeller that asks an instruction-tuned model such as FLAN-T5, and takes its likeliest class."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name).eval()

    @torch.no_grad()
    def likeliest(text: str, classes: list[str]) -> str:
        question = f"{text[:1000]}\n\nWhich topic is this text about?\nOPTIONS:\n- " + "\n- ".join(classes)
        read = model.get_encoder()(**tokenizer(question, return_tensors="pt"))[0].expand(len(classes), -1, -1)
        answers = tokenizer(classes, padding=True, return_tensors="pt")
        logits = model(encoder_outputs=(read,), labels=answers.input_ids).logits
        likelihoods = logits.log_softmax(2).gather(2, answers.input_ids[..., None])[..., 0] * answers.attention_mask
        return classes[int(likelihoods.sum(1).argmax())]

    return lambda nodes, classes, _: [likeliest(text, classes) for text in nodes["text"]]


def add_labels(nodes: pd.DataFrame, labels: pd.Series, labelled_by: str) -> None:
    """Give the rows of `labels` their label. They always train, so no score ever rests on a model's word."""
    labels = labels[labels != ""]
    nodes.loc[labels.index, "label"] = labels
    nodes.loc[labels.index, ["split", "labelled_by"]] = "train", labelled_by


def run_loop(
    nodes: pd.DataFrame, edges: pd.DataFrame, labeller: Labeller, labelled_by: str, options: argparse.Namespace
) -> list[gtscale.Run]:
    """Train, and then label and train again in each round. `nodes` gains the labels, and all runs are returned."""
    classes = sorted(set(nodes["label"]) - {""})
    if "labelled_by" not in nodes:
        nodes["labelled_by"] = nodes["label"].map(lambda label: "given" if label else "")
    row_of = pd.Series(nodes.index, nodes["id"])

    def train(round_: int) -> gtscale.Run:
        output = f"output='{options.out / f'round-{round_}'}'"
        return gtscale.fit(JOB, *options.overrides, output, data={"nodes": nodes, "edges": edges})

    runs = [train(0)]
    for round_ in range(1, options.rounds + 1):
        if (nodes["label"] != "").all():
            break
        asked = row_of[runs[-1].suggest(options.budget)["id"]].to_numpy()
        add_labels(nodes, pd.Series(labeller(nodes.loc[asked], classes, round_), asked), labelled_by)

        # The lowest scores are those of nodes that the model is sure of, and whose neighbours agree.
        surest = runs[-1].suggest().merge(runs[-1].predict(), on="id").sort_values("score", kind="stable")
        surest = surest.set_index(row_of[surest["id"]].to_numpy()).drop(asked)
        add_labels(nodes, surest.groupby("prediction").head(options.confident)["prediction"].astype(str), OWN_LABEL)
        nodes[["id", "label", "split", "labelled_by"]].to_csv(options.out / "labels.csv", index=False)
        runs.append(train(round_))
    return runs


def parse_options(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("nodes", type=Path)
    parser.add_argument("edges", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="changes to the job")
    parser.add_argument("--out", type=Path, default=Path("loop"), help="the folder for the runs and the labels")
    parser.add_argument("--language-model", metavar="NAME", help="a model's name on the Hugging Face hub, or a folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--budget", type=int, default=35, help="questions in each round")
    parser.add_argument("--confident", type=int, default=5, help="own labels to add to each class in each round")
    return parser.parse_intermixed_args(words)


def main() -> None:
    options = parse_options()
    nodes = read_table(options.nodes, "id", "text", "label", "split")
    edges = read_table(options.edges, "source", "target")
    if options.language_model:
        labeller, labelled_by = from_language_model(options.language_model), f"model-labelled: {options.language_model}"
    else:
        labeller, labelled_by = from_file(options.out), "the file of questions"
    for round_, run in enumerate(run_loop(nodes, edges, labeller, labelled_by, options)):
        summary = run.summary
        print(f"round {round_}: {summary['metric']} val {summary['val']}, test {summary['test']}")


if __name__ == "__main__":
    main()
