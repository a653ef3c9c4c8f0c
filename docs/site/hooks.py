"""MkDocs hooks that add the repository's own pages to the site, and generate the command and key references.

A page asks for generated text with a block like the following. What stands inside it is for readers on a code host.

    <!-- generated: keys -->
    ...
    <!-- end -->

Running this file, as `make format` does, also writes the key reference into its block in config.md.
"""

import logging
import os
import re
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pygments.formatters import HtmlFormatter
from typer.main import get_command

from gtscale.cli import agp, main
from gtscale.config import Config
from gtscale.config.fields import schema_fields
from gtscale.config.roles import Role, keys_with

DOCS = Path(__file__).resolve().parent.parent
# The pages that lie outside docs/, by their names in the site.
OUTSIDE = {"index.md": DOCS.parent / "README.md", "contributing.md": DOCS.parent / "CONTRIBUTING.md"}
BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}

log = logging.getLogger("mkdocs.hooks")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, path in OUTSIDE.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))
    colours = HtmlFormatter(nobackground=True).get_style_defs(".codehilite")
    files.append(File.generated(config, "site/pygments.css", content=colours))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    source = OUTSIDE.get(page.file.src_uri, DOCS / page.file.src_uri)
    markdown = re.sub(r"(?s)<!-- generated: (\w+) -->.*?<!-- end -->", lambda block: GENERATED[block[1]](), markdown)
    return re.sub(r"\[([^][]*)\]\((?!\w+:)([^)#\s]+)(#[^)]*)?\)", lambda link: relink(link, source), markdown)


def relink(link: re.Match[str], source: Path) -> str:
    """Return a link of the page `source` as the site needs it. A link to code, which the site lacks, becomes text."""
    text, target, anchor = link[1], Path(os.path.normpath(source.parent / link[2])), link[3] or ""
    for name, path in OUTSIDE.items():
        if target == path:
            return f"[{text}]({name}{anchor})"
    if target.is_relative_to(DOCS):
        return f"[{text}]({target.relative_to(DOCS)}{anchor})"
    if not target.exists():
        log.warning("%s links to %s, which does not exist.", source.name, link[2])
    return text


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def key_reference() -> str:
    """Return a table of keys for each section of the config."""
    fields = schema_fields(Config)
    sections: dict[str, list[list[str]]] = {}
    for key, field in fields.items():
        if key in Config.model_fields and key != "output":
            continue  # These sections have a heading in place of a row.
        roles = ", ".join(f"[{role_name(role)}](#roles)" for role in Role if key in keys_with(Config, role))
        meaning = " ".join([*str(field.description).split(), choices(field)])
        sections.setdefault(key.rpartition(".")[0], []).append([f"`{key}`", default(field), meaning, roles])
    header = ["key", "default", "meaning and choices", "role"]
    return "\n\n".join(f"### {name or 'Top level'}\n\n{table(header, rows)}" for name, rows in sections.items())


def role_name(role: Role) -> str:
    return role.name.lower().replace("_", " ")


def default(field: FieldInfo) -> str:
    """Return a key's default as a config would spell it, or nothing if the key is unset or empty by default."""
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, (), {}) or isinstance(value, BaseModel):
        return ""
    spelled = yaml.safe_dump([str(value) if isinstance(value, Path) else value], default_flow_style=True)
    return f"`{spelled.strip()[1:-1]}`"


def choices(field: FieldInfo) -> str:
    """Return a sentence that gives a key's allowed values or its range, or nothing if it has neither."""
    kinds = [kind for kind in get_args(field.annotation) if kind is not type(None)]
    for kind in (field.annotation, *kinds):
        if get_origin(kind) is Literal:
            opening = "One of" if kind is field.annotation or len(kinds) == 1 else "By name:"
            return f"{opening} {', '.join(f'`{choice}`' for choice in get_args(kind))}."
    bounds = [
        f"{sign}&nbsp;{'2⁶³' if bound == 2**63 else format(bound, ',.10g')}"
        for rule in field.metadata
        for name, sign in BOUNDS.items()
        if (bound := getattr(rule, name, None)) is not None
    ]
    return f"It must be {' and '.join(bounds)}." if bounds else ""


def command_reference() -> str:
    """Return the usage, the description and the options of every command."""
    parts = []
    for program, app in {"gtscale": main.app, "agp": agp.app}.items():
        for name, command in get_command(app).commands.items():  # type: ignore[attr-defined]
            context = command.make_context(f"{program} {name}", [], resilient_parsing=True)
            usage = " ".join([program, name, *command.collect_usage_pieces(context)])
            parts += [f"## {program} {name}", f"```text\n{usage}\n```", command.help]
            records = [parameter.get_help_record(context) for parameter in command.params]
            if rows := [argument_row(*record) for record in records if record]:
                parts.append(table(["argument", "meaning"], rows))
    return "\n\n".join(parts)


def argument_row(spelling: str, meaning: str) -> list[str]:
    without_python_types = re.sub(r" <list\[\w+\]>| range(?=>)", "", spelling)
    return [f"`{without_python_types}`", " ".join(meaning.split())]


GENERATED = {"keys": key_reference, "commands": command_reference}


if __name__ == "__main__":
    keys_page = DOCS / "config.md"
    before, start, rest = keys_page.read_text().partition("<!-- generated: keys -->")
    keys_page.write_text(f"{before}{start}\n{key_reference()}\n\n{rest[rest.index('<!-- end -->') :]}")
