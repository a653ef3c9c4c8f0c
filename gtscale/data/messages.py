"""Phrases that the messages about graphs share."""

import json
import re
import shlex

# The store's path may hold spaces, so only a slash that starts a word shows where the path begins.
_FRAME_FILE = re.compile(r"""/(?:(?![\s('"=]/).)*/given-\w+/graph/([\w .-]+?)\.parquet""")


def plural(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 node" or "2,708 nodes"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def setting(key: str, value: str | list[str]) -> str:
    """Return `key=value` as it is typed in a shell."""
    names = [value] if isinstance(value, str) else value
    is_plain = [re.fullmatch(r"[\w./][\w./ -]*", name) and name.lower() != "null" for name in names]
    text = ",".join(x if plain else json.dumps(x, ensure_ascii=False) for x, plain in zip(names, is_plain, strict=True))
    return f"{key}={shlex.quote(text if len(names) == 1 else f'[{text}]')}"


def frame_name(key: str) -> str:
    """Return how Python names the DataFrame that was given for a table, whose dotted `key` lies under `data`."""
    return "data" + "".join(f'["{part}"]' for part in key.split("."))


def with_frame_names(text: str) -> str:
    """Return a message in which the files that hold given DataFrames are named as the user knows them."""
    return _FRAME_FILE.sub(lambda found: frame_name(found[1]), text)


def quoted_list(names: list[str], most: int = 8) -> str:
    """Return the first `most` names in quotes, and the number of those left out."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
