"""Read the size of an image file from its header, without decoding its pixels."""

from typing import IO

lazy from PIL import Image

from evalsvc.io.source import Member

_IMAGE_FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF", "JPEG2000", "PPM"]
_EXIF_ORIENTATION = 0x0112
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)


def read_image_size(file: IO[bytes]) -> tuple[int, int]:
    """Return the displayed (width, height) of the image in `file`, after EXIF orientation.

    Pillow's errors propagate if `file` is not a readable image.
    """
    with Image.open(file, formats=_IMAGE_FORMATS) as image:
        # For a PNG, getexif() would decode every pixel.
        if (
            "exif" in image.info
            and image.getexif().get(_EXIF_ORIENTATION) in _TRANSPOSED_ORIENTATIONS
        ):
            return image.height, image.width
        return image.size


def read_member_size(member: Member) -> tuple[int, int]:
    """Return the displayed (width, height) of `member`, or (0, 0) if it is not a readable image."""
    if member.suffix == "dng":  # Pillow would return the size of its thumbnail
        return 0, 0
    try:
        with member.open() as file:
            return read_image_size(file)
    except OSError, ValueError, SyntaxError, Image.DecompressionBombError:
        return 0, 0
