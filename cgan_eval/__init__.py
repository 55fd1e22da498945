"""Evaluates a model file against the real data that it was trained on.

`run.evaluate` loads the splits, calls the evaluator in `labeled/` or `paired/`, and writes the report. Both evaluators
take a `context.EvaluationContext` and return one of the results in `scores`, which `report/` formats. `utility/`
compares the training sets of a model with classes, and makes the recommendation.
"""

from cgan_base.dependencies import require_extra

require_extra("train", "torch", "jinja2", "onnx", "onnx_ir")

from cgan_eval.run import evaluate  # noqa: E402
from cgan_eval.scores import ConditionedScores, Scores  # noqa: E402

__all__ = ["ConditionedScores", "Scores", "evaluate"]
