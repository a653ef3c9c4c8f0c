from itertools import count

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gtscale.config import DataConfig
from gtscale.data import load
from gtscale.data.loading import load_new
from tests.data.helpers import write


@pytest.fixture
def prepare(tmp_path, small_chunks):
    """Load a node table whose column `c` holds `cells`, as CSV, or as Parquet if they are an Arrow array."""
    numbers = count()

    def run(cells, trained=None, **keys):
        path = tmp_path / f"n{next(numbers)}"
        if isinstance(cells, pa.Array):
            pq.write_table(pa.table({"id": range(len(cells)), "c": cells}), path)
        else:
            pd.DataFrame({"c": cells}, dtype=object).to_csv(path, index_label="id")
        edges = write(path.with_suffix(".csv"), "source,target\n0,0\n")
        config = DataConfig(edges=edges, nodes={"path": path, **keys})
        return load(config) if trained is None else load_new(config, trained.transforms)

    return run
