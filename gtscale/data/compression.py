"""Opening a text file that may be compressed. Its first bytes tell what it is, whatever its name."""

import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa

from gtscale.errors import UserError, explain_os_errors

_CODECS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh\d(1AY&SY|\x17rE8P)": "bz2",
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": "zstd",  # pzstd starts with a frame that is skipped.
    rb"\x04\x22\x4d\x18": "lz4",
    rb"\xfd7zXZ": "xz",
}
_SAVE, _UNPACK = "Save the table as CSV or Parquet.", "Unpack it, and give the file inside."
_NOT_TEXT = {
    rb"PK\x03\x04.*(Content_Types|xl/|docProps/|_rels/|opendocument)|\xd0\xcf\x11\xe0": f"a workbook. {_SAVE}",
    rb"PK\x03\x04": f"a zip archive. {_UNPACK}",
    rb".{257}ustar(\0|  \0)": f"a tar archive. {_UNPACK}",
    rb"ARROW1\0|FEA1\0|\xff\xff\xff\xff": f"a Feather or Arrow file. {_SAVE}",
    rb"PAR1\x15": "a compressed Parquet file. Unpack it.",
    rb"\x93NUMPY": "a NumPy array. Save it in an .npz file as 'edges', and give that as data.path.",
    rb"\x80[\x02-\x05]": f"a pickle. {_SAVE}",
    rb"\s*<(\?xml|!DOCTYPE|html|graphml|gexf)": f"XML or a web page. {_SAVE}",
}


def codec(path: Path) -> str | None:
    """Return the name of the file's compression, or None if it has none."""
    with explain_os_errors("read", "Check its permissions.", path), path.open("rb") as file:
        start = file.read(10)
    return next((name for mark, name in _CODECS.items() if re.match(mark, start)), None)


@contextmanager
def open_unpacked(path: Path) -> Iterator[IO[bytes]]:
    """Yield the file's content as a stream. A failure to read or unpack it raises `UserError`."""
    name = codec(path)
    try:
        with lzma.open(path) if name == "xz" else pa.input_stream(path, compression=name) as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise UserError(f"Cannot read {path}: {error}. Write or copy it again.") from None


def check_header_count(values: int, path: Path, name: Path) -> None:
    """Refuse a header that promises more `values` than the plain text at `path` can hold. Messages call it `name`."""
    if codec(path) is None and values > (size := path.stat().st_size):
        raise UserError(
            f"{name}: the header promises {values:,} values; the limit is one for each of the file's {size:,} bytes. "
            "Correct the header, or copy the whole file."
        )


def require_text(path: Path) -> None:
    """Raise `UserError` if the file is of a kind that people mistake for a text table."""
    with open_unpacked(path) as file:
        start = file.read(512)
    for mark, kind in _NOT_TEXT.items():
        if re.match(mark, start, re.DOTALL):
            raise UserError(f"{path} is {kind}")
