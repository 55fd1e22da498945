"""Lays out the report as one self-contained HTML page. The templates escape all text, including class names."""

from base64 import b64encode
from collections.abc import Sequence

import jinja2
import numpy as np

from cgan_data.images.encoding import encode_png
from cgan_eval.labeled.per_class import ClassReportData
from cgan_eval.report.findings import list_findings, split_recommendation
from cgan_eval.report.tables import build_tables, select_listed_labels
from cgan_eval.report.utility_tables import get_classifiers
from cgan_eval.scores import TRAINING_SET_NAMES, AnyScores, Scores

_HISTOGRAM_BIN_COUNT = 40


def render_html(title: str, scores: AnyScores, report_data: Sequence[ClassReportData] | np.ndarray) -> str:
    """Return the page for the `scores` and `report_data` that an evaluator returned."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cgan_eval.report"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["to_data_url"] = _to_data_url
    environment.globals.update(
        select_listed_labels=select_listed_labels,
        compute_histograms=_compute_histograms,
        split_recommendation=split_recommendation,
        get_classifiers=get_classifiers,
        training_set_names=TRAINING_SET_NAMES,
    )
    return environment.get_template("labeled.html" if isinstance(scores, Scores) else "paired.html").render(
        title=title, scores=scores, findings=list_findings(scores), tables=build_tables(scores), report_data=report_data
    )


def _compute_histograms(classes: Sequence[ClassReportData]) -> tuple[dict[str, list[float]], float]:
    """Return the bar heights in [0, 1] for synthetic and real distances to training, and the maximum distance."""
    distances = [
        np.concatenate([class_data.distances for class_data in classes]),
        np.concatenate([class_data.real_distances for class_data in classes]),
    ]
    max_distance = float(np.concatenate(distances).max(initial=1))
    fractions = np.array(
        [np.histogram(values, _HISTOGRAM_BIN_COUNT, (0, max_distance))[0] / max(len(values), 1) for values in distances]
    )
    synthetic_heights, real_heights = (fractions / (fractions.max() or 1)).tolist()
    return {"synthetic": synthetic_heights, "real": real_heights}, max_distance


def _to_data_url(images: np.ndarray) -> str:
    """Return a data URL of one PNG image that shows `images` side by side."""
    return f"data:image/png;base64,{b64encode(encode_png(np.hstack(list(images)))).decode()}"
