"""OpenAPI for the routes that read their own bodies, derived from the options model."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from evalsvc.schemas.options import REPEATABLE, OptionsModel
from evalsvc.schemas.report import Problem

BINARY_FILE_SCHEMA = {
    "type": "string",
    "format": "binary",
    "description": "The file format is detected from the content.",
}
_REFERENCE = "#/components/schemas/{model}"
_FIELD_KEYS = ("type", "format", "enum", "items")
_BODY_MODELS: set[type[BaseModel]] = {Problem}


def build_field_schemas(options: type[OptionsModel]) -> dict[str, dict[str, Any]]:
    """Return the JSON schema of each field of `options` as a form or query field, by name.

    Swagger UI submits any value that a field displays, and an omitted option differs from one set
    to its default, so every field is empty.
    """
    fields = {}
    for name, schema in options.model_json_schema()["properties"].items():
        field_schema = schema.get("anyOf", [schema])[0]
        if name in REPEATABLE:
            field_schema = {"type": "array", "items": {"type": "string"}, "default": []}
        elif "const" in field_schema:
            field_schema = {"type": "string", "enum": [field_schema["const"]], "default": ""}
        else:
            field_schema = {
                key: field_schema[key] for key in _FIELD_KEYS if key in field_schema
            } | {"default": ""}
        fields[name] = field_schema | {"description": schema["description"]}
    return fields


def build_query_parameters(options: type[OptionsModel]) -> list[dict[str, Any]]:
    """Return the fields of `options` as OpenAPI query parameters."""
    return [
        {
            "name": name,
            "in": "query",
            "description": schema["description"],
            "schema": {key: schema[key] for key in _FIELD_KEYS if key in schema},
        }
        for name, schema in build_field_schemas(options).items()
    ]


def document_file_body(description: str) -> dict[str, Any]:
    """Return the `openapi_extra` of a route whose body is a raw file."""
    content = {"application/octet-stream": {"schema": BINARY_FILE_SCHEMA}}
    return {"requestBody": {"required": True, "description": description, "content": content}}


def document_json_body(model: type[BaseModel]) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that decodes its own JSON body as `model`."""
    _BODY_MODELS.add(model)
    content = {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}
    return {"requestBody": {"required": True, "content": content}}


def extend_openapi_document(app: FastAPI) -> None:
    """Add the schemas of manually decoded bodies, and bearer authentication, to `app.openapi`."""
    generate_base_document = app.openapi

    def generate_openapi() -> dict[str, Any]:
        document = generate_base_document()
        models = [(model, "validation") for model in _BODY_MODELS]
        _, schemas = models_json_schema(models, ref_template=_REFERENCE)  # type: ignore[arg-type]
        document["components"]["schemas"] |= dict(sorted(schemas["$defs"].items()))
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}, {}]
        return document

    app.openapi = generate_openapi  # type: ignore[method-assign]
