"""The schema of a job, and the functions that read and write it as YAML."""

from gtscale.config.data import DataConfig, SyntheticGraph, Task
from gtscale.config.loading import dump_config, load_config
from gtscale.config.schema import Config, ModelConfig, ParallelConfig, TrainConfig
from gtscale.config.tables import EdgeTable, NodeTable, TableFile

__all__ = [
    "Config",
    "DataConfig",
    "EdgeTable",
    "ModelConfig",
    "NodeTable",
    "ParallelConfig",
    "SyntheticGraph",
    "TableFile",
    "Task",
    "TrainConfig",
    "dump_config",
    "load_config",
]
