"""Which keys of a config go into the hashes that name a run's folder and a store's.

The keys of the first release always do. A key that was added later does so only where it leaves its default, so a
job that does not use it keeps its folders. A new key therefore needs no entry here, but its default must mean what
gtscale did before the key existed.
"""

from collections.abc import Container
from typing import Any

from pydantic import BaseModel

from gtscale.config.fields import inner_sections

_TABLE = "path features header separator decimal encoding"
# By the dotted name of the section. Never add to these, and never reorder them in the schema.
_FIRST_RELEASE = {
    "": "data model train parallel output",
    "data": "name path edges nodes synthetic root download mirror timeout store undirected featureless standardize "
    "task labels unlabelled split fractions",
    "data.edges": f"{_TABLE} source target",
    "data.nodes": f"{_TABLE} id label split",
    "data.synthetic": "nodes degree features edge_features classes skew signal seed",
    "model": "conv kernel block layers hidden heads dropout attention_dropout class_ args",
    "train": "epochs lr weight_decay schedule warmup clip patience edge_dropout seed precision device eval_every "
    "checkpoint_every tensorboard trace",
    "parallel": "strategy partition assignment head_groups send_inputs wire recompute rebalance cpu_ranks features "
    "feature_cache_gb cluster timeout",
}


def left_out_of_hash(section: BaseModel, ignored: Container[str], name: str = "") -> dict[str, Any]:
    """Return pydantic's `exclude` argument for hashing `section`, whose dotted name is `name`.

    It leaves out the dotted keys in `ignored`, and every later key that has its default value.
    """
    excluded: dict[str, Any] = {}
    for key, field in type(section).model_fields.items():
        dotted, value = f"{name}.{key}".lstrip("."), getattr(section, key)
        is_later = key not in _FIRST_RELEASE.get(name, "").split()
        if dotted in ignored or (is_later and value == field.get_default(call_default_factory=True)):
            excluded[key] = True
        elif isinstance(value, BaseModel):
            excluded[key] = left_out_of_hash(value, ignored, dotted)
        elif sections := inner_sections(value):
            excluded[key] = {x: left_out_of_hash(inner, ignored, f"{dotted}.{x}") for x, inner in sections.items()}
    return excluded
