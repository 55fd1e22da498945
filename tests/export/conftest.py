import pytest

from cgan_export import pipeline


@pytest.fixture
def cached_tracing(monkeypatch):
    """Traces each architecture once per test. Only for tests that export the same weights with several options."""
    trace_module, traced_models = pipeline.trace_module, {}

    def trace_once(module, inputs):
        if repr(module) not in traced_models:
            traced_models[repr(module)] = trace_module(module, inputs)
        return traced_models[repr(module)]

    monkeypatch.setattr(pipeline, "trace_module", trace_once)
