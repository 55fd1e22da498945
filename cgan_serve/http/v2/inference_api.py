"""The /v2 routes: the Open Inference Protocol (KServe v2) over REST, with the binary tensor extension."""

import math
from importlib.metadata import version
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from cgan_base.errors import InputError, format_list
from cgan_serve.http.registry import LoadedModel
from cgan_serve.http.routing.endpoint import BINARY, JSON, Endpoint, build_json_response
from cgan_serve.http.routing.parsing import parse_json_object, translate_validation_errors
from cgan_serve.http.service import Service
from cgan_serve.http.v2 import tensors
from cgan_serve.request import ImageRequest, create_request

MODEL_VERSION = "1"

_JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_PLATFORM = "onnx_onnxv1"
_CGAN_VERSION = version("cgan")


class Parameters(BaseModel):
    """Other parameters are ignored, since serving platforms add their own."""

    binary_data_output: bool = False
    seed: int | None = Field(default=None, description="An alternative to the input tensor seed.")
    start: int = 0
    truncation: float | None = Field(default=None, allow_inf_nan=False)


class OutputParameters(BaseModel):
    model_config = ConfigDict(extra="forbid")

    binary_data: bool | None = None
    content_type: str | None = None


class WantedOutput(BaseModel):
    name: Literal["image"]
    parameters: OutputParameters | None = None


class InferRequest(BaseModel):
    id: str | None = Field(None, max_length=1024)
    parameters: Parameters | None = None
    inputs: list[tensors.Input] = Field(min_length=1, max_length=3, fail_fast=True)
    outputs: list[WantedOutput] | None = Field(None, max_length=1, fail_fast=True)


class Port(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class Output(Port):
    parameters: dict[str, int] | None = None
    data: list[float] | None = None


class InferResponse(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: dict[str, str | int] = Field(description="model_sha256, and seed unless z was given.")
    outputs: list[Output]


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[Port]
    outputs: list[Port]


class TensorConfig(BaseModel):
    name: str
    data_type: str
    dims: list[int]


class ModelConfig(BaseModel):
    name: str
    platform: str
    max_batch_size: int = Field(description="Always 0, which to Triton's tools means that dims has the batch axis.")
    input: list[TensorConfig]
    output: list[TensorConfig]


class Live(BaseModel):
    live: bool


class Ready(BaseModel):
    ready: bool


class ModelReady(Ready):
    name: str


async def live(service: Service, request: Request) -> Response:
    """Report that the server is running."""
    return build_json_response(Live(live=True))


async def ready(service: Service, request: Request) -> Response:
    """Report that every model is loaded and warmed up. The port does not open before then."""
    return build_json_response(Ready(ready=True))


async def model_ready(service: Service, request: Request) -> Response:
    """Report that this model is being served."""
    return build_json_response(ModelReady(name=_get_model(service, request).name, ready=True))


async def server_metadata(service: Service, request: Request) -> Response:
    """Report the server's name, version and extensions."""
    return build_json_response(ServerMetadata(name="cgan", version=_CGAN_VERSION, extensions=["binary_tensor_data"]))


async def model_metadata(service: Service, request: Request) -> Response:
    """Describe a model's tensors. The input z is optional: without it, the noise comes from a seed."""
    loaded_model = _get_model(service, request)
    *inputs, output = _list_tensors(loaded_model)
    return build_json_response(
        ModelMetadata(
            name=loaded_model.name, versions=[MODEL_VERSION], platform=_PLATFORM, inputs=inputs, outputs=[output]
        )
    )


async def model_config(service: Service, request: Request) -> Response:
    """Describe a model's tensors as a Triton model configuration, which perf_analyzer requires."""
    loaded_model = _get_model(service, request)
    *inputs, output = (
        TensorConfig(name=tensor.name, data_type=f"TYPE_{tensor.datatype}", dims=tensor.shape)
        for tensor in _list_tensors(loaded_model)
    )
    # With max_batch_size > 0, perf_analyzer would remove the only axis of label, and reject its empty shape.
    return build_json_response(
        ModelConfig(name=loaded_model.name, platform=_PLATFORM, max_batch_size=0, input=inputs, output=[output])
    )


def _list_tensors(loaded_model: LoadedModel) -> list[Port]:
    """Return the inputs, then the output. seed is omitted: generic clients send every input, and z excludes it."""
    metadata = loaded_model.sampler.metadata
    return [
        Port(name=spec.name, datatype=tensors.DATATYPES[spec.dtype], shape=[-1, *spec.shape])
        for spec in (*sorted(metadata.inputs, key=lambda spec: spec.name), metadata.output)
    ]


async def infer(service: Service, request: Request) -> Response:
    """Generate one image per label or other condition, from z or from a seed."""
    loaded_model = _get_model(service, request)
    image_request, request_id, is_binary = _parse_infer_request(
        service, loaded_model, await service.read_body(request), request.headers.get(_JSON_LENGTH_HEADER)
    )
    spec, count = loaded_model.sampler.metadata.output, len(image_request.conditions)
    data_bytes = (
        count * spec.bytes if is_binary else tensors.estimate_json_bytes(spec.dtype, count * math.prod(spec.shape))
    )
    output = Output(name=spec.name, datatype=tensors.DATATYPES[spec.dtype], shape=[count, *spec.shape])
    if is_binary:
        output.parameters = {"binary_data_size": data_bytes}
    else:
        output.data = []
    parameters: dict[str, Any] = {"model_sha256": loaded_model.sampler.model.sha256}
    if image_request.seed is not None:
        parameters["seed"] = image_request.seed
    json_header = to_json(
        InferResponse(
            model_name=loaded_model.name,
            model_version=MODEL_VERSION,
            id=request_id,
            parameters=parameters,
            outputs=[output],
        ),
        exclude_none=True,
    )

    def encode_response(images: np.ndarray) -> Response:
        if is_binary:
            return Response(
                b"".join([json_header, images.data]), 200, {_JSON_LENGTH_HEADER: str(len(json_header))}, BINARY
            )
        before, _, after = json_header.rpartition(b"[]")
        return Response(b"".join([before, *tensors.encode_json_data(images), after]), media_type=JSON)

    return await service.generate_response(request, loaded_model, image_request, data_bytes, encode_response)


def _get_model(service: Service, request: Request) -> LoadedModel:
    loaded_model = service.registry.get_model(request.path_params["name"])
    if request.path_params.get("version", MODEL_VERSION) != MODEL_VERSION:
        raise HTTPException(404, f"A model has one version, {MODEL_VERSION}, which is its file's current content.")
    return loaded_model


def _parse_infer_request(
    service: Service, loaded_model: LoadedModel, body: bytearray, json_length: str | None
) -> tuple[ImageRequest, str | None, bool]:
    """Return the image request, the request's id, and whether the output is binary. No reference to `body` remains."""
    if json_length is None:
        json_end = len(body)
    elif not json_length.isdecimal() or len(json_length) > 18 or (json_end := int(json_length)) > len(body):
        raise InputError(f"{_JSON_LENGTH_HEADER} must be the length of the body's JSON, at most {len(body):,}.")
    with translate_validation_errors():
        infer_request = InferRequest.model_validate(parse_json_object(body[:json_end], service.limits), strict=True)
    parameters = infer_request.parameters or Parameters()
    for tensor in infer_request.inputs:
        service.validate_image_count(tensor.shape[0] if tensor.shape else 1)
    arrays = tensors.read_inputs(infer_request.inputs, memoryview(body)[json_end:])

    name = loaded_model.sampler.metadata.input_condition.name
    if unknown_names := arrays.keys() - {name, "z", "seed"}:
        raise InputError(f"This model takes the input {name}, not {format_list(sorted(unknown_names))}.")
    if name not in arrays:
        raise InputError(f"The input {name} is missing.")
    labels, inputs = (None, arrays[name]) if loaded_model.sampler.metadata.condition else (arrays[name], None)
    if labels is not None and labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    seed = parameters.seed
    if "seed" in arrays:
        if arrays["seed"].size != 1 or seed is not None:
            raise InputError("A request takes one seed: an input of shape [1], or a parameter.")
        seed = arrays["seed"].item()
    image_request = create_request(
        loaded_model.sampler.metadata,
        labels,
        seed=seed,
        start=parameters.start,
        truncation=parameters.truncation,
        z=arrays.get("z"),
        inputs=inputs,
    )
    output_parameters = infer_request.outputs[0].parameters if infer_request.outputs else None
    is_binary = output_parameters.binary_data if output_parameters else None
    return image_request, infer_request.id, parameters.binary_data_output if is_binary is None else is_binary


def _create_model_endpoints(path: str) -> list[Endpoint]:
    return [
        Endpoint(
            "POST",
            f"{path}/infer",
            infer,
            {JSON: InferResponse, BINARY: None},
            request_content={JSON: InferRequest, BINARY: None},
            headers={
                _JSON_LENGTH_HEADER: "With binary tensors, the length of the JSON before them. Requests use it too."
            },
        ),
        Endpoint("GET", f"{path}/ready", model_ready, {JSON: ModelReady}),
        Endpoint("GET", f"{path}/config", model_config, {JSON: ModelConfig}),
        Endpoint("GET", path, model_metadata, {JSON: ModelMetadata}),
    ]


ENDPOINTS = [
    *_create_model_endpoints("/v2/models/{name}"),
    *_create_model_endpoints("/v2/models/{name}/versions/{version}"),
    Endpoint("GET", "/v2/health/live", live, {JSON: Live}, is_public=True),
    Endpoint("GET", "/v2/health/ready", ready, {JSON: Ready}, is_public=True),
    Endpoint("GET", "/v2", server_metadata, {JSON: ServerMetadata}),
]
