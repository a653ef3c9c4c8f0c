"""Renew the traces that are shipped for the built-in models. Do so after a change to a layer or to the executor."""

import argparse
from concurrent.futures import ProcessPoolExecutor

import torch

from gtscale.agp.trace.shipped import SHIPPED_LAYERS, cases, key_of, write_traces
from gtscale.agp.trace.tracer import trace_built_in


def main() -> None:
    parser = argparse.ArgumentParser("python -m gtscale.agp.trace", description=__doc__)
    parser.add_argument("--conv", choices=SHIPPED_LAYERS, action="append", help="a layer to trace; by default, all")
    with ProcessPoolExecutor(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        for conv in parser.parse_args().conv or SHIPPED_LAYERS:
            workloads, variants = zip(*cases(conv), strict=True)
            traces = pool.map(trace_built_in, workloads, variants, chunksize=30)
            path = write_traces(conv, dict(zip(map(key_of, workloads, variants), traces, strict=True)))
            print(f"Wrote {len(variants)} traces to {path}")


if __name__ == "__main__":
    main()
