"""The search for settings, on the emulator, with a clock that each test scripts."""

import json
from collections import Counter

import pytest
import torch

from gtscale.errors import UserError
from gtscale.kernels.cuda import Tuning, autotuner, compiler, disk_cache
from gtscale.kernels.cuda.settings import VARIABLE
from gtscale.kernels.cuda.variant import ENTRIES
from tests.kernels.cuda import cases
from tests.kernels.cuda.cases import CPU, compare
from tests.kernels.cuda.scripted import ScriptedBackend, faster_with, never_timed


@pytest.fixture
def gpu(request, monkeypatch):
    """Makes backends, as new processes would, for a GPU that no other test has tuned. Every graph counts as large."""
    monkeypatch.setattr(autotuner, "MIN_EDGES", 1)
    monkeypatch.delenv(VARIABLE, raising=False)
    return lambda script, name="", **options: ScriptedBackend(script, request.node.name + name, **options)


def spmm(backend, csr=None, **shape):
    """Check a sum against fp64, and return the settings that gave it."""
    compare(cases.spmm, backend, CPU, csr, **{"heads": 2, "dim": 32} | shape)
    return backend.used[-1]


def test_each_attention_kernel_keeps_what_is_fastest_for_it(gpu):
    wanted = {
        "attention": {"pass_heads": 1, "short_degree": 32},
        "backward_rows": {},
        "backward_columns": {"in_flight": 2, "pack_rows": 1, "hub_degree": 32},
    }
    backend = gpu(lambda kernel, tuning: faster_with(**wanted[kernel])(kernel, tuning))
    compare(cases.attention, backend, CPU, heads=2)
    assert {name.split()[0]: settings for name, settings in backend.tuner.record().items()} == wanted
    assert {name for settings in backend.used for name in settings.given()} == set(vars(Tuning()))


def test_the_unfused_kernels_search_too(gpu, monkeypatch):
    monkeypatch.setattr(autotuner, "_SETTINGS", ("pack_rows", "hub_degree"))  # These need no compiling.
    backend = gpu(faster_with(hub_degree=32))
    compare(cases.unfused, backend, CPU, heads=2)
    found = {name.split()[0]: settings for name, settings in backend.tuner.record().items()}
    assert found == {kernel: {"hub_degree": 32} for kernel in ("sddmm", "spmm", *ENTRIES["edge_softmax"])}


@pytest.mark.parametrize(("gain", "expected"), [(-0.1, Tuning()), (0.029, Tuning()), (0.031, Tuning(hub_degree=32))])
def test_a_setting_must_save_three_percent(gpu, gain, expected):
    assert spmm(gpu(faster_with(gain, hub_degree=32))) == expected


def test_a_gpu_that_starts_slowly_does_not_cost_the_default_its_place(gpu):
    calls = iter(range(1000))
    assert spmm(gpu(lambda kernel, tuning: 0.02 if next(calls) < 4 else 0.01)) == Tuning()


def test_one_disturbed_timing_does_not_hide_a_gain(gpu):
    calls, script = Counter(), faster_with(hub_degree=32)

    def disturbed(kernel, tuning):
        calls[tuning] += 1
        return script(kernel, tuning) * (1.4 if tuning.hub_degree and calls[tuning] % 4 != 3 else 1)

    assert spmm(gpu(disturbed)) == Tuning(hub_degree=32)


def test_the_search_ends_in_seconds_and_keeps_what_it_has_found(gpu):
    backend = gpu(lambda kernel, tuning: 50 * faster_with(pass_heads=1, hub_degree=32)(kernel, tuning))
    assert spmm(backend) == Tuning(pass_heads=1)
    assert autotuner.BUDGET_SECONDS < backend.now < 2 * autotuner.BUDGET_SECONDS


def test_slow_compiling_does_not_cut_the_search_short(gpu):
    calls, script = Counter(), faster_with(hub_degree=32)

    def compiling(kernel, tuning):
        calls[tuning] += 1
        return script(kernel, tuning) + autotuner.BUDGET_SECONDS * (calls[tuning] == 1)

    assert spmm(gpu(compiling)) == Tuning(hub_degree=32)


def test_a_hopeless_setting_is_timed_once(gpu):
    backend = gpu(faster_with(-1, pass_heads=1))
    spmm(backend)
    assert [backend.used.count(each) - 1 for each in (Tuning(pass_heads=1), Tuning(hub_degree=32))] == [1, 3]


def test_a_setting_that_does_not_fit_in_memory_is_passed_over(gpu):
    def script(kernel, tuning):
        if tuning.pass_heads:
            raise torch.OutOfMemoryError
        return faster_with(hub_degree=32)(kernel, tuning)

    assert spmm(gpu(script)) == Tuning(hub_degree=32)


def test_only_the_winners_schedule_stays_with_the_graph(gpu):
    csr, absent = cases.graph(), object()
    spmm(gpu(faster_with(hub_degree=32)), csr)
    kept = [hub for hub in (32, 128, 512) if csr.derived(("cuda schedule", 64, hub), lambda: absent) is not absent]
    assert kept == [32]


def test_a_choice_is_kept_by_gpu_source_kernel_and_graph(gpu, monkeypatch):
    monkeypatch.setattr(autotuner, "_SETTINGS", ("hub_degree",))
    first, later = Tuning(hub_degree=32), Tuning(hub_degree=512)
    backend = gpu(faster_with(hub_degree=32))
    assert spmm(backend) == first
    backend.script = never_timed
    assert spmm(backend) == spmm(gpu(never_timed)) == first

    other = faster_with(hub_degree=512)
    same_degrees = cases.graph()
    same_degrees.indices[0] ^= 1
    assert spmm(gpu(other, name="another")) == later
    assert spmm(gpu(other), same_degrees) == later
    assert spmm(gpu(other), heads=4) == later
    monkeypatch.setitem(compiler.sources(), "hash.h", b"// edited")
    assert spmm(gpu(other)) == later


def test_a_damaged_or_older_entry_is_searched_for_again(gpu, monkeypatch):
    spmm(gpu(faster_with(hub_degree=32)))
    entry = max(disk_cache.folder().glob("tuning-2-*"), key=lambda path: path.stat().st_mtime_ns)
    assert json.loads(disk_cache.read(entry.name)) == {"hub_degree": 32}
    entry.write_bytes(entry.read_bytes().replace(b": 32", b": 33"))
    assert spmm(gpu(faster_with(hub_degree=512))) == Tuning(hub_degree=512)
    monkeypatch.setattr(autotuner, "FORMAT", autotuner.FORMAT + 1)
    assert spmm(gpu(faster_with())) == Tuning()


@pytest.mark.parametrize(("text", "expected"), [("off", Tuning()), ("hub_degree=9", Tuning(hub_degree=9))])
def test_the_variable_turns_off_the_search_and_what_it_has_cached(gpu, monkeypatch, text, expected):
    spmm(gpu(faster_with(hub_degree=32)))
    monkeypatch.setenv(VARIABLE, text)
    assert spmm(gpu(never_timed)) == expected


def test_given_settings_and_small_graphs_are_not_searched(gpu, monkeypatch):
    assert spmm(gpu(never_timed, tuning=Tuning())) == Tuning()
    with autotuner.untuned():
        assert spmm(gpu(never_timed)) == Tuning()
    monkeypatch.setattr(autotuner, "MIN_EDGES", sum(cases.DEGREES) + 1)
    assert spmm(gpu(never_timed)) == Tuning()


def test_a_capture_never_searches_and_later_calls_match_it(gpu, monkeypatch):
    backend, tuned, new = gpu(faster_with(hub_degree=32)), cases.graph(), cases.graph([40, 3])
    spmm(backend, tuned)
    backend.script, backend.capturing = never_timed, True
    monkeypatch.delattr(type(new), "fingerprint")  # It would wait for the device.
    assert [spmm(backend, tuned), spmm(backend, new)] == [Tuning(hub_degree=32), Tuning()]
    backend.capturing = False
    assert spmm(backend, new) == Tuning()


def test_a_stream_of_new_graphs_is_not_searched_for_ever(gpu, monkeypatch, caplog):
    monkeypatch.setattr(autotuner, "MAX_CHOICES", 2)
    backend = gpu(faster_with(hub_degree=32))
    assert [spmm(backend, cases.graph([degree, 3])).hub_degree for degree in (5, 6, 7, 5)] == [32, 32, None, 32]
    assert caplog.text.count("keep their defaults") == 1


def test_a_restored_choice_outranks_the_cache_and_the_graphs_own_memory(gpu):
    backend, csr = gpu(faster_with(hub_degree=32)), cases.graph()
    spmm(backend, csr)
    backend.tuner.restore({name: {"hub_degree": 9} for name in backend.tuner.record()})
    assert spmm(backend, csr) == Tuning(hub_degree=9)
    with pytest.raises(UserError, match=r"tile_rows\. Upgrade gtscale"):
        backend.tuner.restore({"spmm": {"tile_rows": 2}})
