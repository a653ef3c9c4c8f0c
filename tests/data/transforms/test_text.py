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


def test_a_text_model_without_the_extra_names_it(prepare, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(UserError, match=r"gtscale\[text\]"):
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
