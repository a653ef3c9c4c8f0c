"""These functions write and read sizes, rates, times and counts as people do."""

import re

from gtscale.errors import UserError

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+) *"


def size_text(count: float) -> str:
    """Write a number of bytes as in "1.5 GB"."""
    unit, scale = next((pair for pair in (("TB", 1e12), ("GB", 1e9)) if count >= pair[1]), ("MB", 1e6))
    return f"{count / scale:.{0 if count >= 100 * scale else 1}f} {unit}"


def time_text(seconds: float) -> str:
    """Write seconds as in "12.5 ms"."""
    value, unit = (seconds, "s") if seconds >= 1 else (1000 * seconds, "ms")
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def score_text(value: float) -> str:
    """Write a score to four decimals, or to three digits where an error in the labels' units is too small for that."""
    return f"{value:.3g}" if 0 < abs(value) < 1e-3 else f"{value:.4f}"


def devices_text(count: int, device: str) -> str:
    """Write a number of ranks as in "1 GPU" or "4 CPU ranks"."""
    return f"{count} {'GPU' if device == 'cuda' else 'CPU rank'}{'' if count == 1 else 's'}"


def parse_size(text: str, flag: str) -> float:
    """Return the bytes of a size such as "40GiB", given for `flag`. A bare number is gigabytes."""
    found = re.fullmatch(rf"{_NUMBER}(?:([kmgt])(i?)b?)?", _plain(text).lower())
    if not found or not float(found[1]) >= 1e-3:
        raise UserError(f"{flag} must be a size above zero, such as 80, 40GiB or 500MB, not {text!r}.")
    return float(found[1]) * (1024 if found[3] else 1000) ** (1 + "kmgt".index(found[2] or "g"))


def parse_bandwidth(text: str, flag: str) -> float:
    """Return the bytes a second of a rate such as "900GB/s" or, in bits, "400Gb/s", given for `flag`."""
    found = re.fullmatch(rf"{_NUMBER}([MGT])(i?)(B|b|bit)(?:/s|/sec|ps)", _plain(text))
    if not found:
        raise UserError(f"{flag} must be a bandwidth, such as 900GB/s in bytes or 400Gb/s in bits, not {text!r}.")
    return float(found[1]) * (1024 if found[3] else 1000) ** (2 + "MGT".index(found[2])) / (1 if found[4] == "B" else 8)


def parse_flops(text: str, flag: str) -> float:
    """Return the FLOP/s of a rate such as "67 TFLOP/s" or "67 teraFLOPS", given for `flag`."""
    found = re.fullmatch(rf"{_NUMBER}(g|t|p|giga|tera|peta) ?flop(?:s|/s)", _plain(text).lower())
    if not found:
        raise UserError(f"{flag} must be a rate without sparsity, such as 67 TFLOP/s, not {text!r}.")
    return float(found[1]) * 1000.0 ** (3 + "gtp".index(found[2][0]))


def parse_count(text: str, flag: str) -> int:
    """Return the whole number of a count such as "124M", given for `flag`."""
    found = re.fullmatch(r"(-?\d+(?:\.\d*)?(?:e\+?\d\d?)?)([kmb]?)", re.sub(r"_|,(?=\d{3})", "", text.strip().lower()))
    value = round(float(found[1]) * 1000 ** " kmb".index(found[2] or " "), 3) if found else None
    if value is None or not value.is_integer():
        raise UserError(f"{flag} must be a whole number, such as 2449029, 2.4e6 or 124M, not {text!r}.")
    return int(value)


def _plain(text: str) -> str:
    """Return a quantity with ordinary spaces, and without the commas between its thousands."""
    return re.sub(r"^[1-9]\d{0,2}(,\d{3})+(?!\d)", lambda found: found[0].replace(",", ""), " ".join(text.split()))
