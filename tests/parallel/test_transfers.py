"""Who waits for whom in a transfer, what runs meanwhile, and in which type gradients are made."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gtscale
from gtscale.models.graph_model import GraphModel
from gtscale.parallel import chunked_attention
from gtscale.parallel.shard import as_shard
from gtscale.runtime import collectives
from gtscale.runtime.collectives import Collectives
from gtscale.runtime.subgroup import Subgroup
from tests.graphs import assert_near, randn, random_edges
from tests.parallel.compare import one_step
from tests.ranks import run_ranks

NODES, HEADS, DIM = 64, 4, 8
GRAPH = gtscale.Graph.from_edge_index(random_edges(NODES, NODES, 300), NODES)
X = randn(NODES, HEADS, DIM)
CPU = torch.device("cpu")


def test_a_node_group_moves_heads_while_another_has_not_begun(transport):
    moved = threading.Event()

    def rank_main(group):
        part = gtscale.shard(GRAPH, "gp-2d", group=group, head_groups=2)
        assert group.rank() < 2 or moved.wait(20)
        (block,) = part.to_block(X[part.nodes])
        moved.set()
        assert torch.equal(block, X[part.block_nodes, part.head_slice(HEADS)])

    run_ranks(4, rank_main)


def test_grids_inside_the_groups_that_a_user_made(monkeypatch):
    """Each half of a job shards the graph by itself, one of them twice, and the other half takes no part in that."""
    monkeypatch.setattr(collectives, "PointToPoint", Collectives)
    model, x = GraphModel(DIM, 3, layers=1, hidden=16, heads=HEADS), X[:, 0]
    expected = one_step(model, x, None, as_shard(GRAPH))

    def rank_main(group):
        half = Subgroup.of(Collectives(group), 4, CPU).group
        parts = [gtscale.shard(GRAPH, "gp-2d", group=half, head_groups=2) for _ in range(1 + group.rank() // 4)]
        assert parts[0].heads.group.group is parts[-1].heads.group.group
        assert parts[0].heads.group.group.size() == 2
        for name, found in one_step(model, x, None, parts[-1]).items():
            assert_near(found, expected[name], name=name)

    run_ranks(8, rank_main)


def test_own_rows_are_computed_while_queries_and_outputs_travel(transport, in_chunks, monkeypatch):
    log, all_to_all, kernels = threading.local(), Subgroup.all_to_all, chunked_attention.sparse_kernels

    def logged_all_to_all(*arguments):
        number, wait = sum(event.startswith("start") for event in log.events), all_to_all(*arguments)
        name = ["k and v", "q", "out"][number]
        log.events.append(f"start {name}")
        return lambda: log.events.append(f"wait for {name}") or wait()

    @contextmanager
    def logged_kernels(q):
        log.events.append(f"{len(q)} rows")
        with kernels(q) as backend:
            yield backend

    def rank_main(group):
        log.events, part = [], gtscale.shard(GRAPH, "gp-a2a", group=group, partition="equal")
        out = gtscale.attention(*[X[part.nodes]] * 3, part)
        assert_near(out, gtscale.attention(X, X, X, GRAPH)[part.nodes])
        return log.events

    monkeypatch.setattr(Subgroup, "all_to_all", logged_all_to_all)
    monkeypatch.setattr(chunked_attention, "sparse_kernels", logged_kernels)
    assert run_ranks(4, rank_main)[1] == [
        *["start k and v", "start q", "wait for k and v", "8 rows", "wait for q"],
        *["16 rows", "32 rows"],
        *["start out", "8 rows", "wait for out"],
    ]


def test_nccl_warms_up_what_every_job_uses_when_it_connects(monkeypatch):
    monkeypatch.setattr(collectives, "_WARM_UP_BYTES", (8, 4096))
    monkeypatch.setattr(collectives, "backend_of", lambda *_: SimpleNamespace(name=lambda: "nccl"))

    def rank_main(group):
        if group.rank():  # It answers as a GPU rank does, and then takes part.
            job = Collectives(group)
            job.all_reduce(torch.tensor([1]))
            return job.warm_up(CPU, "all_reduce", "all_gather")
        with Operations() as seen:
            collectives.connect(group, CPU).warm_up(CPU, "all_reduce")  # A second time, it sends nothing.
        return [str(func).split(".")[1] for func, _ in seen if func.namespace == "c10d"]

    assert run_ranks(2, rank_main)[0][1:] == ["allreduce_", "_allgather_base_"] * 2


ALWAYS_USED = {"allreduce_", "_allgather_base_"}


@pytest.mark.parametrize("wire", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("strategy", ["gp-ag", "gp-a2a", "gp-halo"])
def test_nccl_warms_up_just_the_collectives_that_a_step_uses(strategy, wire, monkeypatch):
    monkeypatch.setattr(collectives, "_WARM_UP_BYTES", (4096,))
    monkeypatch.setattr(collectives, "backend_of", lambda *_: SimpleNamespace(name=lambda: "nccl"))
    monkeypatch.setattr(collectives, "PointToPoint", Collectives)  # As when a rank is on a GPU.
    graph = gtscale.Graph.from_edge_index(random_edges(24, 24, 100), 24)

    def names(seen):
        return {str(func).split(".")[1] for func, _ in seen if func.namespace == "c10d"}

    def rank_main(group):
        with Operations() as before:
            part = gtscale.shard(graph, strategy, group=group, heads=2, wire=wire)
        with Operations() as during:
            gtscale.attention(*randn(3, len(part.nodes), 2, 4).requires_grad_(), part).sum().backward()
        return names(before) - ALWAYS_USED, names(during) - ALWAYS_USED

    for warmed, used in run_ranks(2, rank_main):
        assert warmed == used != set()


class Operations(TorchDispatchMode):
    """Lists the operators that this thread calls, each with its arguments."""

    def __enter__(self):
        super().__enter__()
        self.seen = []
        return self.seen

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func, args))
        return func(*args, **kwargs or {})


def backward_operations(conv, strategy, autocast=False, **options):
    """Return the operators that the first of two ranks calls in the backward pass of `conv`."""

    def rank_main(group):
        part = gtscale.shard(GRAPH, strategy, group=group, **options)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = conv(X.flatten(1)[part.nodes].requires_grad_(), part).float().sum()
        with Operations() as seen:
            loss.backward()
        return seen

    return run_ranks(2, rank_main)[0]


@pytest.mark.parametrize("kernel", ["fused", "unfused"])
def test_kernels_write_remote_gradients_in_the_wire_type(kernel):
    conv = gtscale.nn.TransformerConv(HEADS * DIM, DIM, HEADS, kernel=kernel)
    seen = backward_operations(conv, "gp-halo", wire=torch.bfloat16)
    assert any(func.namespace == "gtscale" and any(x is torch.bfloat16 for x in args) for func, args in seen)
    assert not [args for func, args in seen if func is torch.ops.aten._to_copy.default and args[0].dtype == X.dtype]


def test_sent_inputs_are_multiplied_in_the_runs_precision():
    conv = gtscale.nn.TransformerConv(HEADS * DIM, DIM, HEADS)
    seen = backward_operations(conv, "gp-ag", autocast=True, send_inputs=True)
    products = [args for func, args in seen if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)]
    assert {x.dtype for args in products for x in args} == {torch.bfloat16}
