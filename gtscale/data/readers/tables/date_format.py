"""Dates as people write them: `2024-03-31`, `31.03.2024`, `3/31/24 2:15 PM`, `31 Mar 2024`."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtscale.data.arrays import Array
from gtscale.data.readers.tables.batch import Batch
from gtscale.data.transforms.dates import DAY

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:end]: k for k, name in enumerate(_MONTHS.split(), 1) for end in (3, 4, None)}
# The orders that a day of each shape may have. Y is a number of four digits, n a shorter one, and M a month's name.
_FIXED = {"Ynn": "ymd", "YMn": "ymd", "nMY": "dmy", "nMn": "dmy", "MnY": "mdy", "Mnn": "mdy"}
_FIXED |= {"Yn": "ym", "YM": "ym", "nY": "my", "MY": "my", "Y": "y"}
_OPEN = {"nnY": ("dmy", "mdy"), "nnn": ("dmy", "mdy", "ymd"), "nMn": ("ymd",)}
# What says nothing in `sunday, 31st of march` and `20240331.0`.
_FILLERS = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|\bof\b|(?<=\d{4})\.0+$")
_PART = re.compile(r"[0-9]+|[^-0-9\s./,'年月日]+")  # `31`, `mar` and `24` in `31-mar-24`
_EIGHT_DIGITS = re.compile(r"^(\d{4})(\d\d)(\d\d)$")  # `20240331`
_YEAR_AND_FRACTION = re.compile(r"\d{4}[.,]0*[1-9]\d*")  # `2024.1`, which may have been October
# `1711894500` or `1711894500000`, but not `202403311415`
_UNIX_TIME = re.compile(r"(?P<seconds>\d{9,10})(\.\d+)?|(?P<thousands>\d{10}|(?!19|20)\d{9})\d{3}(\.0+)?")
_LATE_UNIX_TIME = 1.9e9  # From 2030 on, its digits are more likely those of a date and an hour.
_FEW_PROOFS = 0.05  # Of dates that are spread over the month, three in five show their order.
_SHORT_YEAR = re.compile(r"\d\d?\W+\w+\W+\d\d|[a-z]+\W+\d\d?\W+\d\d")  # `3/31/24` or `mar 31, 24`
# `14:15`, `2:15 pm` or `14:15:00.25`
_CLOCK = (
    r"(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d)(?:[.,]\d+)?)? ?(?:(?P<half>[ap])\.?m\.?)?"
)
_ZONE = r"(?:z|utc|[a-z]{2,3}t)? ?(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"  # `cet`, `+02:00`
_DAY_AND_TIME = rf"(?s)^(?P<day>.*?)(?:[ t,]+(?:at )?{_CLOCK} ?{_ZONE}(?P<year> \d{{4}})?)?$"  # It matches any text.
_EPOCH = datetime(1970, 1, 1)
_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# Databases write the years 1 and 9999 for "never" and "not yet".
_EARLIEST, _LATEST = ((datetime(year, 1, 1) - _EPOCH).total_seconds() for year in (2, 9999))


class DateFormat:
    """The way that the column `name` writes dates.

    Where `01/02/2024` needs an order of day and month, that is the `chosen` one. Failing that, it is the first that
    any of the column's `batches()` proves, and then the one of the training graph's file, which is `trained`.

    Attributes:
        order: "dmy", "mdy" or "ymd", or None while it has not been needed.
    """

    def __init__(
        self, name: str, batches: Callable[[], Iterable[Batch]], chosen: str | None, trained: str | None = None
    ) -> None:
        self._name, self._batches, self._trained = name, batches, trained
        self.order, self._is_confirmed = chosen, chosen is not None
        self._cause = ""  # For messages, what has shown the order, unless the user chose it.

    def seconds(self, batch: Batch) -> Array:
        """Return the batch's dates as whole seconds since 1970 in UTC, with NaN where one is missing."""
        cells = batch.columns[self._name]
        if pa.types.is_date(cells.type):
            cells = cells.cast(pa.timestamp("ms"))
        elif not pa.types.is_timestamp(cells.type):
            cells = batch.words(self._name)
            with suppress(pa.ArrowInvalid):  # Arrow reads ISO 8601 itself, many times faster.
                cells = pc.if_else(pc.equal(cells, ""), None, cells).cast(pa.timestamp("us"))
        if pa.types.is_timestamp(cells.type):
            whole = cells.cast(pa.int64()).fill_null(0).to_numpy() // _TICKS[cells.type.unit]
            seconds = np.where(cells.is_null().to_numpy(zero_copy_only=False), np.nan, whole)
        else:
            days, codes, times = _split(cells)
            first_rows = np.unique(codes, return_index=True)[1]
            starts = [self._start(day, batch, row) for day, row in zip(days, first_rows.tolist(), strict=True)]
            seconds = np.array(starts)[codes] + times
        return np.where((seconds >= _EARLIEST) & (seconds < _LATEST), seconds, np.nan)

    def _start(self, day: str, batch: Batch, row: int) -> float:
        """Return the time at which `day` starts. It stands in this `row` of the `batch`."""
        key = f"{batch.key}.date_order"
        if not (readings := _readings(day)):
            raise batch.error(self._name, row, _why_not_a_date(day))
        if self.order is None and _needs_order(readings):
            self.order = self._proven_order(day) or self._trained
            if self.order is None:
                choices = " or ".join(f"{key}={order}" for order in readings)
                problem = "may have the day or the month first" if "dmy" in readings else "must have the year first"
                raise batch.error(self._name, row, f"{problem}, and no other row tells. Set {choices}.")
            self._cause = self._cause or "which the training table had"
        start = readings.get(self.order or "dmy", readings.get("any"))
        if start is None:
            cause = self._cause or f"as {key} says"
            problem = f"is not a date in the order {self.order}, {cause}. Write all dates one way, or set {key}."
            raise batch.error(self._name, row, problem)
        if not self._is_confirmed and (doubt := self._doubt(day, start, key)):
            self._is_confirmed = True
            read = np.datetime64(int(start // DAY), "D")
            batch.reading.warn(f"{batch.path}, column {self._name!r}: {day!r} is read as {read}, {doubt}")
        return start

    def _doubt(self, day: str, start: float, key: str) -> str | None:
        """Return the end of a warning if `day` may mean another time than `start`."""
        if _UNIX_TIME.fullmatch(day) and start >= _LATE_UNIX_TIME:
            return (
                "since it is taken for Unix time. If its digits are a date and an hour, write it like 2024-03-31 14:00."
            )
        if not _SHORT_YEAR.fullmatch(day):
            return None
        year_first = f" If the year comes first, set {key}=ymd." if "ymd" in _readings(day) else ""
        return (
            f"and every year of two digits as one from 1969 to 2068.{year_first} If the century is wrong, write four "
            f"digits. Otherwise {key}={self.order or 'dmy'} confirms it."
        )

    def _proven_order(self, doubtful: str) -> str | None:
        """Return the order of the column's first date that is valid only with the day first, or the month first.

        Most real dates are such. If hardly any that are written like the `doubtful` one are, a warning says so.
        """
        rows = 0
        for batch in self._batches():
            if pa.types.is_temporal(batch.columns[self._name].type):
                continue
            days, codes, _ = _split(batch.words(self._name))
            orders = [_readings(day).keys() & {"dmy", "mdy"} for day in days]
            is_alike = np.array([_punctuation(day) == _punctuation(doubtful) for day in days])[codes]
            is_proof = np.array([len(found) == 1 for found in orders])[codes]
            rows += int(is_alike.sum())
            if is_proof.any():
                row, proofs = int(is_proof.argmax()), int((is_proof & is_alike).sum())
                (order,), self._cause = orders[codes[row]], f"which {days[codes[row]]!r} has"
                if proofs < _FEW_PROOFS * rows:
                    problem = (
                        f"sets the order {order} for dates such as {doubtful!r}, but hardly any other row shows it. "
                        f"If it is a mistake, correct it. If not, {batch.key}.date_order={order} confirms it."
                    )
                    batch.reading.warn(str(batch.error(self._name, row, problem)))
                return order
        return None


def looks_like_date(cell: str) -> bool:
    return bool(_readings(_split(pa.array([cell]))[0][0]))


def _needs_order(readings: dict[str, float]) -> bool:
    return "any" not in readings and ("dmy" not in readings or readings["dmy"] != readings.get("mdy"))


def _split(cells: pa.Array) -> tuple[list[str], Array, Array]:
    """Return the different days among the cells, each cell's position in those, and its seconds after midnight UTC."""
    coded = pc.dictionary_encode(cells)
    parts = pc.extract_regex(pc.utf8_lower(pc.utf8_normalize(coded.dictionary, "NFKC")), _DAY_AND_TIME)

    def number(part: str) -> Array:
        return pc.utf8_lpad(parts.field(part), 1, "0").cast(pa.int64()).to_numpy()

    def equals(part: str, value: str) -> Array:
        return pc.equal(parts.field(part), value).to_numpy(zero_copy_only=False)

    hour = np.where(equals("half", ""), number("hour"), number("hour") % 12 + 12 * equals("half", "p"))
    zone = np.where(equals("sign", "-"), -1, 1) * (60 * number("zone_hour") + number("zone_minute"))
    times = 3600 * hour + 60 * (number("minute") - zone) + number("second")
    days = pc.binary_join_element_wise(*(parts.field(x).cast(pa.string()) for x in ("day", "year")), "")
    days, rows = pc.dictionary_encode(days), coded.indices.to_numpy()
    return days.dictionary.to_pylist(), days.indices.to_numpy()[rows], times[rows]


def _punctuation(day: str) -> str:
    return re.sub(r"\w+", "", day)


def _why_not_a_date(day: str) -> str:
    if re.fullmatch(r"\d{5}([.,]\d+)?", day):
        return "may be a spreadsheet's number for a date. Format the column as dates, and save it again."
    if _YEAR_AND_FRACTION.fullmatch(day):
        return "may be a month or a fraction of a year. Write a month like 2024-03, or move the column to features."
    return "is not a date. Write it like 2024-03-31 or 2024-03-31 14:15, or leave the cell empty."


@lru_cache(maxsize=1 << 16)
def _readings(day: str) -> dict[str, float]:
    """Return the time at which a day starts, for each order in which it is valid, and under "any" if it needs none."""
    if re.fullmatch(r"|nat|0000-00-00", day):
        return {"any": np.nan}
    if unix := _UNIX_TIME.fullmatch(day):
        return {"any": float(unix["seconds"] or unix["thousands"])}
    if _YEAR_AND_FRACTION.fullmatch(day):
        return {}
    parts = _PART.findall(_EIGHT_DIGITS.sub(r"\1 \2 \3", _FILLERS.sub("", day)))
    found = {}
    for name, order in _orders("".join(map(_shape, parts))).items():
        fields = {"m": "1", "d": "1"} | dict(zip(order, parts, strict=True))
        with suppress(ValueError):
            start = datetime(_year(fields["y"]), _MONTH_NUMBERS.get(fields["m"]) or int(fields["m"]), int(fields["d"]))
            found[name] = (start - _EPOCH).total_seconds()
    return found


def _orders(shape: str) -> dict[str, str]:
    """Return the orders that a day of this shape may have, each under the `date_order` that chooses it, or "any"."""
    return ({"any": _FIXED[shape]} if shape in _FIXED else {}) | {order: order for order in _OPEN.get(shape, ())}


def _shape(part: str) -> str:
    if part.isdecimal():
        return "Y" if len(part) == 4 else "n" if len(part) <= 2 else "?"
    return "M" if part in _MONTH_NUMBERS else "?"


def _year(digits: str) -> int:
    if len(digits) == 1:
        raise ValueError("a year has two digits or four")
    return int(digits) if len(digits) == 4 else 1969 + (int(digits) - 69) % 100
