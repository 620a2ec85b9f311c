"""Recognize and resolve split names, independently of the dataset layout."""

import re
from collections.abc import Collection, Sequence

from evalsvc.errors import InputError, format_examples, quote_value

ALL_SPLITS = "all"
SPLIT_NAME = re.compile(
    r"(trainval|train(?:ing)?|minival|val(?:id|idation)?|test(?:ing|-dev)?)\d*", re.IGNORECASE
)
# The keys of data.yaml that define a split. Of two keys with the same files, the first is used.
DATA_YAML_SPLITS = ("train", "val", "valid", "validation", "minival", "test")
# The stems of text files that list a split's images and are not label files.
IMAGE_LIST_SPLITS = ("train", "val", "valid", "test", "trainval")
_SPLIT_PRIORITY = ("val", "minival", "test", None, "trainval", "train")


class SeveralSplitsError(InputError):
    """The ground truth has several splits, and the `split` option is not set."""

    splits: Sequence[str] = ()  # in descending order of likelihood


def canonicalize_split(name: str) -> str | None:
    """Return the canonical name ("val" for "Validation" or "val2017"), or None if nonstandard."""
    match = SPLIT_NAME.fullmatch(name)
    return re.sub(r"(ing|id|idation|-dev)$", "", match[1].lower()) if match else None


def extract_split_name(name: str) -> str | None:
    """Return the last split name in `name` ("val2017" in "instances_val2017.json"), or None."""
    tokens = re.split(r"[_. ]|-(?!dev)", name)
    return next(filter(canonicalize_split, reversed(tokens)), None)


def resolve_split_name(requested: str, names: Collection[str]) -> str | None:
    """Return the entry of `names` that `requested` refers to; None if absent or ambiguous.

    Tries an exact match, a case-insensitive match, and then an alias ("val" matches "valid").
    """
    if requested in names:
        return requested
    matches = [name for name in names if name.lower() == requested.lower()]
    if not matches and requested.isalpha() and (canonical := canonicalize_split(requested)):
        matches = [name for name in names if canonicalize_split(name) == canonical]
    return matches[0] if len(matches) == 1 else None


def make_several_splits_error(names: Collection[str]) -> SeveralSplitsError:
    """Create the error that asks for one of `names`, with the most likely split as its fix."""
    splits = sorted(names, key=lambda name: (_SPLIT_PRIORITY.index(canonicalize_split(name)), name))
    error = SeveralSplitsError(
        "several_splits",
        f"ground_truth contains the splits {format_examples(sorted(names))}. Set split=NAME to the "
        f"split of the predictions, or split={ALL_SPLITS}.",
        fix={"split": splits[0]},
    )
    error.splits = splits
    return error


def make_unknown_split_error(requested: str, names: Collection[str]) -> InputError:
    """Create the error for a `requested` split that is not in `names`."""
    detail = (
        f"Invalid split={quote_value(requested)}: ground_truth has no split with that name. "
        f"Available splits: {format_examples(sorted(names))}."
    )
    return InputError("unknown_split", detail)
