"""The evaluator for class-conditional models."""

import math
import statistics
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cgan_data.images.transforms import to_pixels
from cgan_data.loading.split import MIN_HELD_OUT_COUNT
from cgan_eval.context import MAX_PIXEL_BYTES, EvaluationContext
from cgan_eval.labeled.distribution import MAX_METRIC_IMAGES, ImageSample, compute_distribution_scores
from cgan_eval.labeled.per_class import ClassReportData, evaluate_class
from cgan_eval.labeled.real_data import LabeledSubset, map_to_model_labels
from cgan_eval.metrics.confusion import compute_confusion_matrix
from cgan_eval.networks.cnn import Cnn
from cgan_eval.scores import REAL, SYNTHETIC, ClassifierUtility, Comparison, LabeledUtility, Scores
from cgan_eval.utility.measurement import measure_cnn_utility, measure_probe_utility
from cgan_eval.utility.recommendation import make_recommendation
from cgan_eval.utility.training_sets import TrainingSets, build_training_sets

_MIN_IMAGES_PER_CLASS, _MAX_IMAGES_PER_CLASS = 50, 1000
_SAMPLE_INDICES_PER_CLASS = 2**32


@dataclass(frozen=True, kw_only=True)
class _Features:
    """The features of real training images, of synthetic images with the same `labels`, and of test images."""

    labels: np.ndarray
    real: Tensor
    synthetic: Tensor
    test: Tensor


def evaluate_labeled(context: EvaluationContext) -> tuple[Scores, list[ClassReportData], Cnn]:
    """Return the scores, each class's data for the HTML report, and the CNN that was trained on real images."""
    sampler, rng = context.sampler, np.random.default_rng(context.seed)
    shape, class_count = sampler.metadata.shape, len(sampler.classes)
    real = map_to_model_labels(context.splits, sampler.metadata)
    train = real.train.subsample(context.max_training_images, rng)
    test = real.test.subsample(MAX_PIXEL_BYTES // math.prod(shape), rng)

    context.progress.log("Generating synthetic images")
    sets = _build_sets(context, train)
    cnn_utility, recipe, classifier = measure_cnn_utility(context, sets, test.images, test.labels)
    probe_utility = None
    if context.pretrained:
        probe_utility, features = _evaluate_with_pretrained(context, sets, train, test, rng)
    else:
        features = _extract_cnn_features(classifier, sets, test, class_count, rng)
    utility = LabeledUtility(
        **vars(cnn_utility), steps=recipe.steps, flips=list(recipe.flips), pretrained=probe_utility
    )

    test_logits = classifier.predict(test.images)[1]
    real_confusion = compute_confusion_matrix(torch.from_numpy(test.labels), test_logits.argmax(dim=1), class_count)
    images_per_class = context.max_training_images // (3 * class_count)
    images_per_class = min(max(images_per_class, _MIN_IMAGES_PER_CLASS), _MAX_IMAGES_PER_CLASS)
    mean_image = sets.images[: sets.real_count].mean(axis=0).round().astype(np.uint8)
    confusion, classes, report_data = [], [], []
    with context.progress.track("Checking each class", class_count) as advance:
        for label in range(class_count):
            class_images = sets.get_synthetic_images(label)[:images_per_class]
            if missing_count := images_per_class - len(class_images):
                more_images = _generate_images(context, label, missing_count, start=len(class_images))
                class_images = np.concatenate([class_images, more_images])
            confusion.append(classifier.predict_labels(class_images).bincount(minlength=class_count))
            feature_indices = np.flatnonzero(features.labels == label)[:images_per_class]
            class_scores, class_report_data = evaluate_class(
                label,
                sampler.classes,
                synthetic=class_images,
                train=real.train.select(real.train.labels == label).images,
                test=test.images[test.labels == label],
                prediction_counts=confusion[label],
                real_prediction_counts=real_confusion[label],
                unseen_count=int(real.unseen_counts[label]),
                mean_image=mean_image,
                real_features=features.real[feature_indices],
                synthetic_features=features.synthetic[feature_indices],
            )
            classes.append(class_scores)
            report_data.append(class_report_data)
            advance()

    context.progress.log("Computing the distribution metrics")
    network_name = context.pretrained.name if context.pretrained else classifier.name
    synthetic_images, real_images = (sets.images[sets.indices[name][:MAX_METRIC_IMAGES]] for name in (SYNTHETIC, REAL))
    distribution_scores = compute_distribution_scores(
        synthetic=ImageSample(synthetic_images, features.synthetic),
        train=ImageSample(real_images, features.real),
        test=ImageSample(test.images[:MAX_METRIC_IMAGES], features.test),
        test_logits=test_logits,
        class_fids={label: scores.fid for label, scores in enumerate(classes) if scores.fid is not None},
        class_fid_counts=np.bincount(features.labels).clip(max=images_per_class),
        classifier=classifier,
        network_name=network_name,
    )
    accuracies = [class_scores.label_accuracy for class_scores in classes]
    scores = Scores(
        **vars(make_recommendation(utility, sampler.classes)),
        **context.get_base_fields(),
        judge=classifier.name,
        features=network_name,
        utility=utility,
        label_accuracy=Comparison(
            synthetic=statistics.fmean(accuracy.synthetic or 0 for accuracy in accuracies),
            real=statistics.fmean(accuracy.real for accuracy in accuracies if accuracy.real is not None),
        ),
        classes=classes,
        confusion=torch.stack(confusion).tolist(),
        real_confusion=real_confusion.tolist(),
        scores=distribution_scores,
        passed=not any(class_scores.problems or class_scores.unjudged for class_scores in classes),
    )
    return scores, report_data, classifier


def _generate_images(context: EvaluationContext, label: int, count: int, start: int = 0) -> np.ndarray:
    start += label * _SAMPLE_INDICES_PER_CLASS
    return to_pixels(context.sampler.sample(np.full(count, label), seed=context.seed, start=start))


def _build_sets(context: EvaluationContext, train: LabeledSubset, max_images: int | None = None) -> TrainingSets:
    images, max_images = train.source[train.indices], max_images or context.max_training_images
    return build_training_sets(images, train.labels, partial(_generate_images, context), max_images)


def _evaluate_with_pretrained(
    context: EvaluationContext, sets: TrainingSets, train: LabeledSubset, test: LabeledSubset, rng: np.random.Generator
) -> tuple[ClassifierUtility, _Features]:
    assert context.pretrained is not None
    max_images = max(context.max_probe_images, MIN_HELD_OUT_COUNT * len(context.sampler.classes))
    if len(train) > max_images:
        sets = _build_sets(context, train.subsample(max_images, rng), max_images)
    test = test.subsample(max_images, rng)
    image_count = len(sets.images) + len(test)
    with context.progress.track(f"Computing pretrained features of {image_count:,} images", image_count) as advance:
        features = context.pretrained.extract_features(sets.images, advance)
        test_features = context.pretrained.extract_features(test.images, advance)
    return measure_probe_utility(context, sets, features, test_features, test.labels), _Features(
        labels=sets.labels[sets.indices[REAL]],
        real=features[sets.indices[REAL]],
        synthetic=features[sets.indices[SYNTHETIC]],
        test=test_features,
    )


def _extract_cnn_features(
    classifier: Cnn, sets: TrainingSets, test: LabeledSubset, class_count: int, rng: np.random.Generator
) -> _Features:
    real = LabeledSubset(sets.images, sets.indices[REAL], sets.labels[sets.indices[REAL]])
    real = real.subsample(max(MAX_METRIC_IMAGES, MIN_HELD_OUT_COUNT * class_count), rng)
    return _Features(
        labels=real.labels,
        real=classifier.extract_features(real.images),
        synthetic=classifier.extract_features(sets.images[sets.indices[SYNTHETIC][real.indices]]),
        test=classifier.extract_features(test.images[:MAX_METRIC_IMAGES]),
    )
