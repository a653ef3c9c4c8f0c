"""Downloading and unpacking a named set. Nothing is asked, and a file appears under its own name only when whole."""

import shutil
import ssl
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry
from urllib3.exceptions import HTTPError, ProtocolError, SSLError

from gtscale.config import DataConfig
from gtscale.data.datasets.catalog import NamedSet
from gtscale.data.limits import check_disk
from gtscale.data.progress import byte_bar, spinner
from gtscale.errors import UserError, as_user_error
from gtscale.files import locked

# A busy server is asked again, after a pause that doubles. An unreachable or silent one is not, so that a user
# without a network is told at once, or after `data.timeout`, which file to put where.
_BUSY = (429, 500, 502, 503, 504)
_RETRY = Retry(status=4, status_forcelist=_BUSY, backoff_factor=1, raise_on_status=False, connect=0, read=0, other=0)
_RETRY.respect_retry_after_header = False  # A server may ask for hours.
_CONNECTIONS = 8  # One file may take this many connections, if they are cut.
_BLOCK_BYTES = 1 << 20


def fetch(entry: NamedSet, folder: Path, archive: Path | None, config: DataConfig, done: Callable[[], bool]) -> None:
    """Put a named set in `folder`, from the user's own zip file `archive` if there is one, or else from its site.

    One process does so at a time. `done` tells whether another has finished the work while this one waited.
    """
    site = (config.mirror or entry.site).rstrip("/")

    def ask_for_files(problem: str) -> UserError:
        absent = [file for file in entry.files if not (folder / file).is_file()] or list(entry.files)
        return UserError(
            f"{entry.name} is not in {folder}, and {problem}. Put {', '.join(absent)} from {site}/ "
            f"into {folder.absolute()}, or set data.root to the folder that holds {entry.name}."
        )

    if archive is None and not config.download:
        raise ask_for_files("data.download is false")
    is_alone = True
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / ".lock", "run `gtscale prepare` before a job, or each rank downloads a copy") as is_alone:
            if done():
                return
            if archive is not None:
                _unpack(archive, folder, is_alone)
                return
            for file in entry.files:
                if not (folder / file).is_file():
                    _download(f"{site}/{file}", folder / file, config.timeout, is_alone)
                if file.endswith(".zip"):
                    _unpack(folder / file, folder, is_alone)
                    (folder / file).unlink(missing_ok=True)
    except (OSError, HTTPError) as error:
        if is_alone or not done():  # Otherwise another process has finished first, and removed the archive.
            raise ask_for_files(f"fetching it failed ({_first_cause(error)})") from None


def _download(url: str, path: Path, timeout: float, is_alone: bool) -> None:
    """Download `url` to `path`, going on from where a cut connection or an earlier run stopped."""
    # Unlike that of `atomic_write`, this partial file outlives a failure if a later run can resume it.
    writer = "" if is_alone else f".{uuid.uuid4().hex[:8]}"
    partial, version = (path.with_name(f".{path.name}{writer}.{suffix}") for suffix in ("partial", "version"))
    try:
        for _ in range(_CONNECTIONS - 1):
            with suppress(ConnectionResetError):
                _transfer(url, partial, version, timeout)
                break
        else:
            _transfer(url, partial, version, timeout)
        partial.rename(path)
    finally:
        if not (is_alone and partial.exists() and version.exists()):
            partial.unlink(missing_ok=True)
            version.unlink(missing_ok=True)


class _SystemTrustAdapter(HTTPAdapter):
    """An adapter that trusts the system's certificates. Unlike the bundle of requests, they include a company's."""

    def build_connection_pool_key_attributes(self, *args: Any, **kwargs: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*args, **kwargs)
        return host, {**pool, "ssl_context": ssl.create_default_context()}


@contextmanager
def _get(url: str, headers: dict[str, str], timeout: float) -> Iterator[requests.Response]:
    """Yield the server's answer with its body still unread, or raise `OSError` if it is not a file."""
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, _SystemTrustAdapter(max_retries=_RETRY))
        session.headers["Accept-Encoding"] = "identity"  # A range counts the bytes as they are sent.
        with session.get(url, headers=headers, timeout=timeout, stream=True) as response:
            if not response.ok and response.status_code != requests.codes.range_not_satisfiable:
                raise OSError(response.reason or f"status {response.status_code}")
            if response.ok and response.headers.get("Content-Type", "").lower().startswith("text/html"):
                raise OSError(f"{url} answered with a web page")
            yield response


def _transfer(url: str, partial: Path, version: Path, timeout: float) -> None:
    """Complete `partial` with one request, or raise `ConnectionResetError` if the connection is cut.

    The file `version` holds the ETag or date of what `partial` is a part of. A server that has no ranges, or whose
    file has changed since, sends it all again.
    """
    start, headers = 0, {}
    if partial.is_file() and version.is_file():
        start = max(0, partial.stat().st_size - 1)  # A server refuses a range that holds no byte.
        headers = {"Range": f"bytes={start}-", "If-Range": version.read_text()}
    with _get(url, headers, timeout) as response:
        served = response.headers.get("ETag") or response.headers.get("Last-Modified")
        is_range = response.status_code == requests.codes.partial_content
        # Some servers have ranges but ignore If-Range. They refuse the range if their file has become too short.
        if not response.ok or (is_range and served not in (None, headers.get("If-Range"))):
            version.unlink(missing_ok=True)
            raise ConnectionResetError(f"{url} changed during the download")
        if not is_range:
            start = 0
            partial.unlink(missing_ok=True)
            version.unlink(missing_ok=True)
        if served and not start:
            version.write_text(served)
        remaining = response.raw.length_remaining
        check_disk(remaining or 0, partial.parent, f"Downloading {url}", "data.root")
        with partial.open("ab") as file, byte_bar(f"Downloading {Path(url).name}", remaining) as advance:
            file.seek(file.truncate(start))
            try:
                while block := response.raw.read1(_BLOCK_BYTES):
                    advance(file.write(block))
            except (ProtocolError, SSLError):
                of_total = f" of {start + remaining:,}" if remaining else ""
                raise ConnectionResetError(f"{url} ended after {file.tell():,}{of_total} bytes") from None
            total = response.headers.get("Content-Range", "").rpartition("/")[2]
            if is_range and total.isdecimal() and file.tell() != int(total):  # A server may send only a part.
                raise ConnectionResetError(f"{url} ended after {file.tell():,} of {int(total):,} bytes")


def _unpack(archive: Path, folder: Path, is_alone: bool) -> None:
    """Move the archive's contents, less any one folder around them all, into `folder`."""
    for abandoned in folder.glob(".unpacking-*") if is_alone else ():
        shutil.rmtree(abandoned)
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=folder) as scratch:
        with (
            as_user_error(
                f"{archive} is damaged", "Delete it and run again.", zipfile.BadZipFile, zlib.error, EOFError
            ),
            spinner(f"Unpacking {archive.name}"),
            zipfile.ZipFile(archive) as contents,
        ):
            check_disk(sum(item.file_size for item in contents.infolist()), folder, f"Unpacking {archive}", "data.root")
            contents.extractall(scratch)
        items = list(Path(scratch).iterdir())
        if len(items) == 1 and items[0].is_dir():
            items = list(items[0].iterdir())
        # A folder is recognised by `raw`, so that goes last.
        for item in sorted(items, key=lambda item: item.name == "raw"):
            if not (folder / item.name).exists():
                item.rename(folder / item.name)
            elif item.is_dir():  # Such as an empty `raw` that another tool left.
                shutil.copytree(item, folder / item.name, copy_function=shutil.move, dirs_exist_ok=True)


def _first_cause(error: BaseException) -> BaseException:
    """Return the error that started the chain, such as "Connection refused", without the libraries' wrappers."""
    cause = error.__cause__ if error.__suppress_context__ else error.__context__
    return error if cause is None else _first_cause(cause)
