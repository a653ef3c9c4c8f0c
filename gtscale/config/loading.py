"""Read a YAML file and its overrides into a checked `Config`, and write a `Config` back as YAML."""

import os
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gtscale.config.data import SOURCES
from gtscale.config.document import NAMED_TABLES, Document, Dumper, Key
from gtscale.config.fields import ANY_NAME, schema_fields
from gtscale.config.pinned import PINNED, check_pinned, pinned_keys, spells_out_defaults, with_pins
from gtscale.config.schema import Config
from gtscale.errors import UserError

VERSION = 1
_MOST_MISTAKES = 20  # that one message lists

_EXPECTED = {
    "bool": "true or false",
    "dict": "a block of `key: value` lines",
    "float": "a number, such as 0.003 or 3e-3",
    "int": "a whole number",
    "model": "a block of `key: value` lines",
    "path": "a path",
    "string": "text",
    "tuple": "a list, such as [a, b]",
}


def load_config(
    path: str | os.PathLike[str] | Mapping[str, Any] | Config | None, overrides: Sequence[str] = ()
) -> Config:
    """Read a job's config, apply overrides to it, and check the result.

    Args:
        path: The YAML file, its content as a dict, a config to change, or None to start from the defaults.
        overrides: Changes of the form `dotted.key=value`, as on the command line. Later ones win.

    Returns:
        The config, with every key that was not given at its default.

    Raises:
        UserError: If the file cannot be read, or a key is unknown, given twice or out of range. The message names
            the line or the override.

    Example:
        >>> from gtscale.config import load_config
        >>> config = load_config(None, ["data.name=synthetic", "train.lr=1e-3"])
        >>> config.train.lr, config.model.layers
        (0.001, 3)
    """
    document = _document(path)
    is_spelled_out = spells_out_defaults(document)
    for override in overrides:
        document.override(override)
    _drop_replaced_source(document)

    values = dict(document.values)
    if (version := values.pop("version", VERSION)) not in (VERSION, str(VERSION)):
        raise UserError(
            f"{document.place(('version',))}: this config has format version {version}, "
            f"and this gtscale reads version {VERSION}. Upgrade gtscale."
        )
    pins = check_pinned(values.pop(PINNED, []), document)
    for name, field in Config.model_fields.items():  # A heading with nothing under it keeps its defaults.
        if values.get(name, ...) is None and not field.is_required():
            del values[name]
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise UserError(_explain_all(error.errors(), document)) from None
    return with_pins(config, pins, document, is_spelled_out) if pins or is_spelled_out else config


def dump_config(config: Config) -> str:
    """Return a config as YAML text that reruns the job from any folder.

    Args:
        config: The config to write out.

    Returns:
        The text of a config file, with every default spelled out and every path absolute.

    Example:
        >>> from pathlib import Path
        >>> from gtscale.config import dump_config, load_config
        >>> text = dump_config(load_config(None, ["data.name=synthetic", "model.layers=2"]))
        >>> _ = Path("job.yaml").write_text(text)
        >>> load_config(Path("job.yaml")).model.layers
        2
    """
    values = config.model_dump(by_alias=True)
    values["data"] = {key: value for key, value in values["data"].items() if value is not None}
    if not config.data.predicts_links:
        del values["data"]["links"]
    if not config.objects.digests:
        del values["objects"]
    if (cluster := config.parallel.cluster) and os.path.isfile(cluster):  # noqa: PTH113 (never raises)
        values["parallel"]["cluster"] = Path(cluster)
    if pins := pinned_keys(config):
        values[PINNED] = pins
    return yaml.dump({"version": VERSION, **values}, Dumper=Dumper, sort_keys=False, allow_unicode=True)


def _document(source: Any) -> Document:
    if source is None:
        return Document("The command line")
    if isinstance(source, Config):
        return Document.of(source.model_dump(by_alias=True, exclude_unset=True))
    if isinstance(source, Mapping):
        return Document.of(source)
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"The config is of type {type(source).__name__}. Give the path of a YAML file, or a dict.")
    return Document.read(Path(source))


def _drop_replaced_source(document: Document) -> None:
    """Remove the graph that the file names if an override names another."""
    data = document.values.get("data")
    if not isinstance(data, dict):
        return
    if not any(data.get(source) and document.overridden(("data", source)) for source in SOURCES):
        return
    describes_path = data.get("path") and isinstance(data.get("edges"), dict) and "path" not in data["edges"]
    for source, companions in SOURCES.items():
        if source == "path" and describes_path:  # The keys under `edges` say how to read that file.
            continue
        kept = document.overridden(("data", source)) and (source != "name" or data.get(source) == "synthetic")
        if kept:
            continue
        for key in (source, *companions):
            if not document.overridden(("data", key)):
                data.pop(key, None)


def _explain_all(errors: list[ErrorDetails], document: Document) -> str:
    # A misspelt key also leaves the right one missing: that is one mistake.
    misspelt = {error["loc"][:-1] for error in errors if error["type"] == "extra_forbidden"}
    known = _known_keys(document)
    lines: dict[Key, str] = {}
    for error in errors:
        if error["type"] == "missing" and error["loc"][:-1] in misspelt:
            continue
        key = tuple(part for part in error["loc"] if isinstance(part, str))
        while key and error["type"] != "extra_forbidden" and ".".join(key) not in known:
            key = key[:-1]  # Pydantic appends the member of a union that it tried.
        if key in lines:
            continue
        if len(lines) == _MOST_MISTAKES:
            return "\n".join([*lines.values(), "There are more mistakes after these."])
        lines[key] = f"{document.place(key)}: {_explain(error, key, known)}"
    return "\n".join(lines.values())


def _known_keys(document: Document) -> set[str]:
    """Return the schema's dotted keys, with the names that the document gives its types in place of `ANY_NAME`."""
    schema, data = set(schema_fields(Config)), document.values.get("data")
    known = {key for key in schema if ANY_NAME not in key}
    for _, kind in NAMED_TABLES:
        names = data.get(kind) if isinstance(data, dict) else None
        for name in names if isinstance(names, dict) else ():
            inner = (key.replace(ANY_NAME, name) for key in schema if key.startswith(f"data.{kind}."))
            known |= {f"data.{kind}.{name}", *inner}
    return known


def _explain(error: ErrorDetails, key: Key, known: set[str]) -> str:
    dotted, kind, value = ".".join(key), error["type"], error["input"]
    if kind == "extra_forbidden":
        return f"unknown key {dotted}. {_suggest(key, known)}"
    if key == ("data",) and (kind == "missing" or value is None):
        return "no graph is named. Set data.name (try synthetic), data.path or data.edges."
    if kind == "missing":
        if isinstance(error["loc"][-1], int):
            return f"{dotted} has too few entries in {value}. Add the missing ones."
        return f"{dotted} is missing. Add it."
    if kind == "value_error":
        cause, _, advice = str(error["ctx"]["error"]).partition("; ")  # The schema's validators raise "cause; advice".
        return f"{dotted}: {cause}. {advice[0].upper()}{advice[1:]}." if advice else f"{dotted}: {cause}."

    wanted = error["msg"].partition(" should ")[2] or f"be valid ({error['msg']})"
    if kind.endswith(("_type", "_parsing")) and (expected := _EXPECTED.get(kind.partition("_")[0])):
        wanted = f"be {expected}"
    return f"{dotted} must {wanted}, but is {'empty' if value is None else repr(value)}."


def _suggest(key: Key, known: set[str]) -> str:
    """Return a sentence that names the key which the user probably meant."""
    *section, name = key
    if "." in name and ".".join(key) in known:
        return "Dotted keys are for the command line; in a file, indent each part under the one before."
    siblings = sorted(other.split(".")[-1] for other in known if other.split(".")[:-1] == section)
    elsewhere = sorted(other for other in known if other.split(".")[-1] == name.lower())
    close = get_close_matches(name.lower(), siblings, n=1, cutoff=0.75 if elsewhere else 0.6)
    if guesses := [".".join((*section, match)) for match in close] or elsewhere:
        return f"Did you mean {' or '.join(guesses)}?"
    return f"The keys here are {', '.join(siblings)}."
