"""Read and serialize in-memory data: lists, dicts, arrays, tensors and data frames.

The client shares this code and has no engine. `layouts` needs only the standard library, as does
`serialization` for plain lists and dicts. Only `reading`, `tables` and `deserialization` need more
than NumPy.
"""
