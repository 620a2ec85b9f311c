"""Parse Ultralytics' data.yaml. The client imports this module, so it must not import NumPy."""

from collections.abc import Mapping
from typing import Any

from evalsvc.errors import InputError
from evalsvc.io.split_names import DATA_YAML_SPLITS
from evalsvc.runtime.encoding import parse_yaml_mapping


def parse_data_yaml(text: str, location: str) -> Mapping[str, Any]:
    """Parse `text`, or raise an InputError that names `location` if it is invalid."""
    try:
        return parse_yaml_mapping(text)
    except ValueError as error:
        raise InputError("invalid_class_names", f"{location}: {error}.") from None


def get_split_entries(data_yaml: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return each split's paths in `data_yaml`: image directories or image list files."""
    entries = {}
    for split in DATA_YAML_SPLITS:
        value = data_yaml.get(split)
        paths = value if isinstance(value, list) else [value]
        entries[split] = [
            path.replace("\\", "/") for path in paths if path and isinstance(path, str)
        ]
    return entries
