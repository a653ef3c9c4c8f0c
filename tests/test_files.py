"""Whole writes, and locks on file systems with and without `flock`."""

import errno
import fcntl
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from gtscale.config import ParallelConfig
from gtscale.data.prepare import build
from gtscale.errors import UserError
from gtscale.files import atomic_write, can_write_in, locked
from gtscale.partition.stored import load_partition
from gtscale.runs.folder import RunFolder
from tests.data.helpers import dataset, edge_list, write_npz
from tests.train.test_resume import assert_same_run


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get)
def no_locks(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.warns(UserWarning, match="has no locks"):
        yield


def test_a_lock_excludes_until_its_block_ends(tmp_path):
    with locked(tmp_path / "lock", "") as is_alone:
        assert is_alone
        with pytest.raises(BlockingIOError), locked(tmp_path / "lock", "", 0.1):
            pass
    with locked(tmp_path / "lock", "", 0) as is_alone:
        assert is_alone


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:  # noqa: PTH123
        with atomic_write(pipe) as partial:
            partial.write_text("page")
        assert reader.read() == "page"
    assert pipe.is_fifo()


def test_only_an_old_partial_file_of_another_writer_is_removed(tmp_path):
    old, new = tmp_path / ".[a].csv.0123abcd.partial", tmp_path / ".[a].csv.4567abcd.partial"
    old.touch(), new.touch()
    os.utime(old, (0, 0))
    with atomic_write(tmp_path / "[a].csv", concurrent=True) as partial:
        partial.touch()
    assert set(tmp_path.iterdir()) == {new, tmp_path / "[a].csv"}


def test_without_locks_processes_prepare_one_graph_at_once(no_locks, tmp_path, monkeypatch):
    path, all_writing = write_npz(tmp_path / "g.npz", edges=[[0, 1], [1, 2]], x=np.ones((3, 2))), threading.Barrier(3)

    def build_together(*arguments, real=build.build):
        all_writing.wait(60)
        return real(*arguments)

    def load(_):
        graph = dataset(path=path, store=tmp_path / "store")
        return edge_list(graph), load_partition(graph, ParallelConfig(partition="locality"), 2, 1).bounds[-1]

    monkeypatch.setattr(build, "build", build_together)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(load, range(3))) == [([(0, 1), (1, 2)], 3)] * 3
    assert len(list(tmp_path.glob("store/*/store.json"))) == 1
    assert not list(tmp_path.rglob("*.partial"))


def test_without_locks_a_requeue_takes_over_and_the_first_job_stops(no_locks, runs):
    runs.train("output=whole")
    runs.crash_in(8)
    with closing(RunFolder(runs.folder / "run", print)) as first:  # It leaves what a killed job would.
        runs.train()
        with pytest.raises(UserError, match="taken over by another job"):
            first.save_config(runs.config("train.lr=1"))
    assert_same_run(runs)
    assert not list(runs.folder.glob("run/.job-*"))


def test_a_folder_can_be_made_below_a_folder_but_not_below_a_file(tmp_path):
    (tmp_path / "file").touch()
    assert can_write_in(tmp_path) and can_write_in(tmp_path / "new" / "folder")
    assert not can_write_in(tmp_path / "file") and not can_write_in(tmp_path / "file" / "folder")
