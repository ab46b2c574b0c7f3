"""Write the JSON Schemas in schemas/ and the tables in docs/recipe.md, from the code that defines them."""

import argparse
import json
import re
import typing
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.cli.main import make_parser
from tokenmill.schemas import Export, Manifest, Quota, Recipe, Source, Split
from tokenmill.schemas.recipe import choices, plain

ROOT = Path(__file__).parent.parent
SECTIONS = {
    Recipe: "Top level",
    Source: "`[[sources]]`",
    Quota: "`[validation]`, and a source's `validation`",
    Split: "`[[splits]]`: the keys of `[validation]`, and these",
    Export: "`[[exports]]`",
}
TYPES = {"integer": "number", "string": "string", "boolean": "true or false"}


def schema_of(kind: type) -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(kind)}


def recipe_schema() -> dict[str, Any]:
    schema = schema_of(Recipe)
    # A file may leave these to the command line.
    schema["$defs"]["Recipe"]["required"] = []
    return schema


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def commands() -> dict[str, argparse.ArgumentParser]:
    (action,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    return dict(action.choices)


def type_name(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return type_name(next(option for option in schema["anyOf"] if option.get("type") != "null"))
    if "anyOf" in schema.get("items", ()):
        return "two strings, or a list of such pairs"
    if schema.get("type") == "array":
        return f"list of {type_name(schema['items'])}s"
    return TYPES.get(schema.get("type", ""), "table")


def settings_tables() -> str:
    flags = {action.dest: action.option_strings for action in commands()["build"]._actions}
    definitions, sections = recipe_schema()["$defs"], []
    for kind, title in SECTIONS.items():
        hints, rows = typing.get_type_hints(kind, include_extras=True), []
        for field in msgspec.structs.fields(kind):
            if kind is Split and field.name in Quota.__struct_fields__:
                continue
            unset = field.required or isinstance(field.default, Quota | tuple | None)
            rows.append(
                (
                    f"`{field.name}`",
                    "".join(f"`{flag}`" for flag in flags.get(f"{kind.__name__}.{field.name}", ())),
                    ", ".join(f"`{choice}`" for choice in choices(field.type))
                    or type_name(definitions[kind.__name__]["properties"][field.name]),
                    "required" * field.required if unset else f"`{json.dumps(plain(field.default))}`",
                    hints[field.name].__metadata__[-1].description,
                )
            )
        sections.append(f"### {title}\n\n{table(('Key', 'Flag', 'Value', 'Default', 'Meaning'), rows)}")
    return "\n\n".join(sections)


def spelling(action: argparse.Action) -> str:
    values = "|".join(action.choices) if action.choices else action.metavar or action.dest.upper()
    words = [] if action.nargs == 0 else [values] if isinstance(values, str) else list(values)
    return "`" + " ".join([*action.option_strings[-1:], *words]) + "..." * (action.nargs in ("*", "+")) + "`"


def command_tables() -> str:
    sections, running = [], {}
    for name, parser in commands().items():
        on_beam = [a for group in parser._action_groups if group.title == "running" for a in group._group_actions]
        running |= {spelling(action): action.help or "" for action in on_beam}
        own = [action for action in parser._actions if action.dest != "help" and action not in on_beam]
        settings = [action for action in own if "." in action.dest and name in ("build", "check-tokenizer")]
        rows = [(spelling(action), (action.help or "").replace("%%", "%")) for action in own if action not in settings]
        more = " It also takes the flags of [settings](#settings)." * bool(settings) + " Runs on Beam." * bool(on_beam)
        sections.append(f"### {name}\n\n{parser.description}{more}\n\n{table(('Argument', 'Meaning'), rows)}")
    shared = "### Commands that run on Beam\n\nBeam's own options go last, after `--`.\n\n"
    return "\n\n".join([*sections, shared + table(("Argument", "Meaning"), running.items())])


def contents() -> dict[Path, str]:
    page = (ROOT / "docs/recipe.md").read_text()
    for name, text in (("settings", settings_tables()), ("commands", command_tables())):
        before, start, _, end, after = re.split(f"(<!-- /?{name}\\b.*?-->)", page)
        page = f"{before}{start}\n\n{text}\n\n{end}{after}"
    return {
        ROOT / "schemas/recipe.schema.json": json.dumps(recipe_schema(), indent=2) + "\n",
        ROOT / "schemas/manifest.schema.json": json.dumps(schema_of(Manifest), indent=2) + "\n",
        ROOT / "docs/recipe.md": page,
    }


if __name__ == "__main__":
    for path, content in contents().items():
        path.write_text(content)
