"""The keys under `data` that have no effect on the graph at hand."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from gtscale.data.datasets.catalog import named_set
from gtscale.data.store.dataset import Dataset
from gtscale.data.table_files import table_parts

if TYPE_CHECKING:
    from gtscale.config import DataConfig

_OPTIONS = {"categorical": "min_count max_categories", "dates": "date_order", "text": "text_width text_model"}


def unused_data_keys(config: DataConfig, dataset: Dataset) -> list[str]:
    """Return warnings about the keys that `config` sets in vain. That about `fractions` comes with the split."""
    from gtscale.config.unused import because, set_values, warnings_about

    found: dict[str, str] = {}
    if named_set(config.name or "") is None:
        found |= because("only named sets are downloaded", "data", "download mirror timeout")
    # A run's config.yaml holds the default root as an absolute path.
    if config.name in (None, "synthetic") and config.root.name != type(config).model_fields["root"].default.name:
        found |= because("only data.name is looked for there", "data", "root")
    if dataset.report.features_from.startswith("given"):
        found |= because("the nodes have features", "data", "featureless")
    has_no_label_column = config.edges is not None and not (config.nodes and config.nodes.label)
    if config.synthetic is not None or has_no_label_column:
        found |= because("no labels are read", "data", "unlabelled")
    if config.synthetic is not None and dataset.task == "binary" and config.synthetic.classes != 2:
        found |= because("the task is binary", "data.synthetic", "classes")
    for key, table in {"data.edges": config.edges, "data.nodes": config.nodes}.items():
        if table is None:
            continue
        if all(map(_is_parquet, table_parts(table.path, key))):
            found |= because("the table is not text", key, "separator encoding")
        if table.text_model is not None:
            found |= because("the text is embedded", key, "text_width")
        for kind, options in _OPTIONS.items():
            if not getattr(table, kind):
                found |= because(f"{key}.{kind} names no column", key, options)
    return warnings_about(found, set_values(config, "data"))


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")
