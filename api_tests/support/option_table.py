"""The reference table of options. Run this module to rewrite it."""

import json
import re

from api_tests.support.paths import ROOT
from evalsvc import Options

PAGE = ROOT / "docs" / "options.md"


def render_options_page():
    rows = ["| Option | Values | Meaning |", "|---|---|---|"]
    for name, schema in Options.model_json_schema()["properties"].items():
        kinds = [kind for kind in schema.get("anyOf", [schema]) if kind.get("type") != "null"]
        meaning = " ".join(schema["description"].split())
        if schema["default"] is not None:
            meaning += f" Default: {json.dumps(schema['default']).strip(chr(34))}."
        rows.append(f"| `{name}` | {', '.join(map(_format_values, kinds))} | {meaning} |")
    return re.sub(
        r"(?m)^\| Option .*\n(\|.*\n)*", lambda _: "\n".join(rows) + "\n", PAGE.read_text()
    )


def _format_values(kind):
    if choices := kind.get("enum") or ("const" in kind and [kind["const"]]):
        return ", ".join(f"`{choice}`" for choice in choices)
    names = {"array": "a list", "object": "a mapping", "boolean": "true, false", "string": "text"}
    return names.get(kind["type"], "a number")


if __name__ == "__main__":
    PAGE.write_text(render_options_page())
