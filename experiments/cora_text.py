"""Train the default model on the abstracts of Cora's papers, on three random splits.

    python -m experiments.cora_text [--text-model sentence-transformers/all-MiniLM-L6-v2]

The graph is read from graphs/cora-text under $GTSCALE_TEST_DATA. The words are hashed unless a text model is given.
"""

import subprocess
import sys
from pathlib import Path

import pandas as pd

from experiments.support import harness


def write_node_table(source: Path, path: Path) -> None:
    """Join the two files that hold a line for each paper."""
    abstracts, topics = ((source / name).read_text().splitlines() for name in ("data.txt", "group.txt"))
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"abstract": pd.Series(abstracts), "topic": pd.Series(topics)}).to_csv(path, index_label="id")


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--text-model", help="the name or folder of a sentence-transformers model")
    options = parser.parse_args()

    source, nodes = harness.data_folder() / "graphs" / "cora-text", options.out / "cora_text" / "papers.csv"
    if not nodes.exists():
        write_node_table(source, nodes)
    job = [f"data.edges.path='{source / 'graph.txt'}'", "data.edges.header=false", "data.undirected=true"]
    job += [f"data.nodes.path='{nodes}'", "data.nodes.label=topic", "data.nodes.text=abstract"]
    if options.text_model:
        job.append(f"data.nodes.text_model='{options.text_model}'")
    out = nodes.parent / ("embedded" if options.text_model else "hashed")
    subprocess.run([sys.executable, "-m", "gtscale", "sweep", *job, "data.split=0,1,2", f"--out={out}"], check=True)


if __name__ == "__main__":
    main()
