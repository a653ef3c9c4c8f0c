"""YAML text and `key=value` overrides as one nested mapping that remembers where each key was given.

Scalars stay text until the schema says what they are. So `1e-3` is a number where one is wanted, a column
named `no` or `007` keeps its spelling, and `true` never passes for 1.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from gtscale.errors import UserError
from gtscale.units import size_text

Key = tuple[str, ...]

# The schema gives no types below this key, so YAML's own rules decide there.
UNTYPED: Key = ("model", "args")
# Here a lone value is short for `{path: value}`, so that it merges with the table's other keys.
TABLES = (("data", "edges"), ("data", "nodes"))
NAMED_TABLES = (("data", "edge_types"), ("data", "node_types"))  # The same holds for each entry under these.
_MERGE = "tag:yaml.org,2002:merge"

MAX_BYTES = 2_000_000  # of the file, and of its text with every alias written out
MAX_VALUES = 50_000  # keys, values, lists and blocks, with every alias written out
MAX_DEPTH = 64
_TOO_DEEP = f"the values are nested deeper than the limit of {MAX_DEPTH} levels. Flatten them."
# An escape can spell these, but no file name or output can hold them. The other surrogates stand for a name's bytes.
_NOT_TEXT = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


class _Refused(yaml.MarkedYAMLError):
    """The text is valid YAML that is not read. Its `problem` gives the cause and the fix."""


class _Loader(yaml.SafeLoader):
    """A loader that stops at the first node past a limit. A few lines of aliases can stand for billions of values."""

    def __init__(self, text: str | bytes = "", depth: int = 0) -> None:
        super().__init__(text)
        self._depth, self._values, self._characters = depth, 0, 0

    def get_single_node(self) -> yaml.Node | None:
        try:
            return super().get_single_node()
        except (ValueError, OverflowError):  # The scanner does not check the numbers in escapes and directives.
            raise yaml.MarkedYAMLError(None, None, "a number is out of range", self.get_mark()) from None

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event = self.peek_event()
        is_alias = isinstance(event, yaml.AliasEvent)
        if not is_alias:
            self._count(getattr(event, "value", ""), self._depth, event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            self._count_copy(node, self._depth, event)
        return node

    def _count_copy(self, node: Any, depth: int, alias: Any) -> None:
        if node.end_mark is None:
            raise _Refused(None, None, "an alias refers to the block that holds it. Remove it.", alias.start_mark)
        self._count(node.value if isinstance(node, yaml.ScalarNode) else "", depth, alias)
        if isinstance(node, yaml.CollectionNode):
            for inner in chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
                self._count_copy(inner, depth + 1, alias)

    def _count(self, text: str, depth: int, event: Any) -> None:
        self._values, self._characters = self._values + 1, self._characters + len(text)
        if depth > MAX_DEPTH:
            raise _Refused(None, None, _TOO_DEEP, event.start_mark)
        if found := _NOT_TEXT.search(text):
            problem = f"{found[0]!r} is not a character of text. Use single quotes, in which a backslash is itself."
            raise _Refused(None, None, problem, event.start_mark)
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            problem = (
                f"with its aliases written out, the YAML passes the limit of {MAX_VALUES:,} values or "
                f"{size_text(MAX_BYTES)}. Use fewer aliases, or a pattern such as emb_* for a long list of columns."
            )
            raise _Refused(None, None, problem, event.start_mark)


class Dumper(yaml.SafeDumper):
    def choose_scalar_style(self) -> str:
        # Outside double quotes, this line break would be read back as a space.
        return '"' if "\x85" in getattr(self.event, "value", "") else super().choose_scalar_style()


for _class in (_Loader, Dumper):  # YAML 1.1 would read 1e-3 as text.
    _class.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )
Dumper.add_multi_representer(Path, lambda dumper, path: dumper.represent_str(str(path.absolute())))


@dataclass
class Document:
    """The values of a config before they are checked, with the place of each key for error messages."""

    name: str
    values: dict[str, Any] = field(default_factory=dict)
    _places: dict[Key, str] = field(default_factory=dict)
    _overrides: dict[Key, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Document":
        """Parse the YAML file at `path`."""
        document = cls(str(path))
        try:
            with path.open("rb") as file:
                text = file.read(MAX_BYTES + 1)
            if len(text) > MAX_BYTES:
                raise UserError(
                    f"{path} is larger than the limit of {size_text(MAX_BYTES)} for YAML. Check that it is the right "
                    "file; a graph is given as data.path=FILE."
                )
            root = _Loader(text).get_single_node()
            if root is not None and not isinstance(root, yaml.MappingNode):
                raise UserError(f"{path} is not a config. It should hold `key: value` lines, such as `data:`.")
            document.values = document._value(root, (), None)
        except OSError as error:
            raise UserError(f"Cannot read the config {path}: {error.strerror}. Check the path.") from None
        except yaml.MarkedYAMLError as error:
            raise UserError(f"{path}, {_explain_syntax(error)}") from None
        except yaml.YAMLError:
            raise UserError(f"{path} is not UTF-8 text. Give a YAML config, saved as UTF-8.") from None
        return document

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Document":
        """Take what a YAML file would hold from a dict, whose values may also be paths and NumPy's numbers."""
        document = cls("The config")
        try:
            root = _Loader(json.dumps(values, default=_plain, ensure_ascii=False)).get_single_node()
        except (TypeError, ValueError, yaml.YAMLError) as error:
            raise UserError(
                f"The config cannot be read ({getattr(error, 'problem', error)}). It takes text, numbers, paths, lists "
                "and dicts. Give DataFrames, models and functions as arguments of their own, such as data=."
            ) from None
        document.values = document._value(root, (), document.name)
        document._places, document._overrides = document._overrides, {}
        return document

    def override(self, text: str) -> None:
        """Apply one `dotted.key=value`. A mapping is merged into the one it meets."""
        if not isinstance(text, str):
            raise UserError(f"An override is of type {type(text).__name__}. Write it as text, as in 'train.epochs=50'.")
        place = f"Override {text}"
        dotted, equals, value = (part.strip() for part in text.partition("="))
        key = tuple(dotted.split("."))
        if not equals or not all(key):
            raise UserError(f"{text!r} is not an override. Write it as key=value, such as train.epochs=50.")
        if len(key) > MAX_DEPTH:
            raise UserError(f"{place}: {_TOO_DEEP}")
        for depth in range(len(key)):
            self._overrides[key[: depth + 1]] = place
        try:
            if value.startswith(("[", "{", '"', "'")):
                node = _Loader(value, len(key)).get_single_node()
            else:  # The value is taken whole, so that a path may hold `#` or `: `.
                node = yaml.ScalarNode(_Loader("").resolve(yaml.ScalarNode, value, (True, False)), value)
            nested = self._value(node, key, place)
        except _Refused as error:
            raise UserError(f"{place}: {error.problem}") from None
        except yaml.YAMLError:
            raise UserError(f"{place}: the value is not valid YAML. Check its brackets and quotes.") from None
        for name in reversed(key):
            nested = {name: nested}
        self.values = _merged(self.values, nested)

    def overridden(self, key: Key) -> bool:
        return key in self._overrides

    def place(self, key: Key) -> str:
        """Return where `key`, or else the nearest section around it, was given: a line of the file or an override."""
        if not key:
            return self.name
        written, overridden = self._places.get(key), self._overrides.get(key)
        is_section = any(other[:-1] == key for other in self._places)
        if written and overridden and is_section:
            return f"{written} with {overridden[0].lower()}{overridden[1:]}"
        return overridden or written or self.place(key[:-1])

    def _value(self, node: yaml.Node | None, key: Key, override: str | None) -> Any:
        if node is None:
            return {}
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, key, override) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, override)
        if node.tag.endswith(":null") or key[: len(UNTYPED)] == UNTYPED:
            try:
                return _Loader("").construct_object(node)
            # It only looks like its type, as 2024-13-01 looks like a date, or a tag gives it a type that it lacks.
            except (ValueError, OverflowError, LookupError, AttributeError):
                kind = node.tag.rpartition(":")[2]
                raise UserError(f"{self.place(key)}: {node.value!r} is not a valid {kind}. Quote it.") from None
        return {"path": node.value} if key in TABLES or key[:-1] in NAMED_TABLES else node.value

    def _mapping(self, node: yaml.MappingNode, key: Key, override: str | None) -> dict[str, Any]:
        def place(name: yaml.Node) -> str:
            return override or f"{self.name}, line {name.start_mark.line + 1}"

        first: dict[str, yaml.Node] = {}
        for name, _ in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise UserError(f"{place(name)}: a key must be a plain name. Check the brackets.")
            if (earlier := first.setdefault(name.value, name)) is not name:
                also = "" if override else f" (first on line {earlier.start_mark.line + 1})"
                raise UserError(f"{place(name)}: {'.'.join((*key, name.value))} is given twice{also}. Keep one.")

        values: dict[str, Any] = {}
        for name, value in sorted(node.value, key=lambda pair: pair[0].tag != _MERGE):
            if name.tag == _MERGE:  # The block's own keys win over those of `<<: *anchor`, and so do earlier anchors.
                for base in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(base, yaml.MappingNode):
                        raise UserError(f"{place(name)}: `<<` takes blocks of keys. Write it as `<<: *anchor`.")
                    values |= self._mapping(base, key, override)
                continue
            inner = (*key, name.value)
            (self._overrides if override else self._places)[inner] = place(name)
            values[name.value] = self._value(value, inner, override)
        return values


def _plain(value: Any) -> Any:
    """Return a value that JSON does not know as one that it does."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {name: _merged(old.get(name), value) for name, value in new.items()}


def _explain_syntax(error: yaml.MarkedYAMLError) -> str:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    problem = error.problem
    if isinstance(error, _Refused):
        return f"line {line}: {problem}"
    if error.context and error.context_mark:
        problem = f"{error.context} from line {error.context_mark.line + 1}, {problem}"
    return f"line {line}: not valid YAML ({problem}). Check the brackets, quotes and indentation (spaces only)."
