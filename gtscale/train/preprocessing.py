"""Collects what a run keeps of its training graph, so that it can predict without that graph's files."""

import torch

from gtscale.config import Config
from gtscale.data import Dataset
from gtscale.data.transforms import Transforms
from gtscale.models.instantiate import ModelSizes
from gtscale.runs.preprocessing import Preprocessing
from gtscale.train.tasks import make_task


def preprocessing_of(config: Config, dataset: Dataset, transforms: Transforms) -> Preprocessing:
    task = make_task(config, dataset, torch.device("cpu"))
    sizes = ModelSizes.of(config, dataset, task.output_width(config, dataset))
    return Preprocessing(graph=dataset.fingerprint, sizes=sizes._asdict(), task=task.state(), transforms=transforms)
