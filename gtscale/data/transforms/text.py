"""Features of free text: its hashed words, or its embedding by a sentence-transformers model."""

from functools import lru_cache
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from gtscale.config import TableFile
from gtscale.data.arrays import Array
from gtscale.data.messages import plural
from gtscale.data.transforms.base import Encoder
from gtscale.errors import UserError, as_user_error

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_UNSPACED = "[\u3040-\u30ff\u3400-\u9fff]\\pM*"
_ACCENTS = "[\u0300-\u036f\ufe00-\ufe0f]"  # With the selectors of a glyph's variants. Other marks may be vowels.
_BETWEEN_WORDS = r"[^\pL\pM\pN_]+"
_PROBE = "A sentence by which the model is recognised: 1, 2, 3."


class HashedText(Encoder):
    """Marks the words of a cell among `buckets` features, by their hashes, and scales the row to length 1."""

    key: ClassVar[str] = "text"

    kind: Literal["hashed_text"] = "hashed_text"
    buckets: int

    @classmethod
    def fit(cls, name: str, summaries: list[None], spec: TableFile) -> Self:
        return cls(name=name, buckets=spec.text_width)

    @property
    def width(self) -> int:
        return self.buckets

    def apply(self, cells: pa.Array) -> csr_array:
        from sklearn.feature_extraction.text import HashingVectorizer

        words = HashingVectorizer(n_features=self.buckets, analyzer=str.split, binary=True, alternate_sign=False)
        coded = pc.dictionary_encode(cells)
        return csr_array(words.transform(_spaced_words(coded.dictionary)), dtype=np.float32)[coded.indices.to_numpy()]

    def __str__(self) -> str:
        return f"words hashed into {plural(self.buckets, 'feature')}"


class EmbeddedText(Encoder):
    """A cell's embedding by a sentence-transformers model, scaled to length 1. An empty cell gets zeros.

    Attributes:
        model: The model's name or folder.
        probe: The model's embedding of a fixed sentence. Other weights under the same name give another.
    """

    key: ClassVar[str] = "text"

    kind: Literal["embedded_text"] = "embedded_text"
    model: str
    probe: list[float]

    @classmethod
    def fit(cls, name: str, summaries: list[None], spec: TableFile) -> Self:
        assert spec.text_model is not None
        return cls(name=name, model=spec.text_model, probe=_embed(spec.text_model, [_PROBE])[0].tolist())

    @property
    def width(self) -> int:
        return len(self.probe)

    def with_model(self, model: str) -> Self:
        """Return this encoder with the model in its present place, or raise `UserError` if that is another model."""
        found = self.model_copy(update={"model": model, "probe": _embed(model, [_PROBE])[0].tolist()})
        self.require_same_model(found)
        return self.model_copy(update={"model": model})

    def require_same_model(self, other: Self) -> None:
        """Raise `UserError` unless `other` embeds text as this encoder of a training graph does."""
        if other.width != self.width or np.linalg.norm(np.subtract(other.probe, self.probe)) > 1e-2:
            raise UserError(
                f"The text model {other.model} is not the one that embedded the column {self.name!r} in training, "
                f"which was then at {self.model}. Set the table's text_model to a copy of that one, or train again."
            )

    def apply(self, cells: pa.Array) -> csr_array:
        coded = pc.dictionary_encode(cells)
        texts = coded.dictionary.to_pylist()
        vectors = _embed(self.model, texts) * np.array([[text != ""] for text in texts])
        return csr_array(vectors[coded.indices.to_numpy()])

    def __str__(self) -> str:
        return f"{plural(self.width, 'feature')} from {self.model}"


def _spaced_words(texts: pa.Array) -> list[str]:
    """Return each text as its words, in lower case and without accents, with spaces between them."""
    texts = pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(texts, "NFKD")), _ACCENTS, "")
    texts = pc.replace_substring_regex(texts, _UNSPACED, r" \0 ")
    return list(pc.replace_substring_regex(texts, _BETWEEN_WORDS, " ").to_pylist())


def _embed(model: str, texts: list[str]) -> Array:
    return load_model(model).encode(texts, normalize_embeddings=True, show_progress_bar=False).astype(np.float32)


@lru_cache(maxsize=2)  # The node tables and the edge tables may each have one.
def load_model(model: str) -> Any:
    """Return the sentence-transformers model of this name or in this folder. `cache_clear` frees its memory."""
    with as_user_error("text_model needs sentence-transformers", "Run pip install sentence-transformers.", ImportError):
        from sentence_transformers import SentenceTransformer

    fix = "Give text_model the name of a sentence-transformers model or, with no network, the folder of a copy."
    with as_user_error(f"Cannot load the text model {model}", fix, OSError, ValueError):
        return SentenceTransformer(model)
