"""The peers: the other runtimes that cgan is compared with.

Each `make_*_runner` returns a function from `(z, label)` to float images. It is specialized to the batch size of
`example_inputs`, for `worker_count` concurrent callers with `thread_count` intra-op threads each.
"""

import copy
import os
import sys
import threading

import torch

# Disable both runtimes' telemetry. OpenVINO sends it from its model converter, which is optional and unused here.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
sys.modules["openvino.tools.ovc"] = None


def export_plain_onnx(generator, path, example_inputs):
    batch_dimension = torch.export.Dim("N")
    torch.onnx.export(
        generator,
        tuple(map(torch.from_numpy, example_inputs)),
        path,
        input_names=["z", "label"],
        dynamic_shapes=({0: batch_dimension}, {0: batch_dimension}),
        external_data=False,
        verbose=False,
    )


def _wrap_for_numpy(module, thread_count):
    def run(z, label):
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)
        with torch.no_grad():
            return module(torch.from_numpy(z), torch.from_numpy(label)).numpy()

    return run


def make_eager_runner(generator, onnx_path, example_inputs, worker_count, thread_count):
    return _wrap_for_numpy(copy.deepcopy(generator).to(memory_format=torch.channels_last), thread_count)


def make_compiled_runner(generator, onnx_path, example_inputs, worker_count, thread_count):
    """Compile for one batch size and thread count, with Inductor's weight freezing."""
    module = copy.deepcopy(generator).to(memory_format=torch.channels_last)
    run, local = _wrap_for_numpy(torch.compile(module, dynamic=False, fullgraph=True), thread_count), threading.local()

    def run_frozen(z, label):
        if not hasattr(local, "is_set"):  # These torch settings are thread-local.
            torch._inductor.config.freezing, torch._dynamo.config.recompile_limit, local.is_set = True, 256, True
        return run(z, label)

    run_frozen(*example_inputs)
    return run_frozen


def make_onnxruntime_runner(generator, onnx_path, example_inputs, worker_count, thread_count):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_free_dimension_override_by_name("N", len(example_inputs[0]))
    session = ort.InferenceSession(onnx_path, options, ["CPUExecutionProvider"])
    return lambda z, label: session.run(None, {"z": z, "label": label})[0]


def make_openvino_runner(generator, onnx_path, example_inputs, worker_count, thread_count, precision="f32"):
    import openvino as ov

    core = ov.Core()
    model = core.read_model(onnx_path)
    model.reshape({"z": list(example_inputs[0].shape), "label": list(example_inputs[1].shape)})
    settings = {
        "NUM_STREAMS": worker_count,
        "INFERENCE_NUM_THREADS": worker_count * thread_count,
        "INFERENCE_PRECISION_HINT": precision,
    }
    compiled_model, local = core.compile_model(model, "CPU", settings), threading.local()

    def run(z, label):
        if not hasattr(local, "request"):
            local.request = compiled_model.create_infer_request()
        return local.request.infer({"z": z, "label": label}, share_outputs=True)[0]

    return run


def make_openvino_bf16_runner(*arguments):
    """bf16 is OpenVINO's default on a CPU that supports it. On other CPUs, OpenVINO falls back to fp32."""
    return make_openvino_runner(*arguments, precision="bf16")


PEERS = {
    "PyTorch eager": make_eager_runner,
    "torch.compile": make_compiled_runner,
    "plain export, onnxruntime": make_onnxruntime_runner,
    "plain export, OpenVINO": make_openvino_runner,
    "plain export, OpenVINO bf16": make_openvino_bf16_runner,
}
