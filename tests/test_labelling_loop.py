"""The example that suggests nodes, asks a labeller and trains again."""

import runpy
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import gtscale
from tests.conftest import ROOT

TOPICS = {"cooking": "soup oven bread butter", "football": "goal striker referee penalty"}
JOB = "train.epochs=15 data.nodes.text_width=64 parallel.strategy=single parallel.cluster=cpu.json"


@pytest.fixture
def truth(command):
    """Write 80 texts, of which the first 24 have labels. The last are marked for testing, but have none."""
    random, truth = np.random.default_rng(0), pd.Series(list(TOPICS) * 40)
    texts = ["=" + " ".join(random.choice(TOPICS[topic].split(), 5)) for topic in truth]
    split = ["train"] * 4 + ["val"] * 10 + ["test"] * 10 + [""] * 26 + ["test"] * 30
    nodes = pd.DataFrame({"text": texts, "label": truth.where(truth.index < 24), "split": split})
    nodes.to_csv("nodes.csv", index_label="id")
    pd.DataFrame({"source": range(78), "target": range(2, 80)}).to_csv("edges.csv", index=False)
    return truth


def run_example(monkeypatch, flags=""):
    words = f"loop nodes.csv edges.csv {JOB} --rounds 1 --budget 6 --confident 4 {flags}"
    monkeypatch.setattr(sys, "argv", words.split())
    runpy.run_path(str(ROOT / "examples" / "labelling_loop.py"), run_name="__main__")
    return pd.read_csv("loop/labels.csv")


def assert_new_labels_only_train(labels):
    used = gtscale.load("loop/round-1").predict(labels=True)
    assert used["split"].isin(["val", "test"]).tolist() == [4 <= node < 24 for node in range(80)]
    assert (used["split"] == "train").tolist() == (labels["label"].notna() & ~labels.index.isin(range(4, 24))).tolist()


def test_it_waits_for_a_file_to_be_filled_in_and_records_who_gave_each_label(truth, monkeypatch):
    with pytest.raises(SystemExit, match=r"Fill in the column label of loop/questions-1\.csv with cooking, football"):
        run_example(monkeypatch)
    questions = pd.read_csv("loop/questions-1.csv")
    assert questions["text"].str.startswith("'=").all()

    questions.assign(label="tennis").to_csv("loop/questions-1.csv", index=False)
    with pytest.raises(SystemExit, match="'tennis', which is none of"):
        run_example(monkeypatch)
    answers = ["", *truth[questions["row"][1:]].str.title()]
    questions.assign(label=answers)[::-1].to_csv("loop/questions-1.csv", sep=";", index=False)
    labels = run_example(monkeypatch)

    counts = {"given": 24, "the file of questions": 5, "model-labelled: the graph model": 8}
    assert labels["labelled_by"].value_counts().to_dict() == counts
    assert (labels["label"] == truth).sum() == 37
    assert_new_labels_only_train(labels)


@pytest.mark.slow
def test_a_language_model_gives_its_likeliest_class(truth, monkeypatch):
    """The model is a tiny T5 in a folder, which has learned to name a topic after reading one of its words."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["pad", "other", *TOPICS, *" ".join(TOPICS.values()).split()]
    splitter = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "other"))
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="pad", model_input_names=["input_ids", "attention_mask"]
    )
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=len(words), decoder_start_token_id=0, **sizes)
    )
    texts = pd.read_csv("nodes.csv")["text"] + " ? " * 9 + "cooking ? football"
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        answers = tokenizer(truth.tolist(), return_tensors="pt").input_ids
        model(**tokenizer(texts.tolist(), return_tensors="pt"), labels=answers).loss.backward()
        optimizer.step()
    model.save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")

    labels = run_example(monkeypatch, "--language-model tiny")
    answered = labels["labelled_by"] == "model-labelled: tiny"
    assert answered.sum() == 6 and (labels["label"] == truth)[answered].all()
    assert_new_labels_only_train(labels)
