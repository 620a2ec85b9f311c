"""Reader for Pascal VOC and CVAT XML, which are distinguished by the root element."""

from dataclasses import replace

from evalsvc.errors import InputError, format_count, quote_value
from evalsvc.formats.labeling_tools import cvat, voc
from evalsvc.formats.labeling_tools.builder import AnnotationBuilder
from evalsvc.formats.labeling_tools.xml_elements import XmlFile, get_tag
from evalsvc.io.label_detection import is_label_file
from evalsvc.io.source import Source
from evalsvc.schemas.report import Finding
from evalsvc.structures.raw import RawAnnotations


def is_xml(source: Source) -> bool:
    """Return whether `source` is an XML file or contains one."""
    return source.first_character == b"<" if source.content else bool(source.find_by_suffix("xml"))


def read_xml(source: Source) -> RawAnnotations:
    """Read the XML files in `source`. Raises InputError if there is none or one is invalid."""
    members = source.list_annotation_files("xml")
    if not members:
        raise InputError("no_annotations", f"{source.role} contains no .xml file.")
    builder = AnnotationBuilder()
    file_format = "voc"
    shifted_file_count = 0
    unrelated_files = set()
    for member in members:
        file = XmlFile(member, source)
        if get_tag(file.root) == "annotation":
            origin = voc.detect_pixel_origin(file)
            voc.read_voc(file, builder, origin)
            shifted_file_count += origin
        elif get_tag(file.root) == "annotations":
            file_format = "cvat"
            cvat.read_cvat(file, builder)
        elif any(map(is_label_file, source.find_by_suffix("xml"))):
            unrelated_files.add(member.name)
        else:
            raise file.make_error(
                file.root,
                f"the root element is {quote_value(file.root.tag)}, expected <annotation> (Pascal "
                "VOC) or <annotations> (CVAT)",
            )
    findings = []
    if shifted_file_count:
        message = (
            f"Subtracted 1 from xmin and ymin in {format_count(shifted_file_count, 'file')} marked "
            "roboflow.ai, because supervision writes 1-based VOC coordinates."
        )
        findings.append(Finding(code="counted_from_one", message=message))
    read_files = {member.name for member in members} - unrelated_files
    return replace(builder.build_annotations(file_format, findings), read_files=read_files)
