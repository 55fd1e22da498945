"""Builds the OpenAPI document from the endpoint declarations."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from pydantic.json_schema import models_json_schema

from cgan_serve.http.routing.endpoint import JSON, Content, Endpoint, Error

_SCHEMA_REF_TEMPLATE = "#/components/schemas/{model}"


def build_document(
    endpoints: Sequence[Endpoint], path_examples: Mapping[str, str], requires_key: bool
) -> dict[str, Any]:
    """`path_examples` has a value for each path parameter."""
    contents = [
        {JSON: Error},
        *(endpoint.response_content for endpoint in endpoints),
        *(endpoint.request_content or {} for endpoint in endpoints),
    ]
    models = dict.fromkeys(model for content in contents for model in content.values() if model)
    _, schemas = models_json_schema([(model, "validation") for model in models], ref_template=_SCHEMA_REF_TEMPLATE)
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        operation = _build_operation(endpoint, path_examples, requires_key)
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "cgan", "version": version("cgan"), "description": "Labeled synthetic images."},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _build_operation(endpoint: Endpoint, path_examples: Mapping[str, str], requires_key: bool) -> dict[str, Any]:
    path_parameter_names = re.findall(r"{(\w+)}", endpoint.path)
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}, "example": path_examples[name]}
        for name in path_parameter_names
    ]
    if endpoint.query:
        for name, schema in endpoint.query.model_json_schema()["properties"].items():
            description = schema.pop("description")
            parameters.append(
                {"name": name, "in": "query", "description": description, "schema": _convert_to_query_schema(schema)}
            )
    error, request_content = _build_content({JSON: Error}), _build_content(endpoint.request_content or {})
    return {
        "operationId": "_".join([endpoint.method.lower(), endpoint.handler.__name__, *path_parameter_names[1:]]),
        "summary": endpoint.handler.__doc__,
        "parameters": parameters,
        **({"requestBody": {"required": True, "content": request_content}} if request_content else {}),
        "security": [{"key": []}] if requires_key and not endpoint.is_public else [],
        "responses": {
            "200": {
                "description": "Success.",
                "content": _build_content(endpoint.response_content),
                "headers": _build_headers(endpoint.headers),
            },
            "4XX": {"description": "The request was rejected. The field error has the cause.", "content": error},
            "503": {
                "description": "The server is at capacity or stopping.",
                "content": error,
                "headers": _build_headers({"Retry-After": "Seconds to wait."}),
            },
        },
    }


def _convert_to_query_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """A query string has no null, and does not distinguish one item from a list of one item."""
    choices = [choice for choice in schema.get("anyOf", [schema]) if choice["type"] != "null"]
    return next((choice for choice in choices if choice["type"] == "array"), choices[0])


def _build_content(content: Content) -> dict[str, Any]:
    return {
        media_type: {"schema": {"$ref": _SCHEMA_REF_TEMPLATE.format(model=model.__name__)}} if model else {}
        for media_type, model in content.items()
    }


def _build_headers(headers: Mapping[str, str]) -> dict[str, Any]:
    return {name: {"description": description, "schema": {"type": "string"}} for name, description in headers.items()}
