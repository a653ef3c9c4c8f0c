import errno
import fcntl
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from gtscale.config import DataConfig
from gtscale.data import on_disk
from gtscale.data.datasets import download
from gtscale.data.locate import locate
from tests.data.helpers import (
    dataset,
    edge_list,
    refusal,
    write,
    write_npz,
    write_ogb,
    write_planetoid,
    write_reddit,
    write_zip,
)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A mirror on loopback, which serves `site.folder` unless `site.fault` says otherwise.

    Each entry of `site.script` decides one answer: an error's status, how many bytes are sent before a cut, or
    how many the range is capped to.
    """
    monkeypatch.setattr(download, "_RETRY", download._RETRY.new(backoff_factor=0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    state = SimpleNamespace(folder=tmp_path / "site", requests=[], fault=None, release=threading.Event())
    state.script, state.ranges, state.heeds_if_range, state.starts = [], True, True, []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            if state.script:
                self.follow(state.script.pop(0))
                return
            if state.fault is None:
                super().do_GET()
                return
            self.send_response(200)
            self.send_header("Content-Type", "text/html" if state.fault == "page" else "application/zip")
            self.send_header("Content-Length", "1000")
            self.end_headers()
            self.wfile.write(b"ten bytes.")
            if state.fault == "stall":
                state.release.wait(30)

        def follow(self, step):
            if "status" in step:
                self.send_error(step["status"])
                return
            content = (state.folder / self.path.lstrip("/")).read_bytes()
            etag, start = f'"{zlib.crc32(content)}"', 0
            same_file = self.headers["If-Range"] == etag or not state.heeds_if_range
            if state.ranges and self.headers["Range"] and same_file:
                start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
            state.starts.append(start)
            if start >= len(content):
                self.send_error(416)
                return
            body = content[start:][: step.get("cap")]
            self.send_response(206 if start else 200)
            if start:
                self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(content)}")
            self.send_header("ETag", etag)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body[: step.get("cut")])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=state.folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.server = server
        state.keys = {"mirror": f"http://127.0.0.1:{server.server_port}", "root": tmp_path / "root"}
        yield state
        state.release.set()
        server.shutdown()


def write_tolokers(folder):
    return write_npz(folder / "tolokers.npz", edges=[[0, 1]], node_labels=[0, 1])


def test_a_file_is_downloaded_once_however_many_ask(site, capsys):
    write_tolokers(site.folder)
    config = DataConfig(name="tolokers", **site.keys)
    assert not on_disk(config) and not site.requests
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: dataset(name="tolokers", **site.keys), range(3)))
    assert [edge_list(data) for data in results] == [[(0, 1), (1, 0)]] * 3
    assert site.requests == ["/tolokers.npz"]
    assert on_disk(config)
    assert capsys.readouterr().err.startswith("Downloading tolokers.npz")


def test_a_terminal_gets_a_progress_bar(site, capsys, monkeypatch):
    size = write_tolokers(site.folder).stat().st_size
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    dataset(name="tolokers", **site.keys)
    assert f"{size}/{size} bytes" in capsys.readouterr().err


def test_archives_are_unpacked(site, tmp_path):
    written = write_ogb(tmp_path, "products")
    write_zip(site.folder / "products.zip", written.folder, inside="products")
    write_zip(site.folder / "reddit.zip", write_reddit(tmp_path / "r", [(0, 1), (1, 0)]))
    assert dataset(name="ogbn-products", **site.keys).num_edges == 2 * len(written.edges)
    assert dataset(name="reddit", **site.keys).num_edges == 2
    assert not list(site.keys["root"].rglob("*.zip"))


def test_an_interrupted_set_of_files_is_completed(site):
    last = write_planetoid(site.folder, [(0, 1)], "cora") / "ind.cora.test.index"
    text = last.read_text()
    last.unlink()
    assert "Put ind.cora.test.index from" in refusal(name="cora", **site.keys)
    write(last, text)
    site.requests.clear()
    assert dataset(name="cora", **site.keys).num_edges == 2
    assert site.requests == ["/ind.cora.test.index"]


def test_half_of_reddit_is_not_taken_for_the_graph(tmp_path):
    (write_reddit(tmp_path / "reddit", [(0, 1)]) / "reddit_data.npz").unlink()
    assert "Put reddit.zip" in refusal(name="reddit", root=tmp_path)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(None, "File not found"), ("cut", "ended after 10"), ("stall", "timed out"), ("page", "web page")],
)
def test_a_failed_download_says_which_file_to_put_where(site, fault, cause):
    site.fault = fault
    message = refusal(name="ogbn-arxiv", timeout=0.3 if fault == "stall" else 30, **site.keys)
    folder = site.keys["root"] / "ogbn-arxiv"
    assert cause in message
    assert f"Put arxiv.zip from {site.keys['mirror']}/ into {folder}" in message
    assert {path.name for path in folder.iterdir()} <= {".lock"}


def assert_downloads_tolokers(site):
    dataset(name="tolokers", **site.keys)
    folder = site.keys["root"] / "tolokers"
    assert (folder / "tolokers.npz").read_bytes() == (site.folder / "tolokers.npz").read_bytes()
    assert {path.name for path in folder.iterdir()} <= {".lock", "tolokers.npz"}


@pytest.mark.parametrize(("ranges", "starts"), [(True, [0, 99, 148]), (False, [0, 0, 0])])
def test_a_cut_download_resumes_if_the_server_has_ranges_and_else_starts_again(site, ranges, starts):
    write_tolokers(site.folder)
    site.ranges, site.script = ranges, [{"cut": 100}, {"cut": 50}, {}]
    assert_downloads_tolokers(site)
    assert site.starts == starts  # Each range repeats one byte.


@pytest.mark.parametrize(
    ("changed", "heeds_if_range", "starts"), [(False, True, [99]), (True, True, [0]), (True, False, [99, 0])]
)
def test_the_next_run_resumes_unless_the_file_has_changed(site, changed, heeds_if_range, starts):
    write_tolokers(site.folder)
    site.heeds_if_range, site.script = heeds_if_range, [{"cut": 100}, {"status": 403}]
    assert "fetching it failed (Forbidden)" in refusal(name="tolokers", **site.keys)
    if changed:
        write_npz(site.folder / "tolokers.npz", edges=[[1, 2], [0, 2]], node_labels=[0, 1, 1])
    site.script, site.starts = [{}, {}], []
    assert_downloads_tolokers(site)
    assert site.starts == starts


def test_a_busy_server_is_asked_again_but_not_for_ever(site):
    write_tolokers(site.folder)
    site.script = [{"status": 503}] * 5 + [{"status": 500}, {"status": 502}]
    assert "fetching it failed (Service Unavailable)" in refusal(name="tolokers", **site.keys)
    assert len(site.requests) == 5
    assert_downloads_tolokers(site)
    assert len(site.requests) == 8


def test_a_server_that_is_not_there_is_reported_in_a_few_words(site):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        message = refusal(name="tolokers", **site.keys | {"mirror": f"http://127.0.0.1:{deaf.getsockname()[1]}"})
    assert "fetching it failed ([Errno 111] Connection refused)." in message


def self_signed(folder, address):
    """Write `cert.pem` and `private.key`, in a folder that also suits SSL_CERT_DIR."""
    folder.mkdir()
    key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout private.key"
    name = f"-subj /CN={folder.name} -addext subjectAltName=IP:{address}"
    for command in (f"req -x509 {key} {name} -out cert.pem", "rehash ."):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "private.key"


@pytest.mark.skipif(shutil.which("openssl") is None, reason="needs the openssl program")
@pytest.mark.parametrize(
    ("file", "folders", "address", "problem"),
    [
        ("ours", "other", "127.0.0.1", None),
        ("other", "ours", "127.0.0.1", None),
        ("absent", "other:ours", "127.0.0.1", None),
        ("other", "other", "127.0.0.1", "certificate verify failed: self"),
        ("ours", "ours", "127.0.0.2", "certificate is not valid for '127.0.0.1'"),
    ],
)
def test_https_trusts_the_systems_certificates(site, tmp_path, monkeypatch, file, folders, address, problem):
    write_tolokers(site.folder)
    self_signed(tmp_path / "other", address)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*self_signed(tmp_path / "ours", address))
    accept = site.server.get_request
    site.server.get_request = lambda: (context.wrap_socket(accept()[0], server_side=True), ("127.0.0.1", 0))
    site.keys["mirror"] = site.keys["mirror"].replace("http:", "https:")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / file / "cert.pem"))
    monkeypatch.setenv("SSL_CERT_DIR", ":".join(str(tmp_path / name) for name in folders.split(":")))
    if problem is None:
        assert_downloads_tolokers(site)
    else:
        assert problem in refusal(name="tolokers", **site.keys) and not site.requests


def test_too_little_space_is_noticed_before_downloading_and_before_unpacking(site, tmp_path, monkeypatch):
    archive = write_zip(site.folder / "arxiv.zip", write_ogb(tmp_path).folder)
    folder = site.keys["root"] / "ogbn-arxiv"
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    message = refusal(name="ogbn-arxiv", **site.keys)
    assert message.startswith("Downloading http") and "set data.root to a folder on a larger disk" in message
    assert {path.name for path in folder.iterdir()} <= {".lock"}
    shutil.copy(archive, folder)
    assert refusal(name="ogbn-arxiv", **site.keys).startswith(f"Unpacking {folder}/arxiv.zip takes")


def test_what_a_killed_download_of_the_first_release_left_is_replaced(site):
    write_tolokers(site.folder)
    write(site.keys["root"] / "tolokers/.tolokers.npz.partial", "of unknown origin")
    assert_downloads_tolokers(site)


def test_the_file_that_the_message_asks_for_is_enough(tmp_path):
    keys = {"name": "ogbn-arxiv", "root": tmp_path / "root"}
    assert f"into {tmp_path}/root/ogbn-arxiv" in refusal(**keys)
    archive = write(tmp_path / "root/ogbn-arxiv/arxiv.zip", "not a zip")
    assert "arxiv.zip is damaged" in refusal(**keys)
    write_zip(archive, write_ogb(tmp_path).folder, inside="arxiv")
    assert on_disk(DataConfig(**keys))
    assert dataset(**keys).num_nodes == 60
    assert archive.exists()


def test_other_tools_folders_and_the_users_own_are_found(tmp_path):
    write_planetoid(tmp_path / "Cora/raw", [(0, 1)], "cora")
    write_npz(tmp_path / "mine/anything.npz", edges=[[0, 1]])
    assert dataset(name="Cora", root=tmp_path).num_edges == 2
    assert dataset(name="cora", root=tmp_path, undirected=False).num_edges == 1
    assert dataset(name="mine", root=tmp_path).num_edges == 1


def test_a_misspelt_name_gets_a_suggestion(tmp_path):
    assert "Did you mean ogbn-products?" in refusal(name="ogbn-product", root=tmp_path)


def test_a_range_that_the_server_caps_is_followed_by_the_rest(site):
    served = write_tolokers(site.folder)
    site.script = [{"cut": 50}, {"cap": 100}, {}]
    dataset(name="tolokers", **site.keys)
    assert (site.keys["root"] / "tolokers" / served.name).read_bytes() == served.read_bytes()
    assert site.starts == [0, 49, 148]


def test_a_part_of_a_longer_file_that_the_server_has_replaced_is_dropped(site):
    served, site.heeds_if_range = write_tolokers(site.folder), False
    write(site.keys["root"] / "tolokers/.tolokers.npz.partial", "x" * 10_000)
    write(site.keys["root"] / "tolokers/.tolokers.npz.version", '"earlier"')
    site.script = [{}, {}]
    dataset(name="tolokers", **site.keys)
    assert (site.keys["root"] / "tolokers" / served.name).read_bytes() == served.read_bytes()


def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


def test_without_locks_two_processes_download_at_once(site, monkeypatch):
    def transfer_together(*arguments, real=download._transfer):
        both_began.wait(60)
        real(*arguments)
        both_began.wait(60)

    both_began = threading.Barrier(2)
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(download, "_transfer", transfer_together)
    site.folder.mkdir(exist_ok=True)
    served = write_npz(site.folder / "tolokers.npz", edges=[[0, 1]])
    config = DataConfig(name="tolokers", **site.keys)
    with pytest.warns(UserWarning, match="has no locks"), ThreadPoolExecutor(2) as pool:
        found = list(pool.map(locate, [config] * 2))
    assert [origin.path.read_bytes() for origin in found] == [served.read_bytes()] * 2
    assert {path.name for path in found[0].path.parent.iterdir()} == {".lock", "tolokers.npz"}


def test_without_locks_another_process_may_unpack_and_remove_the_archive_first(site, tmp_path, monkeypatch):
    def unpack_second(archive, *others, real=download._unpack):
        real(archive, *others)
        archive.unlink()
        real(archive, *others)

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(download, "_unpack", unpack_second)
    write_zip(site.folder / "arxiv.zip", write_ogb(tmp_path).folder, inside="arxiv")
    with pytest.warns(UserWarning, match="has no locks"):
        assert dataset(name="ogbn-arxiv", **site.keys).num_nodes == 60
