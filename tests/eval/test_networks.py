"""The CNN's augmentation, the linear probe and the pretrained network."""

import json

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cgan_eval.networks.cnn_training import Recipe, augment_images
from cgan_eval.networks.pretrained import PretrainedNetwork
from cgan_eval.networks.probe import predict_with_probe
from cgan_eval.networks.recipe import choose_flips
from cgan_eval.report.text import format_scores
from cgan_serve import InputError
from tests.eval.replay import make_images, run_evaluation, save_dataset


def test_augmentation_shifts_and_applies_only_the_requested_flip():
    images = torch.zeros(300, 16, 16, 1, dtype=torch.uint8)
    images[:, 3, 5] = 1
    positions = {tuple(position) for position in augment_images(images, ("horizontal",)).nonzero()[:, 1:3].tolist()}
    assert positions == {(row, column) for row in (2, 3, 4) for column in (4, 5, 6, 9, 10, 11)}


def test_flip_that_exchanges_classes_is_not_chosen():
    labels = np.arange(100) % 2
    images = np.random.default_rng(0).integers(0, 50, (100, 16, 16, 1), dtype=np.uint8)
    images[labels == 0, :, :8] += 200
    images[labels == 1, :, 8:] += 200
    assert choose_flips(images, labels, 2, Recipe(width=8, steps=60, batch_size=16)).flips == ("vertical",)


def test_probe_matches_scikit_learn():
    labels = torch.arange(600) % 4
    features = 5 * (torch.randn(600, 20) + torch.randn(4, 20)[labels] / 3) + 2
    reference = make_pipeline(StandardScaler(), LogisticRegression()).fit(features[:60], labels[:60])
    predictions = predict_with_probe(features[:60], labels[:60], 4, features[60:])
    assert (predictions.numpy() == reference.predict(features[60:])).mean() > 0.99


def save_network(directory, model):
    model.half().save_pretrained(directory)
    processor_config = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor_config))
    return str(directory)


def test_probe_is_default_above_32_px_and_reads_float16_weights(build_model, tmp_path, monkeypatch):
    import transformers

    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=56)
    network_path = save_network(tmp_path / "network", transformers.Dinov2Model(config))
    monkeypatch.setattr("cgan_eval.run.DEFAULT_NETWORK", network_path)
    monkeypatch.setattr("cgan_eval.run._DEFAULT_PROBE_IMAGES", 60)
    monkeypatch.setattr("cgan_eval.labeled.evaluation._MAX_IMAGES_PER_CLASS", 50)
    data_path = save_dataset(tmp_path / "data.npz", [40, 40, 10], 10, side=36)
    swapped_model = build_model([make_images([label] * 200, 5, 36) for label in (1, 2, 0)], data_path)
    scores = run_evaluation(swapped_model, data_path, features=None, steps=10, report=tmp_path / "r.html")
    probe = scores.utility.pretrained
    assert probe.real > 0.8 and probe.ratio < 0.3 and probe.real_oversampled > 0.8
    assert (probe.training_images, probe.training_sets["real_and_synthetic"].synthetic_images) == (60, 15)
    assert probe.network == scores.scores["kid"].network == scores.features == network_path
    assert scores.utility.get_min_ratio() == min(probe.ratio, scores.utility.ratio)
    assert "".join(format_scores(scores).split()).count(network_path) == 1
    assert (tmp_path / "r.html").read_text().count(scores.judge) == 1


def test_unusable_network_is_rejected_with_the_cause(tmp_path, monkeypatch):
    import transformers

    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, image_size=16, patch_size=4
    )
    no_pooler_path = save_network(tmp_path / "no_pooler", transformers.ViTModel(config, add_pooling_layer=False))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name, message in {
        no_pooler_path: "would be random",
        str(tmp_path): "Cannot load",
        str(tmp_path / "missing"): "neither a directory nor",
        "cgan-tests/not-cached": "hub is unreachable.*\n.*--features none",
    }.items():
        with pytest.raises(InputError, match=message):
            PretrainedNetwork(name)
