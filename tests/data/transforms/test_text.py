import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from scipy import sparse
from sklearn.utils import murmurhash3_32

from gtscale.config import DataConfig
from gtscale.data import load
from gtscale.data.transforms import text
from gtscale.errors import UserError
from tests.commands import QUICK
from tests.data.helpers import dense, write


def test_words_are_hashed_sparsely_whatever_their_case_and_accents(prepare):
    cells = ["Cheap, CHEAP café!\nplan B", r"\N", "東京 2024", "[urgent] cheap"]
    words = [{"cheap", "cafe", "plan", "b"}, set(), {"東", "京", "2024"}, {"urgent", "cheap"}]
    expected = np.zeros((4, 4096))
    for row, found in zip(expected, words, strict=True):
        row[[abs(murmurhash3_32(word)) % 4096 for word in found]] = max(1, len(found)) ** -0.5
    data = prepare(cells, text="c")
    assert sparse.issparse(data.features)
    np.testing.assert_allclose(dense(data.features), expected, rtol=1e-6)
    np.testing.assert_array_equal(
        dense(prepare(pa.array([None, cells[0]]), data).features), dense(data.features)[[1, 0]]
    )


def test_vowel_signs_and_voicing_marks_tell_words_apart(prepare):
    rows = dense(prepare(["किताब", "कुतुब", "がき", "かき", "か\u3099き", "snake_case"], text="c").features)
    assert np.count_nonzero(rows, axis=1).tolist() == [1, 1, 2, 2, 2, 1]
    assert [rows[0] @ rows[1], rows[2] @ rows[3], rows[2] @ rows[4]] == pytest.approx([0, 0.5, 1])


def test_a_text_model_without_the_extra_names_it(prepare, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(UserError, match="pip install sentence-transformers"):
        prepare(["a"], text="c", text_model="any")


def save_model(folder, seed):
    """Save a model that averages random vectors of four words."""
    library = pytest.importorskip("sentence_transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0, "red": 1, "green": 2, "blue": 3}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    vectors = torch.randn(4, 6, generator=torch.Generator().manual_seed(seed))
    layer = pytest.importorskip("sentence_transformers.models").StaticEmbedding(tokenizer, vectors)
    library.SentenceTransformer(modules=[layer], device="cpu").save(str(folder), create_model_card=False)
    return vectors.numpy()


@pytest.mark.slow
def test_text_is_embedded_and_the_model_is_recognised(prepare, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vectors = save_model(tmp_path / "model", seed=0)
    trained = prepare(["red blue", "", "green"], text="c", text_model="model")
    means = np.stack([vectors[[1, 3]].mean(0), vectors[2]])
    np.testing.assert_allclose(trained.features[[0, 2]], means / np.linalg.norm(means, axis=1)[:, None], atol=1e-6)
    assert not trained.features[1].any()

    monkeypatch.chdir("/")
    np.testing.assert_allclose(prepare(["green"], trained).features, trained.features[2:], atol=1e-6)
    shutil.move(tmp_path / "model", tmp_path / "moved")
    with pytest.raises(UserError, match="Cannot load the text model"):
        prepare(["green"], trained)
    moved = prepare(["green"], trained, text_model=tmp_path / "moved")
    np.testing.assert_allclose(moved.features, trained.features[2:], atol=1e-6)
    save_model(tmp_path / "model", seed=1)
    with pytest.raises(UserError, match="is not the one that embedded the column 'c'"):
        prepare(["green"], trained)


@pytest.mark.slow
def test_the_fingerprint_follows_the_text_and_not_the_last_bits_of_its_embedding(tmp_path, monkeypatch):
    def prepared(store, words):
        edges = {"path": write(tmp_path / "e.csv", f"src,dst,note\na,b,{words}\n"), "text": "note"}
        return load(DataConfig(edges=edges | {"text_model": tmp_path / "model"}, store=tmp_path / store))

    save_model(tmp_path / "model", seed=0)
    here, other_text = prepared("a", "red"), prepared("b", "blue")
    monkeypatch.setattr(text, "_embed", lambda *args, embed=text._embed: embed(*args) * np.float32(1 + 1e-6))
    elsewhere = prepared("c", "red")
    assert not np.array_equal(here.edge_features, elsewhere.edge_features)
    assert here.fingerprint == elsewhere.fingerprint != other_text.fingerprint


@pytest.mark.slow
def test_a_run_notices_another_text_model_or_date_order(tmp_path, command):
    rows = "".join(f"{k},{['red', 'blue'][k % 2]},{k % 2},{k % 5 + 1}/{k % 7 + 1}/2024\n" for k in range(20))
    write(tmp_path / "n.csv", "id,note,y,day\n" + rows)
    write(tmp_path / "e.csv", "src,dst\n0,1\n")
    save_model(tmp_path / "model", seed=0)
    keys = "path=n.csv label=y text=note text_model=model dates=day date_order=dmy"
    train = f"gtscale train data.edges=e.csv {' '.join(f'data.nodes.{x}' for x in keys.split())} {QUICK} output=run"
    assert command(train).status == command("gtscale predict run --out p.csv").status == 0
    assert "has changed since" in command("gtscale predict run data.nodes.date_order=mdy --out q.csv").err
    save_model(tmp_path / "model", seed=1)
    for line in (train, "gtscale predict run --out q.csv"):
        assert "is not the one that embedded the column 'note'" in command(line).err
