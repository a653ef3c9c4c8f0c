"""Small graphs and comparisons that many tests share."""

import torch


def random_edges(sources, targets, edges, seed=0, hub=0):
    """Shuffled edges with duplicates and loops. With `hub`, that many more enter node 0 and leave node 1."""
    rng = torch.Generator().manual_seed(seed)

    def ids(count, size):
        return torch.randint(count, (size,), generator=rng)

    source = torch.cat([ids(sources, edges + hub), torch.full((hub,), min(1, sources - 1))])
    target = torch.cat([ids(targets, edges), torch.zeros(hub, dtype=torch.int64), ids(targets, hub)])
    return torch.stack([source, target])[:, torch.randperm(len(source), generator=rng)]


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


# The largest error allowed, as a share of the largest expected magnitude (or of 1).
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


def assert_near(actual, expected, tolerance=TOLERANCE[torch.float32], name=""):
    assert actual.shape == expected.shape, name
    if expected.numel():
        actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
        bound = tolerance * max(1.0, expected.abs().max().item())
        torch.testing.assert_close(actual, expected, rtol=0, atol=bound, msg=lambda text: f"{name}: {text}")
