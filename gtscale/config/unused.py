"""Which keys a job sets although they have no effect on it. Such keys warn, and never stop a job.

A key counts as set if it leaves its default, since a run's config.yaml spells out every key.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from gtscale.config.fields import inner_sections
from gtscale.config.schema import Config, ModelConfig
from gtscale.registry.layers import LAYERS

# For each dotted key, why it has no effect: a clause that follows "because".
Reasons = dict[str, str]


def set_values(section: BaseModel, name: str = "") -> dict[str, Any]:
    """Return the value of every key in `section`, whose dotted name is `name`, that leaves its default."""
    values: dict[str, Any] = {}
    for attribute, field in type(section).model_fields.items():
        key, value = f"{name}.{field.alias or attribute}".lstrip("."), getattr(section, attribute)
        if isinstance(value, BaseModel):
            values |= set_values(value, key)
        elif sections := inner_sections(value):
            for inner, each in sections.items():
                values |= set_values(each, f"{key}.{inner}")
        elif value != field.get_default(call_default_factory=True):
            values[key] = value
    return values


def because(reason: str, section: str, keys: str) -> Reasons:
    """Give `reason` to each of the space-separated `keys` of `section`."""
    return {f"{section}.{key}": reason for key in keys.split()}


def warnings_about(reasons: Reasons, given: Iterable[str]) -> list[str]:
    """Return one warning for each reason that applies to any of the `given` keys."""
    keys = defaultdict(list)
    for key in filter(reasons.__contains__, given):
        keys[reasons[key]].append(key)
    return [f"{', '.join(x)} {'has' if len(x) == 1 else 'have'} no effect, because {why}" for why, x in keys.items()]


def unused_model_keys(model: ModelConfig) -> Reasons:
    """Return the keys that do not reach the model which `model` describes."""
    if model.class_ is not None:
        built_in = (
            "conv kernel block layers hidden heads dropout attention_dropout global_attention norm node_embedding "
            "feature_hops label_hops"
        )
        return because("model.class takes only model.args", "model", built_in)
    layer = LAYERS[model.conv]
    found = because("only model.class is checked", "model", "check")
    if layer.precomputes:
        unread = "kernel block global_attention"
        found |= because(f"{model.conv} attends only over each node's metapaths", "model", unread)
        return found | because(f"{model.conv} reads labels as model.label_hops says", "model", "label_input")
    found |= because(f"{model.conv} has no metapaths", "model", "feature_hops label_hops")
    if not model.has_heads:
        found |= because(f"{model.conv} has {'one head' if layer.attention else 'no attention'}", "model", "heads")
    if layer.attention is None:
        return found | because(f"{model.conv} has no attention", "model", "kernel attention_dropout")
    if layer.always_fused:
        found |= because(f"{model.conv} is always fused", "model", "kernel")
    if not layer.drops_attention:
        found |= because(f"{model.conv} drops no attention weights", "model", "attention_dropout")
    return found


def unused_in_any_launch(config: Config) -> Reasons:
    """Return the keys outside `data` that other keys leave without effect, whatever the graph and the ranks."""
    model, train, parallel = config.model, config.train, config.parallel
    found = unused_model_keys(model)
    if model.class_ is None and (not LAYERS[model.conv].projects_on_arrival or model.kernel == "unfused"):
        found |= because("only a fused transformer projects on arrival", "parallel", "send_inputs")
    if model.precomputes:
        reason = f"{model.conv} reads the graph only before training"
        found |= because(reason, "train", "edge_dropout edge_priority")
        found |= because(reason, "parallel", "partition assignment wire rebalance features feature_cache_gb")
    if parallel.strategy == "gp-2d" and parallel.head_groups is None:
        found.pop("model.heads", None)  # It shapes the grid.

    if config.objects.optimizer is not None:
        found |= because("the optimiser that was given has its own", "train", "lr weight_decay")
    if not train.edge_dropout:
        found |= because("train.edge_dropout is 0", "train", "edge_priority")
    if train.clusters in (None, 1):
        found |= because("every epoch is on the whole graph without train.clusters", "train", "whole_graph_epochs")
    elif not train.cluster_epochs:
        found |= because("train.whole_graph_epochs covers the whole run", "train", "clusters")
    if train.warmup >= train.epochs:
        found |= because("the warm-up lasts the whole run", "train", "schedule")
    if parallel.assignment is not None:
        found |= because("parallel.assignment overrides it", "parallel", "partition")
    if parallel.strategy not in ("auto", "gp-2d"):
        found |= because(f"the strategy is {parallel.strategy}, not gp-2d", "parallel", "head_groups")
    return found
