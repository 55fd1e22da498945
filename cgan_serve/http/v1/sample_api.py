"""The /v1 routes: the model list and the sampling API."""

import asyncio
from typing import Annotated, Any, Literal
from urllib.parse import parse_qs

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from cgan_base.errors import InputError, make_unknown_choice_error
from cgan_serve.http.registry import LoadedModel
from cgan_serve.http.routing.endpoint import JSON, Endpoint, build_json_response
from cgan_serve.http.routing.parsing import parse_json_object, translate_validation_errors
from cgan_serve.http.service import RESERVATION_KEY, Service
from cgan_serve.http.v1.formats import FORMATS, Images, ResponseSpec
from cgan_serve.http.v1.inputs import decode_inputs
from cgan_serve.request import ImageRequest, create_request, resolve_labels

MAX_HEADER_LABELS = 1024
"""More labels could exceed the 8 KB that clients and proxies allow per header."""

_MAX_BODY_BYTES = 4 * 2**20  # For a model with classes. Other models' inputs may use the server's whole body limit.
_MAX_INLINE_DECODE_BYTES = 16 * 2**10  # More are decoded on a thread, so as not to block the event loop.


def _accept_item_or_list(item: type) -> BeforeValidator:
    return BeforeValidator(
        lambda value: value if isinstance(value, list) else [value],
        json_schema_input_type=item | Annotated[list[item], Field(min_length=1)],  # type: ignore[valid-type]
    )


class SampleRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    classes: Annotated[list[str], Field(min_length=1, fail_fast=True), _accept_item_or_list(str)] | None = Field(
        None, alias="class", description="Class names, which the images cycle through. By default, all classes."
    )
    label: Annotated[list[int], Field(min_length=1, fail_fast=True), _accept_item_or_list(int)] | None = Field(
        None, description="Class indices from 0, instead of class names."
    )
    inputs: Annotated[list[str | list[float]], Field(min_length=1, fail_fast=True)] | None = Field(
        None, description="For a model without classes, by POST: image or mask files in base64, or vectors."
    )
    n: int | None = Field(
        None, ge=1, description="The total number of images. By default one per class or input, or 1."
    )
    seed: int | None = Field(None, ge=0, lt=2**64, description="By default a random seed is drawn and reported.")
    start: int = Field(0, ge=0, lt=2**63, description="The first image's index.")
    truncation: float | None = Field(None, gt=0, allow_inf_nan=False, description="Restricts the noise to [-T, T].")
    format: Literal[*FORMATS] = Field(  # type: ignore[valid-type]
        "png", description="With png and jpeg, several images form one image grid, filled row by row."
    )


_PARAMETER_NAMES = [field.alias or name for name, field in SampleRequest.model_fields.items()]


class Model(BaseModel):
    name: str
    sha256: str
    classes: list[str] = Field(description="In label order.")
    shape: list[int] = Field(description="An image's height, width and channels.")
    condition: dict[str, Any] | None = Field(
        description="The name, shape and range of its inputs, if it has no classes."
    )
    z_dim: int
    truncation: float | None = Field(description="The default truncation.")


class Models(BaseModel):
    models: list[Model]


def _describe_model(loaded_model: LoadedModel) -> Model:
    sampler, metadata = loaded_model.sampler, loaded_model.sampler.metadata
    return Model(
        name=loaded_model.name,
        sha256=sampler.model.sha256,
        classes=sampler.classes,
        shape=list(metadata.shape),
        condition=metadata.condition.to_dict() if metadata.condition else None,
        z_dim=metadata.z_dim,
        truncation=metadata.noise.truncation,
    )


async def models(service: Service, request: Request) -> Response:
    """List the models and their classes."""
    return build_json_response(Models(models=list(map(_describe_model, service.registry.models.values()))))


async def model(service: Service, request: Request) -> Response:
    """Describe one model."""
    return build_json_response(_describe_model(service.registry.get_model(request.path_params["name"])))


async def sample(service: Service, request: Request) -> Response:
    """Generate labeled images."""
    loaded_model = service.registry.get_model(request.path_params["name"])
    parameters = await _read_parameters(service, request, loaded_model.sampler.metadata.condition is not None)
    condition, response_format = loaded_model.sampler.metadata.condition, FORMATS[parameters.format]
    if condition:
        spec = await _resolve_input_request(service, request, loaded_model, parameters)
    else:
        spec = _resolve_label_request(service, loaded_model, parameters)
    headers = {"Cgan-Seed": str(spec.request.seed), "Cgan-Model-Sha256": loaded_model.sampler.model.sha256}
    if not condition and len(spec.request.conditions) <= MAX_HEADER_LABELS:
        headers["Cgan-Labels"] = ",".join(map(str, spec.request.conditions.tolist()))
    elif not condition and not response_format.has_labels:
        raise HTTPException(
            413,
            f"With {parameters.format} the labels are sent in a header, whose limit is {MAX_HEADER_LABELS:,}. "
            "For more images, use the format npz, zip or json.",
        )
    if response_format.media_type.startswith("image/"):
        headers["Cgan-Columns"] = str(spec.column_count)
    elif response_format.media_type != JSON:
        headers["Content-Disposition"] = f'attachment; filename="{spec.request.seed}.{parameters.format}"'
    # A cache would give two clients the same random seed, or keep serving a replaced model.
    headers["Cache-Control"] = "no-store"

    def encode_response(images: np.ndarray) -> Response:
        return Response(response_format.encode(spec, images), 200, headers, response_format.media_type)

    return await service.generate_response(
        request, loaded_model, spec.request, response_format.estimate_max_bytes(spec), encode_response
    )


async def _read_parameters(service: Service, request: Request, has_inputs: bool) -> SampleRequest:
    query = request.scope["query_string"].decode(errors="replace")
    if request.method == "POST":
        body = await service.read_body(request, None if has_inputs else _MAX_BODY_BYTES)
        if bool(body) == bool(query):
            cause = "both contain parameters." if body else "both are empty. Send {} for the defaults."
            raise InputError("POST takes its parameters in a JSON body or the query, but " + cause)
    else:
        _reject_body(request)
        body = None
    fields: dict[str, Any] = (
        parse_json_object(body, service.limits) if body else parse_qs(query, keep_blank_values=True)
    )
    for name, values in fields.items():
        if name not in _PARAMETER_NAMES:
            raise make_unknown_choice_error("parameter", name, _PARAMETER_NAMES)
        if not body and name == "inputs":
            raise InputError("inputs must be in the JSON body of a POST.")
        if not body and name not in ("class", "label"):
            if len(values) > 1:
                raise InputError(f"{name} occurs {len(values)} times.")
            fields[name] = values[0]
    with translate_validation_errors():
        # JSON distinguishes the class "3" from the label 3, so it is not coerced. A query contains only strings.
        return SampleRequest.model_validate(fields, strict=bool(body))


def _reject_body(request: Request) -> None:
    """Ignoring a GET request's body would return images of other classes than those that the body names."""
    if request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers:
        raise InputError("GET takes its parameters in the query. To send a body, use POST.")


def _resolve_label_request(service: Service, loaded_model: LoadedModel, parameters: SampleRequest) -> ResponseSpec:
    if parameters.inputs:
        raise InputError("This model takes class or label, and no other inputs.")
    if parameters.classes and parameters.label:
        raise InputError("Give either class or label, not both.")
    metadata, requested_labels = loaded_model.sampler.metadata, parameters.classes or parameters.label or []
    count = parameters.n or len(requested_labels) or 1
    service.validate_image_count(count)
    if count < len(requested_labels):
        raise InputError(
            f"n is {count}, which counts all the images, but {len(requested_labels):,} classes are requested."
        )
    if requested_labels:
        cycle_length = len(requested_labels)
        labels = resolve_labels(metadata, requested_labels)[np.arange(count) % cycle_length]
    else:
        cycle_length = len(metadata.classes)
        labels = (parameters.start % cycle_length + np.arange(count)) % cycle_length
    image_request = create_request(
        metadata, labels, seed=parameters.seed, start=parameters.start, truncation=parameters.truncation
    )
    return ResponseSpec(loaded_model, image_request, cycle_length)


async def _resolve_input_request(
    service: Service, request: Request, loaded_model: LoadedModel, parameters: SampleRequest
) -> ResponseSpec:
    """The images cycle through the inputs, whose memory is reserved before any is decoded."""
    sampler, condition = loaded_model.sampler, loaded_model.sampler.metadata.condition
    assert condition is not None
    if not parameters.inputs or parameters.classes or parameters.label:
        raise InputError(f"This model has no classes. POST its inputs: {condition}.")
    count = parameters.n or len(parameters.inputs)
    service.validate_image_count(count)
    if count < len(parameters.inputs):
        raise InputError(f"n is {count}, which counts all the images, but there are {len(parameters.inputs):,} inputs.")
    if count * condition.size > service.limits.body_bytes:
        raise HTTPException(413, f"One request may have {service.limits.body_bytes // condition.size:,} such images.")
    request.scope[RESERVATION_KEY].reserve_memory(2 * count * condition.size)

    def decode_request(items: list[str | list[float]]) -> ImageRequest:
        inputs = decode_inputs(condition, items)[np.arange(count) % len(items)]
        return create_request(
            sampler.metadata,
            inputs=inputs,
            seed=parameters.seed,
            start=parameters.start,
            truncation=parameters.truncation,
        )

    if count * condition.size <= _MAX_INLINE_DECODE_BYTES:
        image_request = decode_request(parameters.inputs)
    else:
        image_request = await asyncio.to_thread(decode_request, parameters.inputs)
    return ResponseSpec(loaded_model, image_request, len(parameters.inputs))


_SAMPLE_PATH = "/v1/models/{name}/sample"
_SAMPLE_CONTENT = {response_format.media_type: None for response_format in FORMATS.values()} | {JSON: Images}
_SAMPLE_HEADERS = {
    "Cgan-Seed": "The seed, which reproduces the images.",
    "Cgan-Model-Sha256": "The model's hash.",
    "Cgan-Labels": f"Each image's label, separated by commas; for up to {MAX_HEADER_LABELS} images.",
    "Cgan-Columns": "The number of images per row of a png or jpeg grid.",
}
ENDPOINTS = [
    Endpoint("GET", _SAMPLE_PATH, sample, _SAMPLE_CONTENT, query=SampleRequest, headers=_SAMPLE_HEADERS),
    Endpoint(
        "POST", _SAMPLE_PATH, sample, _SAMPLE_CONTENT, request_content={JSON: SampleRequest}, headers=_SAMPLE_HEADERS
    ),
    Endpoint("GET", "/v1/models", models, {JSON: Models}),
    Endpoint("GET", "/v1/models/{name}", model, {JSON: Model}),
]
