"""The CUDA backend. It picks the variant of a kernel that the tensors allow, and compiles and checks it once."""

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gtscale.kernels.backend import (
    AttentionGradients,
    AttentionInputs,
    AttentionOutputs,
    DropoutSpec,
    GeluGradients,
    NormGradients,
    NormInputs,
    NormOutputs,
    SavedNorm,
)
from gtscale.kernels.csr import Csr
from gtscale.kernels.cuda import disk_cache, operations, rowwise, selfcheck
from gtscale.kernels.cuda.autotuner import Tuner
from gtscale.kernels.cuda.driver import Driver
from gtscale.kernels.cuda.launch import Program
from gtscale.kernels.cuda.settings import VARIABLE, KernelCall, Tuning
from gtscale.kernels.cuda.variant import ABSENT, Span, Variant

_STRIP_CHANNELS = 32
_MAX_SPMM_CHANNELS = 512  # More would not stay in a warp's registers.

_log = logging.getLogger(__name__)


class CudaBackend:
    """The backend for NVIDIA GPUs. The operators make one by themselves, so make your own only to fix its settings.

    It touches no GPU until its first kernel, which is then compiled for the shape and the GPU, checked against the
    reference backend, and cached on disk.

    Args:
        tuning: The settings for every kernel. With None, `GTSCALE_CUDA_TUNING` decides, and if that is unset, each
            sparse kernel searches for its settings on a large graph.
        driver: What opens a device. The tests give an emulator.

    Example:
        >>> from gtscale.kernels.cuda import CudaBackend, Tuning
        >>> from gtscale.kernels.dispatch import use_backend
        >>> backend = CudaBackend(Tuning(hub_degree=512))
        >>> with use_backend(backend):
        ...     pass  # The operators and layers that run here, on CUDA tensors, use these settings.
        >>> backend.tuning.given()
        {'hub_degree': 512}
    """

    name = "cuda"

    def __init__(self, tuning: Tuning | None = None, driver: Callable[[torch.device], Driver] = Driver) -> None:
        self.tuning = tuning or Tuning.from_environment()
        is_fixed = tuning is not None or bool(self.tuning.given())
        self.tuner = None if is_fixed else Tuner(searches=not os.environ.get(VARIABLE, "").strip())
        self._open = driver
        self._drivers: dict[torch.device, Driver] = {}
        self._kernels: dict[tuple[torch.device, Variant], dict[str, Any]] = {}
        self._lock = threading.Lock()  # Autograd calls from a thread for each GPU.

    def attention(self, csr: Csr, inputs: AttentionInputs, outputs: AttentionOutputs) -> None:
        if outputs.lse.numel():
            work = KernelCall("attention", _attention_variant("attention", inputs, [], []), csr, inputs.reads_edge_ids)
            self._run(work, inputs.q.device, operations.attention, inputs, outputs)

    def attention_backward(
        self, csr: Csr, inputs: AttentionInputs, outputs: AttentionOutputs, grads: AttentionGradients
    ) -> None:
        if not inputs.q.shape[1]:
            if grads.edge_attr is not None:
                grads.edge_attr.zero_()
            return
        values, features = [grads.out, outputs.out], [grads.edge_out, outputs.edge_out]
        variant = _attention_variant("attention_backward", inputs, values, features)
        variant = replace(variant, result=grads.k.dtype, attr_gradient=grads.edge_attr is not None)
        device, by_id = inputs.q.device, inputs.reads_edge_ids
        rows = KernelCall("backward_rows", variant, csr, by_id)
        columns = KernelCall("backward_columns", variant, csr.transposed(by_id), by_id)
        terms = self.driver(device).scratch(*outputs.lse.shape, 2)
        self._run(rows, device, operations.backward_rows, inputs, outputs, grads, terms)
        self._run(columns, device, operations.backward_columns, inputs, grads, terms)

    def sddmm(self, csr: Csr, rows: Tensor, columns: Tensor, out: Tensor) -> None:
        if out.numel():
            variant = Variant("sddmm", rows.dtype, out.dtype, key=Span.of(rows, columns), heads=out.shape[1])
            self._run(KernelCall("sddmm", variant, csr, True), rows.device, operations.sddmm, rows, columns, out)

    def spmm(self, csr: Csr, weights: Tensor | None, columns: Tensor, out: Tensor) -> None:
        if not out.numel():
            return
        heads, dim = out.shape[1:]
        if heads == 1 and dim % _STRIP_CHANNELS == 0:  # As heads that share a weight, strips can go in passes.
            strips = dim // _STRIP_CHANNELS
            columns, out = (x[:, 0].unflatten(1, (strips, _STRIP_CHANNELS)) for x in (columns, out))
            weights = None if weights is None else weights.expand(-1, strips)
        for x, sums in zip(columns.split(_MAX_SPMM_CHANNELS, 2), out.split(_MAX_SPMM_CHANNELS, 2), strict=True):
            weight = None if weights is None else weights.dtype
            variant = Variant("spmm", x.dtype, out.dtype, weight, value=Span.of(x), heads=x.shape[1])
            work = KernelCall("spmm", variant, csr, weights is not None)
            self._run(work, x.device, operations.spmm, weights, x, sums)

    def edge_softmax(self, csr: Csr, scores: Tensor, out: Tensor) -> None:
        self._softmax("edge_softmax", csr, scores, out)

    def edge_softmax_backward(self, csr: Csr, weights: Tensor, grad: Tensor, out: Tensor) -> None:
        self._softmax("edge_softmax_backward", csr, weights, grad, out)

    def dropout(self, x: Tensor, spec: DropoutSpec, out: Tensor) -> None:
        if x.numel():
            program = self.program(Variant("dropout", x.dtype, value=Span.of(x)), x.device)
            operations.dropout(program, x, spec, out)

    def add_norm(self, inputs: NormInputs, outputs: NormOutputs) -> None:
        read = inputs.base, inputs.second, inputs.bias, inputs.shift
        variant = rowwise.norm_variant(inputs.first, outputs.standardized, inputs.gain, *read)
        rowwise.add_norm(self.program(variant, inputs.first.device), inputs, outputs)

    def add_norm_backward(self, saved: SavedNorm, grads: NormGradients) -> None:
        variant = rowwise.norm_variant(grads.terms, saved.standardized, saved.gain, grads.total, grads.normed)
        rowwise.add_norm_backward(self.program(variant, grads.terms.device), saved, grads)

    def bias_gelu(self, x: Tensor, bias: Tensor, out: Tensor) -> None:
        rowwise.bias_gelu(self.program(rowwise.gelu_variant(x, bias), x.device), x, bias, out)

    def bias_gelu_backward(self, x: Tensor, bias: Tensor, grads: GeluGradients) -> None:
        rowwise.bias_gelu_backward(self.program(rowwise.gelu_variant(x, bias, grads.out), x.device), x, bias, grads)

    def driver(self, device: torch.device) -> Driver:
        with self._lock:
            if device not in self._drivers:
                self._drivers[device] = self._open(device)
            return self._drivers[device]

    def program(self, variant: Variant, device: torch.device, tuning: Tuning | None = None) -> Program:
        """Return `variant` loaded on `device`, compiling it if need be."""
        driver = self.driver(device)
        with self._lock:
            if (kernels := self._kernels.get((device, variant))) is None:
                kernels = self._kernels[device, variant] = _load(driver, variant)
        return Program(driver, variant, kernels, tuning or self.tuning)

    def _softmax(self, kernel: str, csr: Csr, *tensors: Tensor) -> None:
        out = tensors[-1]
        if out.numel():
            work = KernelCall(kernel, Variant("edge_softmax", out.dtype, heads=out.shape[1]), csr, True)
            self._run(work, out.device, operations.edge_softmax, kernel, *tensors)

    def _run(self, work: KernelCall, device: torch.device, operation: Callable[..., None], *operands: Any) -> None:
        """Call `operation` under the settings for this work. A search calls it more often, to the same effect."""
        driver = self.driver(device)

        def launch(tuning: Tuning, csr: Csr) -> None:
            operation(self.program(work.variant_under(tuning, driver.hardware), device, tuning), csr, *operands)

        launch(self.tuning if self.tuner is None else self.tuner.settings_for(work, driver, launch), work.csr)


def _attention_variant(
    source: str, inputs: AttentionInputs, like_v: list[Tensor], like_edge_query: list[Tensor | None]
) -> Variant:
    features = [x for x in (inputs.edge_attr, inputs.edge_query, *like_edge_query) if x is not None]
    key, value = Span.of(inputs.q, inputs.k), Span.of(inputs.v, *like_v)
    if inputs.att is not None:  # The values are the keys, so a lane must hold the same channels of both.
        key = value = Span.of(inputs.q, inputs.k, inputs.att, *like_v)
    return Variant(
        source,
        inputs.q.dtype,
        key=key,
        value=value,
        feature=Span.of(*features) if features else ABSENT,
        heads=inputs.q.shape[1],
        additive=inputs.is_additive,
        gatv2=inputs.att is not None,
        biased=inputs.bias is not None,
        masked=inputs.edge_mask is not None,
        dropout=inputs.dropout is not None,
    )


def _load(driver: Driver, variant: Variant) -> dict[str, Any]:
    """Load a variant from the disk, or compile, check and store it. So one from the disk needs no check."""
    name = disk_cache.entry_name(variant, driver.toolchain)
    if (image := disk_cache.read(name)) is not None:
        return driver.load(variant, image)
    image = driver.compile(variant)
    kernels = driver.load(variant, image)
    selfcheck.check(driver, variant, kernels)
    if not disk_cache.write(name, image):
        _log.info("Could not cache a compiled kernel. Set GTSCALE_CACHE to a writable folder to start faster.")
    return kernels
