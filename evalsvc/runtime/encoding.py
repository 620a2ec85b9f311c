"""Text decoding, YAML parsing and compression signatures, shared by the readers and the client."""

import json
import re
from typing import Any

lazy import yaml

GZIP_MAGIC = b"\x1f\x8b"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

_SURROGATE_ESCAPE = re.compile("[\udc80-\udcff]")
_ESCAPED_BYTE = re.compile("⟨[0-9A-F]{2}⟩")


def decode_text(content: bytes | memoryview) -> str:
    """Decode `content` as UTF-8, escaping each invalid byte, as in ⟨B9⟩.

    No other encoding is guessed. Names in another encoding stay distinct, and still join with the
    same names in another such file. Python's own escapes are unsuitable: a backslash is special in
    JSON and in paths, and a surrogate cannot be encoded in a response.
    """
    text = str(content, "utf-8-sig", "surrogateescape")
    if text.isascii():
        return text
    return _SURROGATE_ESCAPE.sub(lambda match: f"⟨{ord(match[0]) & 0xFF:02X}⟩", text)


def format_field_value(value: object) -> str:
    """Format `value` for a form field, query parameter or flag: a str as is, others as JSON."""
    return value if isinstance(value, str) else json.dumps(value)


def has_escaped_bytes(name: object) -> bool:
    """Return whether `name` is a string in which `decode_text` escaped an invalid byte."""
    return isinstance(name, str) and _ESCAPED_BYTE.search(name) is not None


def parse_yaml_mapping(text: str) -> dict[str, Any]:
    """Parse `text`, or return {} if it is not a mapping. Raises ValueError for invalid YAML."""
    try:
        # BaseLoader keeps every value as text, so a class called "no" stays "no".
        document = yaml.load("\n".join(text.splitlines()), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"it is not valid YAML: {' '.join(str(error).split())}") from None
    return document if isinstance(document, dict) else {}
