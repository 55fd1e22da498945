"""Exports a checkpoint or a PyTorch module as a verified ONNX model file."""

from cgan_base.dependencies import require_extra

require_extra("train", "torch", "onnx", "onnx_ir", "onnxscript")

from cgan_export.pipeline import Report, export  # noqa: E402

__all__ = ["Report", "export"]
