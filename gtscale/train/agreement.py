"""Checks that the ranks of a job mean the same training."""

import numpy as np

from gtscale.config import Config
from gtscale.config.roles import Role, keys_with
from gtscale.data import Dataset
from gtscale.errors import UserError
from gtscale.partition.partition import Partition
from gtscale.partition.stored import load_partition
from gtscale.runtime.job import Job
from gtscale.train.consistency import Description, checksum, differences
from gtscale.train.rank_data import layout_of


def require_agreement(job: Job, own: Description) -> None:
    """Refuse a job whose ranks differ, as they would hang or train one model on two graphs. Every rank must call it."""
    per_host = keys_with(Config, Role.HOST_PATH)
    first, *others = job.all_gather_json({key: value for key, value in own.items() if key not in per_host})
    for rank, other in enumerate(others, 1):
        if found := differences(other, first):
            raise UserError(
                f"Rank {rank} differs from rank 0: {'; '.join(found.values())}. "
                "Give every host the same command, config, data files and version of gtscale."
            )


def checked_partition(config: Config, dataset: Dataset, job: Job) -> Partition:
    """Return the job's partition, once every rank has the same one."""
    partition = load_partition(dataset, config.parallel, job.world_size, layout_of(config, job.world_size).head_groups)
    order = () if partition.order is None else (partition.order,)
    require_agreement(job, {"partition": checksum(np.array(partition.bounds), *order)})
    return partition
