"""A LitServe server that answers {"label": L} with one PNG, using cgan's PNG encoder. serving.py starts it."""

import argparse
import os

import litserve
import numpy as np
from fastapi import Response

from cgan_data.images.encoding import encode_png
from cgan_data.images.transforms import to_pixels

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class GeneratorApi(litserve.LitAPI):
    def __init__(self, options):
        super().__init__(max_batch_size=options.batch, batch_timeout=options.wait)
        self.options = options

    def setup(self, device):
        import onnxruntime

        session_options = onnxruntime.SessionOptions()
        session_options.intra_op_num_threads = self.options.threads
        self.session = onnxruntime.InferenceSession(self.options.model, session_options, ["CPUExecutionProvider"])
        self.z_dim, self.rng = self.session.get_inputs()[0].shape[1], np.random.default_rng()
        self.predict([0] * self.options.batch)

    def decode_request(self, request):
        return request["label"]

    def predict(self, labels):
        label = np.atleast_1d(np.array(labels, np.int64))
        z = self.rng.standard_normal((len(label), self.z_dim), np.float32)
        images = to_pixels(self.session.run(None, {"z": z, "label": label})[0])
        return list(images) if isinstance(labels, list) else images[0]

    def encode_response(self, image):
        return Response(encode_png(image), media_type="image/png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in ("port", "workers", "threads", "batch", "fast-queue"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--wait", type=float, required=True)
    options = parser.parse_args()
    server = litserve.LitServer(
        GeneratorApi(options), "cpu", 1, options.workers, timeout=False, fast_queue=bool(options.fast_queue)
    )
    server.run(
        "127.0.0.1", options.port, num_api_servers=1, log_level="error", generate_client_file=False, access_log=False
    )
