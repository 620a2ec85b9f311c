"""Reader for flat JSON records, one per box, as supervision's JSONSink writes."""

from dataclasses import replace
from itertools import chain
from typing import Any

import msgspec

from evalsvc.formats.in_memory.tables import build_box_table
from evalsvc.formats.json.columns import read_columns
from evalsvc.formats.json.records import decode_json, read_array, to_json_array
from evalsvc.formats.tabular.headers import parse_box_header
from evalsvc.formats.tabular.tables import BoxTable
from evalsvc.io.source import Source


def read_json_table(source: Source) -> BoxTable:
    """Parse `source` as a table whose columns are the fields that any record has a value for."""
    source = replace(source, content=to_json_array(source.text))
    names = [name for name in _list_field_names(source) if name.isidentifier()]
    header = parse_box_header(names, source.role)
    fields: list[tuple[str, Any, None]] = [
        (name, float | None if name in header.numeric_columns else Any, None)
        for name in header.used_columns
    ]
    columns = read_columns(source.text, msgspec.defstruct("Row", fields, gc=False), source.role)
    for column in columns.values():
        if column.dtype == object:
            column[column == ""] = None
    return build_box_table(columns, header, source.role, "json_table")


def _list_field_names(source: Source) -> dict[str, None]:
    def list_chunk_names(chunk: bytes) -> list[str]:
        records = decode_json(chunk, list[dict[str, Any]])
        # JSONSink writes "" for fields that the detections do not have.
        return [
            name
            for name in dict.fromkeys(chain.from_iterable(records))
            if any(record.get(name) not in ("", None) for record in records)
        ]

    return dict.fromkeys(chain(*read_array(source.text, list_chunk_names, dict, source.role)))
