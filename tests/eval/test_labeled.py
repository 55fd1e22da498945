"""Evaluates class-conditional models whose defects are known."""

import numpy as np
import pytest
import torch

from cgan_data.loading.dataset import load_dataset
from cgan_eval.report.findings import describe_failure
from cgan_eval.report.text import format_scores
from tests.eval.replay import CLASS_NAMES, add_noise, make_images, run_evaluation, save_dataset
from tests.support.networks import replace_metadata


def list_problems(scores):
    return [class_scores.problems for class_scores in scores.classes]


def test_ideal_model_passes_and_scores_like_real_images(ideal_model, data_path):
    rng_state = torch.get_rng_state()
    scores = run_evaluation(ideal_model, data_path, images=1000)
    assert torch.equal(rng_state, torch.get_rng_state())
    assert scores.passed and not any(class_scores.unjudged for class_scores in scores.classes)
    assert scores.utility.ratio > 0.95 and scores.label_accuracy.synthetic > 0.95
    assert (scores.utility.training_images, scores.utility.test_images) == (450, 120)
    for class_scores in scores.classes:
        assert class_scores.ms_ssim.synthetic == pytest.approx(class_scores.ms_ssim.real, abs=0.08)
        assert min(class_scores.precision, class_scores.recall) > 0.6
    assert scores.scores["fid"].value < 3 * scores.scores["fid"].real
    assert scores.scores["inception_score"].value == pytest.approx(scores.scores["inception_score"].real, abs=0.1)
    assert scores.utility.pretrained is None and scores.utility.real_oversampled is None
    assert scores == run_evaluation(ideal_model, data_path, images=1000)


@pytest.mark.parametrize(("swapped_part", "max_runs"), [("images", 6), ("names", 1)])
def test_swapped_classes_hurt_and_have_wrong_labels(
    build_model, ideal_model, novel_images, data_path, tmp_path, monkeypatch, swapped_part, max_runs
):
    monkeypatch.setattr("cgan_eval.utility.measurement._MAX_RUNS", max_runs)
    if swapped_part == "images":
        swapped_model = build_model([novel_images[label] for label in (0, 2, 1)], data_path)
    else:
        (swapped_model := tmp_path / "m.onnx").write_bytes(ideal_model.content)
        swapped_names = tuple(CLASS_NAMES[label] for label in (0, 2, 1))
        swapped_model.write_bytes(replace_metadata(swapped_model, classes=swapped_names))
    scores = run_evaluation(swapped_model, data_path, images=1000)
    assert list_problems(scores) == [[], ["wrong labels"], ["wrong labels"]] and scores.utility.ratio < 0.4
    assert scores.verdict == "hurts" and scores.recommendation.startswith("The synthetic data hurts.")
    assert scores.utility.runs >= min(3, max_runs) and CLASS_NAMES[0] not in scores.utility.worsened_classes
    assert np.argmax(scores.confusion, axis=1).tolist() == [0, 2, 1]
    assert scores.classes[1].mistaken_for == scores.classes[2].name
    assert scores.scores["intra_class_fid"].value > 10 * scores.scores["fid"].value
    assert f"other classes, mostly {scores.classes[2].name!r}." in format_scores(scores)


def test_real_images_make_no_difference_to_a_saturated_classifier(build_model, data_path, monkeypatch):
    monkeypatch.setattr("cgan_eval.utility.measurement._MAX_RUNS", 6)
    train = load_dataset(data_path)
    scores = run_evaluation(
        build_model([train.images[train.labels == label] for label in range(3)], data_path), data_path, images=200
    )
    assert scores.utility.real > 0.98 and scores.utility.runs == 3
    assert scores.verdict == "no difference" and "makes no measurable difference" in scores.recommendation


def test_collapse_to_one_or_few_images_is_detected(build_model, novel_images, data_path):
    collapsed_model = build_model([novel_images[0][:1], novel_images[1], novel_images[2][:12]], data_path)
    scores = run_evaluation(collapsed_model, data_path, images=1000)
    assert list_problems(scores) == [["collapsed"], [], ["collapsed"]]
    assert scores.classes[0].ms_ssim.synthetic > 0.99 and scores.classes[2].recall < 0.1


def test_copies_are_detected_with_noise_and_among_novel_images(build_model, novel_images, data_path):
    train = load_dataset(data_path)
    noisy_copies = add_noise(train.images[train.labels == 0][np.arange(3000) % 150], 8, 0)
    partial_copies = np.concatenate([train.images[train.labels == 1], novel_images[1][:850]])
    scores = run_evaluation(
        build_model([noisy_copies, partial_copies, novel_images[2]], data_path), data_path, images=1000
    )
    assert ["copied" in problems for problems in list_problems(scores)] == [True, True, False]
    assert scores.classes[1].near_copies.synthetic == pytest.approx(0.15, abs=0.07)


def test_small_classes_are_unjudged_but_copies_are_detected(build_model, tmp_path, monkeypatch):
    monkeypatch.setattr("cgan_eval.labeled.per_class._MS_SSIM_PAIR_COUNT", 10)
    data_path = save_dataset(tmp_path / "small.npz", [60, 20, 1], [15, 0, 2], side=72)
    train = load_dataset(data_path)
    images = [make_images([0] * 100, 5, 72), train.images[train.labels == 1], make_images([2] * 100, 6, 72)]
    scores = run_evaluation(build_model(images, data_path), data_path, images=100, steps=10, report=tmp_path / "r.html")
    expected = [[], ["wrong labels"], ["wrong labels", "noise", "collapsed", "copied"]]
    assert [list(class_scores.unjudged) for class_scores in scores.classes] == expected
    assert "copied" in scores.classes[1].problems and "too few real training images (1;" in format_scores(scores)


def test_unjudged_class_fails_check(build_model, novel_images, tmp_path):
    data_path = save_dataset(tmp_path / "data.npz", 20, [10, 10, 9])
    scores = run_evaluation(build_model(novel_images, data_path), data_path, images=100)
    assert list_problems(scores) == [[], [], []] and not scores.passed
    assert describe_failure(scores).startswith("The check could not judge 'blue': add real images")


def test_untrained_generator_is_noise_even_with_one_class(build_model, tmp_path):
    labels = np.zeros(40, int)
    np.savez(data_path := tmp_path / "data.npz", images=make_images(labels, 0), labels=labels)
    noise = np.random.default_rng(0).integers(64, 192, (500, 16, 16, 3), dtype=np.uint8)
    assert list_problems(run_evaluation(build_model([noise], data_path), data_path, images=100)) == [["noise"]]


def test_chance_level_labels_are_wrong_with_two_small_classes(build_model, novel_images, tmp_path):
    """Two thirds of the lower bound for 10 correct of 10 is 0.48, which a model that ignores the label reaches."""
    y_train, y_test = np.arange(60) % 2, np.arange(20) % 2
    x_train, x_test = make_images(y_train, 0), make_images(y_test, 1)
    np.savez(data_path := tmp_path / "data.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    images = [np.concatenate([novel_images[label][:2700], novel_images[1 - label][:2300]]) for label in range(2)]
    assert (
        list_problems(run_evaluation(build_model(images, data_path), data_path, images=900)) == [["wrong labels"]] * 2
    )


def test_near_duplicates_in_either_split_hide_neither_copies_nor_collapse(build_model, novel_images, tmp_path):
    labels = np.arange(60) % 3
    originals = make_images(labels, 0)
    np.savez(
        data_path := tmp_path / "data.npz",
        x_train=np.concatenate([add_noise(originals, 1, seed) for seed in range(3)]),
        y_train=np.tile(labels, 3),
        x_test=np.concatenate([add_noise(originals, 1, 3), make_images(labels[:36], 1)]),
        y_test=np.concatenate([labels, labels[:36]]),
    )
    copies = add_noise(originals[labels == 0].repeat(50, 0), 4, 4)
    collapsed_images = add_noise(novel_images[1][[0] * 500], 4, 5)
    scores = run_evaluation(build_model([copies, collapsed_images, novel_images[2]], data_path), data_path, images=200)
    assert "copied" in scores.classes[0].problems and "collapsed" in scores.classes[1].problems
    assert not scores.classes[2].problems
    assert (scores.held_out_duplicates, scores.utility.test_images) == (60, 36)
