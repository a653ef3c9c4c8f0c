"""The keys under `data` that have no effect on the graph at hand."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gtscale.data.datasets.catalog import named_set
from gtscale.data.store.dataset import Dataset
from gtscale.data.table_files import is_parquet, table_parts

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
    by_type = dataset.transforms.node_types.values() if dataset.types and dataset.transforms else ()
    if dataset.report.features_from.startswith("given") or (by_type and not any(x.featureless for x in by_type)):
        found |= because("the nodes have features", "data", "featureless")
    has_no_label_column = config.tables and not any(getattr(table, "label", ()) for table in config.tables.values())
    if config.synthetic is not None or has_no_label_column:
        found |= because("no labels are read", "data", "unlabelled")
    if config.synthetic is not None and dataset.task == "binary" and config.synthetic.classes != 2:
        found |= because("the task is binary", "data.synthetic", "classes")
    for key, table in config.tables.items():
        if dataset.links is not None:
            found |= because("the task is to predict links", key, "label split")
        describes_text = not set_values(table).keys().isdisjoint({"separator", "encoding"})
        if describes_text and all(map(is_parquet, table_parts(table.path, key))):
            found |= because("the table is not text", key, "separator encoding")
        if table.text_model is not None:
            found |= because("the text is embedded", key, "text_width")
        for kind, options in _OPTIONS.items():
            if not getattr(table, kind):
                found |= because(f"{key}.{kind} names no column", key, options)
    if dataset.links is not None:
        found |= _unused_in_link_job(config, dataset)
    return warnings_about(found, set_values(config, "data"))


def _unused_in_link_job(config: DataConfig, dataset: Dataset) -> dict[str, str]:
    from gtscale.config.data import LINK_FRACTIONS
    from gtscale.config.unused import because

    links, found = config.links, because("the task is to predict links", "data", "labels unlabelled")
    if dataset.report.split == "given":
        keys = "split" if config.fractions == LINK_FRACTIONS else "split fractions"
        found |= because("the links' split is given", "data", keys)
    if not links.paths:
        found |= because("data.links names no table", "data.links", "source target header separator encoding")
    if not (links.val_negatives or links.test_negatives):
        found |= because("data.links names no table of negatives", "data.links", "per_link")
    return found
