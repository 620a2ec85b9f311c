"""The readers' input: one file, or the members of an archive or a directory."""

import io
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import IO, NamedTuple

import numpy as np

from evalsvc import limits
from evalsvc.runtime.compute import Int64Array
from evalsvc.runtime.encoding import decode_text
from evalsvc.structures.raw import Role

Content = bytes | memoryview


def to_utf8(content: Content) -> Content:
    """Transcode `content` to UTF-8 without a BOM if it is UTF-16, UTF-32 or has a BOM."""
    encoding = json.detect_encoding(bytes(content[:4]))
    return content if encoding == "utf-8" else str(content, encoding, "replace").encode()


def normalize_newlines(text: bytes) -> bytes:
    """Convert CR line endings (classic Mac OS) to LF if `text` contains no LF."""
    return text if b"\n" in text else text.replace(b"\r", b"\n")


def find_newlines(text: bytes) -> Int64Array:
    """Return the byte offset of each LF in `text`."""
    return np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))


class Member(NamedTuple):
    """A lazily opened file in an archive or directory. `name` is its relative POSIX path."""

    name: str
    open: Callable[[], IO[bytes]]

    @property
    def suffix(self) -> str:
        """The lowercase file extension, without the dot."""
        return self.name.rpartition(".")[2].lower()

    @property
    def directory(self) -> str:
        """The parent directory, or "" at the top level."""
        return self.name.rpartition("/")[0]

    def read(self) -> bytes:
        """Return the whole content."""
        with self.open() as file:
            return file.read()

    def read_head(self, size: int) -> bytes:
        """Return the first `size` bytes."""
        with self.open() as file:
            return file.read(size)

    def read_text(self) -> str:
        """Return the decoded content, with invalid UTF-8 bytes escaped."""
        return decode_text(to_utf8(self.read()))


@dataclass(frozen=True)
class Source:
    """One input (ground truth or predictions), with the split selection applied to it."""

    role: Role
    content: Content = b""  # the annotation file, if there is only one
    members: tuple[Member, ...] = ()  # the files of an archive or directory
    name: str = ""  # the file name of `content`, if known
    max_unpacked_bytes: int = limits.MAX_UNPACKED_BYTES  # for a compressed member
    annotation_files: Sequence[Member] = ()  # the `members` that were selected to be read
    skipped: tuple[Member, ...] = ()  # files that were removed from `members`, to be reported
    split: str | None = None  # the split that `members` were filtered by
    excluded_files: Sequence[str] = ()  # the label and image files of other splits
    has_shared_images: bool = False  # shared by splits, so only labels define membership
    # The image paths of each split, if one annotation file covers all splits.
    image_lists: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @cached_property
    def text(self) -> Content:
        """`content` as UTF-8."""
        return to_utf8(self.content)

    @cached_property
    def first_character(self) -> bytes:
        """The first non-whitespace byte of `text`, or b""."""
        match = re.search(rb"\S", self.text)
        return bytes(match[0]) if match else b""

    def list_annotation_files(self, *suffixes: str) -> list[Member]:
        """Return `content` as one member if it is set, and else the members with `suffixes`."""
        if self.content:
            return [Member(self.name, lambda: io.BytesIO(self.content))]
        return self.find_by_suffix(*suffixes)

    def find_by_suffix(self, *suffixes: str) -> list[Member]:
        """Return the members whose extension is one of `suffixes`."""
        return [member for member in self.members if member.suffix in suffixes]

    def skip_members(self, members: Iterable[Member]) -> Source:
        """Return a copy in which `members` have moved to `skipped`."""
        by_name = {member.name: member for member in members}
        remaining = tuple(member for member in self.members if member.name not in by_name)
        return replace(self, members=remaining, skipped=(*self.skipped, *by_name.values()))

    def format_location(self, member: str, line: int | None = None) -> str:
        """Format the role, `member` name and `line` number for an error message."""
        location = f"{self.role} file {member}" if member else self.role
        return f"{location} line {line}" if line else location
