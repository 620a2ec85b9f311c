"""The library API: everything that `import evalsvc` offers without a server."""

from evalsvc.errors import translate_import_errors

with translate_import_errors():  # the client distribution has this package but no engine
    import numba  # noqa: F401
