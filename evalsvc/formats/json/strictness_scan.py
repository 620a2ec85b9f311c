"""Scan for JSON tokens that DuckDB may parse differently from msgspec.

The loops inspect a few bytes at a time, so that they vectorize. They do not track string
boundaries, so they may overcount but never undercount.
"""

import numpy as np
from numpy.typing import NDArray

from evalsvc.runtime.compute import IndexArray, compile_inline_kernel, compile_kernel

ByteArray = NDArray[np.uint8]

STARTS_NUMBER = np.array([byte in b"0123456789+-. \\" for byte in range(256)])

_BLOCK_BYTES = 512
_LOOKAHEAD = 4
_MAX_UINT16_COUNT = 2**16 - 1
_MAX_DEPTH = 500  # plus half a block of brackets, this is below msgspec's depth limit
_SPACE, _QUOTE, _COMMA, _SLASH, _BACKSLASH, _OPEN, _CLOSE, _CLOSE_ARRAY = b' ",/\\{}]'
_PLUS, _ZERO, _EIGHT, _NINE = b"+089"
_A, _E, _F, _N, _S, _T, _U, _Y, _Z = b"aefnstuyz"


def count_nonstandard_tokens(values: bytes | memoryview) -> int:
    """Return an upper bound on the nonstandard tokens in the comma-separated JSON `values`."""
    text = np.frombuffer(memoryview(values).toreadonly(), np.uint8)
    token_count = _count_deep_blocks(text)
    ends_with_object = values[-1:] == b"}"
    if not ends_with_object or _may_have_trailing_comma(text):
        token_count += _count_trailing_commas(text)
    if ends_with_object and _has_only_keys_and_numbers(text):
        return token_count
    padded = np.frombuffer(b"".join((values, b"]" * (_LOOKAHEAD + 1))), np.uint8)
    for start in range(0, len(values), _MAX_UINT16_COUNT):
        token_count += _count_lenient_values(padded[start : start + _MAX_UINT16_COUNT + _LOOKAHEAD])
    return token_count


def has_key(values: memoryview, name: str) -> bool:
    """Return whether `name` occurs in double quotes in the JSON `values`."""
    key = f'"{name}"'.encode()
    text = np.frombuffer(values.toreadonly(), np.uint8)
    return _may_contain_key(text, np.frombuffer(key, np.uint8)) and key in bytes(values)


@compile_kernel
def _may_contain_key(text: ByteArray, key: ByteArray) -> bool:
    """Return whether a quoted string has the length and the first and last letter of `key`."""
    first_letter = key[1]
    last_letter = key[-2]
    endings = text[len(key) - 2 :]
    found = False
    for offset in range(len(endings) - 1):
        has_same_start = (text[offset] == _QUOTE) & (text[offset + 1] == first_letter)
        found |= has_same_start & (endings[offset] == last_letter) & (endings[offset + 1] == _QUOTE)
    return found


@compile_kernel
def has_numeric_string(text: ByteArray, offsets: IndexArray) -> bool:
    """Return whether any `text[offsets[i]:offsets[i + 1]]` has only the bytes of a number.

    DuckDB casts a number to a string where the schema requires VARCHAR.
    """
    for index in range(len(offsets) - 1):
        offset = offsets[index]
        while offset < offsets[index + 1] and _is_number_byte(text[offset]):
            offset += 1
        if offset == offsets[index + 1]:
            return True
    return False


@compile_kernel
def _has_only_keys_and_numbers(text: ByteArray) -> bool:
    """Run a faster check than `_count_lenient_values`, which most files pass."""
    found = False
    for offset in range(len(text) - 1):
        first = text[offset]
        second = text[offset + 1]
        found |= first == _BACKSLASH
        found |= (first == _QUOTE) & (second <= _NINE)
        found |= _is_letter(first) & _is_delimiter(second)
    return not found


@compile_kernel
def _count_lenient_values(text: ByteArray) -> int:
    """Count quoted numbers, literals other than null, and escapes that could hide a key."""
    count = np.uint16(0)  # a 16-bit counter allows more SIMD lanes
    for offset in range(len(text) - _LOOKAHEAD):
        first = text[offset]
        second = text[offset + 1]
        third = text[offset + 2]
        fourth = text[offset + 3]
        is_quoted_number = (first == _QUOTE) & _may_start_number(second)
        # Compressed masks are full of letters and of ], but have no other delimiter.
        is_at_end = _is_delimiter(third) & ((third != _CLOSE_ARRAY) | _is_delimiter(fourth))
        is_literal = _is_literal_suffix(first, second) & is_at_end
        is_escape = (first == _BACKSLASH) & (second == _U)
        is_ascii = (third == _ZERO) & (fourth == _ZERO) & (text[offset + 4] < _EIGHT)
        count = np.uint16(count + (is_quoted_number | is_literal | (is_escape & is_ascii)))
    return int(count)


@compile_kernel
def _may_have_trailing_comma(text: ByteArray) -> bool:
    found = False
    for offset in range(len(text) - 1):
        found |= _is_comma_or_space(text[offset]) & _is_closing_bracket(text[offset + 1])
    return found


@compile_kernel
def _count_trailing_commas(text: ByteArray) -> int:
    count = int(_is_after_comma(text, len(text)))
    for offset in range(np.uint64(len(text))):
        if _is_closing_bracket(text[offset]):
            count += _is_after_comma(text, offset)
    return count


@compile_inline_kernel
def _is_after_comma(text: ByteArray, offset: int) -> bool:
    before = np.int64(offset) - 1
    while before >= 0 and text[before] <= _SPACE:
        before -= 1
    return bool(before >= 0 and text[before] == _COMMA)


@compile_kernel
def _count_deep_blocks(text: ByteArray) -> int:
    count = 0
    depth = 0
    for block in range(len(text) // _BLOCK_BYTES):
        change = np.int16(0)
        for offset in range(_BLOCK_BYTES):
            byte = text[np.uint64(block * _BLOCK_BYTES + offset)]
            change = np.int16(change + (_fold_case(byte) == _OPEN) - _is_closing_bracket(byte))
        depth = max(depth + int(change), 0)
        count += depth > _MAX_DEPTH
    return count


@compile_inline_kernel
def _may_start_number(byte: int) -> bool:
    """Compute `STARTS_NUMBER[byte]` without a table lookup."""
    is_sign_or_digit = (byte >= _PLUS) & (byte <= _NINE) & (byte != _COMMA) & (byte != _SLASH)
    return is_sign_or_digit | (byte == _SPACE) | (byte == _BACKSLASH)


@compile_inline_kernel
def _is_number_byte(byte: int) -> bool:
    is_sign_point_or_digit = (byte >= _PLUS) & (byte <= _NINE)
    return is_sign_point_or_digit | (byte == _E)


@compile_inline_kernel
def _is_delimiter(byte: int) -> bool:
    return _is_comma_or_space(byte) | _is_closing_bracket(byte)


@compile_inline_kernel
def _is_comma_or_space(byte: int) -> bool:
    return (byte == _COMMA) | (byte <= _SPACE)


@compile_inline_kernel
def _is_letter(byte: int) -> bool:
    return (_fold_case(byte) >= _A) & (_fold_case(byte) <= _Z)


@compile_inline_kernel
def _fold_case(byte: int) -> int:
    """Map a letter to lower case, [ to {, and ] to }."""
    return byte | 0x20


@compile_inline_kernel
def _is_closing_bracket(byte: int) -> bool:
    return _fold_case(byte) == _CLOSE


@compile_inline_kernel
def _is_literal_suffix(first: int, second: int) -> bool:
    """Return whether the two bytes end true, false, nan, inf or infinity, in any case."""
    first = _fold_case(first)
    second = _fold_case(second)
    ends_boolean = ((first == _U) | (first == _S)) & (second == _E)
    ends_nan = (first == _A) & (second == _N)
    ends_infinity = ((first == _N) & (second == _F)) | ((first == _T) & (second == _Y))
    return ends_boolean | ends_nan | ends_infinity
