"""Build the service's internal URLs for pages and responses, and the gallery's filter values."""

from collections.abc import Sequence
from urllib.parse import quote, urlencode

from evalsvc.schemas.cases import NamedClass, make_class_keys

_path_prefix = ""


def set_path_prefix(prefix: str) -> None:
    """Set the process-wide path `prefix` under which a reverse proxy exposes the service."""
    global _path_prefix
    _path_prefix = prefix


def _encode_query(**values: object) -> str:
    """Encode `values` as a query string. A list repeats its key, and None is omitted."""
    parameters = {name: value for name, value in values.items() if value is not None}
    return urlencode(parameters, doseq=True)


def build_url(path: str, /, **query: object) -> str:
    """Return the prefixed URL of `path` (unquoted, with a leading slash) and `query`."""
    full_path = _path_prefix + quote(path)
    parameters = _encode_query(**query)
    return f"{full_path}?{parameters}" if parameters else full_path


def build_gallery_url(run_id: str, /, **filters: object) -> str:
    """Return the URL of the gallery of run `run_id`, with `filters` as query parameters."""
    return build_url(f"/runs/{run_id}/cases", **filters)


def build_image_url(run_id: str, /, **query: object) -> str:
    """Return the URL of the image page of run `run_id`, with `query` as query parameters."""
    return build_url(f"/runs/{run_id}/image", **query)


def format_slice_filter(attribute: str, value: str | None) -> str:
    """Return the `slice` filter for `attribute`. `value=None` selects images that lack it."""
    return attribute if value is None else f"{attribute}={value}"


def make_class_options(classes: Sequence[NamedClass]) -> dict[str, str]:
    """Return `<select>` options (value to label) for `classes`, sorted by name."""
    keys = make_class_keys(classes)
    sorted_classes = sorted(classes, key=lambda each: each.name.casefold())
    return make_identity_options([keys[each.id] for each in sorted_classes])


def make_slice_options(slices: Sequence[tuple[str, str | None]]) -> dict[str, str]:
    """Return `<select>` options (value to label) for the (attribute, value) pairs in `slices`."""
    return {
        format_slice_filter(name, value): f"no {name}" if value is None else f"{name} = {value}"
        for name, value in slices
    }


def make_identity_options(names: Sequence[str]) -> dict[str, str]:
    """Return `<select>` options in which each of `names` is both the value and the label."""
    return {name: name for name in names}
