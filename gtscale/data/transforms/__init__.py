"""What preparing a graph fits to it. Each transform has `fit` and `apply`, and `Transforms` holds them all."""

from gtscale.data.transforms.schema import Transforms

__all__ = ["Transforms"]
