"""Where results that can be made again are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`$GTSCALE_CACHE`, or `gtscale` in the user's cache folder. It may not exist yet, or be writable."""
    if folder := os.environ.get("GTSCALE_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "gtscale"
