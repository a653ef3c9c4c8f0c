"""Numbers as people write them: `0.5` or `0,5`, `1,234.5` or `1.234,5`, `yes`, `N/A`."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from gtscale.data.arrays import Array

MISSING = ("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", r"\n", "?", "-")
NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
LIST_SEPARATOR = r"\s*[,;]\s*|\s+"
_ITEM = r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan)"
BARE_LIST = f"(?i)^{_ITEM}(({LIST_SEPARATOR}){_ITEM})+$"  # Such as `0.5,1.5`, but also `2,7` and `1 000`.
AMBIGUOUS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"

_WORDS = {
    **dict.fromkeys(MISSING, "nan"),
    **dict.fromkeys(("true", "yes", "t", "y"), "1"),
    **dict.fromkeys(("false", "no", "f", "n"), "0"),
}
_EMPTY, _NULL = pa.array(["", None], pa.large_string())  # Making them anew takes longer than parsing a short column.
_GROUP_MARK = {".": ",", ",": "."}
_SPACERS = " '\u00a0\u202f\u2019"


class NumberFormat:
    """The way that one file writes numbers. Its decimal `mark` is the user's choice, or the first that is proved.

    Where only values such as `1.234` need one, it is that of the training graph's file, which is `trained`.

    Attributes:
        assumed: Such a value, if `trained` has made its mark a separator of thousands.
    """

    def __init__(self, mark: str | None, separator: str | None, trained: str | None = None) -> None:
        self.mark, self._trained = mark, trained
        self.assumed: str | None = None
        # A spreadsheet that separates cells with semicolons writes decimal commas, and may group digits with points.
        self.is_continental = separator == ";"

    def find_mark(self, columns: dict[str, pa.Array]) -> tuple[str, int] | None:
        """Set `mark` if these text columns prove it. Return the column and row of a value left in doubt, if any."""
        if self.mark is not None:
            return None
        every = pa.chunked_array(columns.values(), pa.large_string())  # One search is far quicker than one a column.
        marked = every.filter(pc.match_substring_regex(every, "[.,]")).combine_chunks()
        doubtful = pc.match_substring_regex(marked, AMBIGUOUS)
        for mark in ".,":
            proof = f"{_with_decimals(mark)}|^[-+]?[1-9]\\d{{0,2}}({re.escape(_GROUP_MARK[mark])}\\d{{3}}){{2,}}$"
            if _any(pc.and_not(pc.match_substring_regex(marked, proof), doubtful)):
                self.mark = mark
                return None
        if self._trained is not None and _any(doubtful):
            grouped = marked.filter(pc.and_(doubtful, pc.match_substring(marked, _GROUP_MARK[self._trained])))
            self.mark, self.assumed = self._trained, next(iter(grouped[:1].to_pylist()), None)
            return None
        # Outside such a spreadsheet's file, 1.234 is taken at its word.
        doubts = doubtful if self.is_continental else pc.and_(doubtful, pc.match_substring(marked, ","))
        if _any(doubts):
            place = pc.index(every, marked.filter(doubts)[0]).as_py()
            column, row = divmod(place, len(every) // len(columns))
            return list(columns)[column], row
        if _any(doubtful):
            self.mark = "."
        return None

    def parse(self, cells: pa.Array) -> tuple[Array, Array | None]:
        """Return the values, with NaN where one is missing, and a mask of the cells that are not numbers, if any."""
        if self.mark != ",":
            try:
                filled = pc.if_else(pc.equal(cells, _EMPTY), _NULL, cells)
                return filled.cast(pa.float64()).to_numpy(zero_copy_only=False), None
            except pa.ArrowInvalid:
                pass
        coded = pc.dictionary_encode(cells.fill_null(""))  # Words and flags have few spellings.
        spelled, codes = self._respelled(coded.dictionary), coded.indices.to_numpy()
        values = spelled.cast(pa.float64()).to_numpy(zero_copy_only=False)[codes]
        return values, spelled.is_null().to_numpy(zero_copy_only=False)[codes] if spelled.null_count else None

    def _respelled(self, cells: pa.Array) -> pa.Array:
        """Return the cells as a program would write them, with null for those that are not numbers."""
        mark = self.mark or "."
        text = pc.replace_substring(pc.utf8_lower(cells.cast(pa.string())), "\u2212", "-")
        grouped = pc.match_substring_regex(text, f"^[-+]?{_groups(mark)}({re.escape(mark)}\\d*)?$")
        text = pc.if_else(grouped, pc.replace_substring_regex(text, f"[{_GROUP_MARK[mark]}{_SPACERS}]", ""), text)
        if mark == ",":  # A point that is still there is out of place, and must not pass as a decimal mark.
            text = pc.replace_substring(pc.replace_substring(text, ".", "!"), ",", ".")
        word = pc.index_in(text, pa.array(list(_WORDS)))
        valid = pc.match_substring_regex(text, NUMBER)
        return pc.coalesce(pa.array(list(_WORDS.values())).take(word), pc.if_else(valid, text, None))


def _groups(mark: str) -> str:
    return f"[1-9]\\d{{0,2}}([{_GROUP_MARK[mark]}{_SPACERS}]\\d{{3}})+"


def _with_decimals(mark: str) -> str:
    return f"^[-+\u2212]?(\\d*|{_groups(mark)}){re.escape(mark)}\\d+([eE][-+]?\\d+)?$"


def _any(mask: pa.Array) -> bool:
    return bool(pc.any(mask).as_py())
