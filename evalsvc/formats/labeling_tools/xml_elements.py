"""XML parsing helpers whose errors name the file and line."""

import re
from collections.abc import Mapping
from typing import Any

lazy from lxml import etree

from evalsvc.errors import InputError, quote_value
from evalsvc.io.source import Member, Source
from evalsvc.runtime.encoding import decode_text

Element = Any  # lxml has no type hints
# Matches a declaration of an encoding other than UTF-8, or the zero bytes of UTF-16.
_NON_UTF8_PATTERN = re.compile(rb"<\?xml[^>]*encoding\s*=\s*[\"'](?!utf-?8)|.{0,3}\x00", re.I)


class XmlFile:
    """A parsed XML file. Construction raises InputError for invalid XML or declared entities."""

    def __init__(self, member: Member, source: Source) -> None:
        self.name = member.name
        self.source = source
        self.root = _parse_xml(member, source)

    def locate_element(self, element: Element) -> str:
        """Return the file name and line of `element`, for messages."""
        return self.source.format_location(self.name, element.sourceline)

    def make_error(self, element: Element, reason: str) -> InputError:
        """Return an `invalid_record` error for `element` with `reason`."""
        return InputError("invalid_record", f"{self.locate_element(element)}: {reason}.")

    def parse_number(self, element: Element, name: str, text: str | None) -> float:
        """Parse `text`, allowing a decimal comma. Raises InputError for the field `name`."""
        try:
            return float((text or "").replace(",", "."))
        except ValueError:
            value = f"{quote_value(text)}, not a number" if text else "missing"
            raise self.make_error(element, f"{name} is {value}") from None

    def parse_numbers(
        self, element: Element, fields: Mapping[str, str], *names: str
    ) -> list[float]:
        """Parse `fields[name]` for each of `names`, as `parse_number` does."""
        return [self.parse_number(element, name, fields.get(name)) for name in names]

    def parse_size(self, element: Element, fields: Mapping[str, str]) -> list[float]:
        """Return [width, height] from `fields`, with 0 for a missing value."""
        return [
            self.parse_number(element, side, fields.get(side) or "0")
            for side in ("width", "height")
        ]


def get_tag(element: Element) -> str:
    """Return the lower-case tag of `element`, without its namespace."""
    return str(element.tag).rpartition("}")[2].lower()


def find_children(element: Element, name: str) -> list[Element]:
    """Return the direct children of `element` whose tag is `name`."""
    return [child for child in element if get_tag(child) == name]


def get_child_texts(*elements: Element) -> dict[str, str]:
    """Return the stripped text of each child of `elements`, by tag."""
    return {get_tag(child): (child.text or "").strip() for element in elements for child in element}


def _parse_xml(member: Member, source: Source) -> Element:
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    content = member.read().lstrip()
    if not _NON_UTF8_PATTERN.match(content):
        content = decode_text(content).encode()
    try:
        root = etree.fromstring(content, parser)
    except etree.XMLSyntaxError as error:
        location = source.format_location(member.name, error.lineno)
        raise InputError("invalid_xml", f"{location} is not valid XML: {error.msg}.") from None
    declarations = root.getroottree().docinfo.internalDTD
    if declarations is not None and declarations.entities():
        detail = (
            f"{source.format_location(member.name)} declares XML entities, which are not "
            "supported. Replace each reference with its value."
        )
        raise InputError("invalid_xml", detail)
    return root
