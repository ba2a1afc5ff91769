"""`tfglow evaluate --samples`: the pretrained network, and the distances in its features.

The numbers from timm and torchmetrics are those that benchmarks/features_check.py prints.
"""

import json
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import tfglow
from tests.data_loaders.shards import write_shards
from tests.inference.models import make_model, write_folder
from tests.support import run_tfglow
from tfglow.checkpoints.pretrained import DEFAULT_FEATURES, read_pretrained
from tfglow.data_loaders import open_data
from tfglow.errors import CheckpointError, UsageError
from tfglow.inference import distances, sample_quality
from tfglow.inference.distances import FeatureSet, frechet_distance, kernel_distance

SMALL, LARGE = [45.662, 43.277, 40.001, 45.044], [20.917, 21.488, 19.403, 20.828]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """A folder with a ResNet-18 of eight random channels."""
    folder, random, weights = tmp_path_factory.mktemp("resnet"), np.random.default_rng(0), {}
    layers = [("conv1", "bn1", 3, 7)]
    for stage in range(1, 5):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            layers += [(f"{block}.conv{n}", f"{block}.bn{n}", 8, 3) for n in (1, 2)]
        if stage > 1:
            layers.append((f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", 8, 1))
    for name, norm, inputs, side in layers:
        weights[f"{name}.weight"] = np.float32(random.normal(0, 0.4 / side, (8, inputs, side, side)))
        for part in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{norm}.{part}"] = np.float32(random.uniform(0.5, 1, 8))
    save_file(weights, folder / "model.safetensors")
    config = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def feature_set(rows, batches=3):
    found = FeatureSet(len(rows))
    for part in np.array_split(rows, batches):
        found.add(part)
    return found


@pytest.mark.parametrize(("height", "width", "sums"), [(32, 32, SMALL), (200, 450, LARGE)])
def test_the_default_network_gives_the_features_of_timm(height, width, sums, tf):
    """The only test that needs the model hub, or its cache."""
    from tfglow.layers import resnet

    rows, columns, channels = np.indices((height, width, 3))
    waves = np.uint8(128 + 127 * np.sin(rows * columns / (height + width) + 2 * channels))
    features = resnet.features(read_pretrained(DEFAULT_FEATURES), waves[None]).numpy()
    assert_allclose(features.reshape(4, -1).sum(axis=1), sums, rtol=1e-3)


@pytest.mark.quick
def test_the_distances_are_those_of_torchmetrics():
    rows, columns = np.indices((600, 24))
    one = feature_set(np.sin(rows * (columns + 1.0)) ** 2)
    other = feature_set(np.cos(rows**2 * (columns + 1.0) / 7) + columns / 24)
    assert frechet_distance(one, other) == pytest.approx(5.07757646, rel=1e-6)
    assert kernel_distance(one, other) == pytest.approx(0.44433781, rel=1e-6)


@pytest.mark.quick
def test_few_vectors_raise_the_frechet_distance_and_not_the_kernel_distance():
    def both(count, seed):
        pair = [feature_set(rows) for rows in np.random.default_rng(seed).normal(size=(2, count, 32))]
        return frechet_distance(*pair), kernel_distance(*pair)

    few, many = np.mean([both(20, seed) for seed in range(100)], axis=0), both(1000, 0)
    assert few[0] > 20 * many[0] > 0 and abs(few[1]) < 0.05 and abs(many[1]) < 0.01


@pytest.mark.quick
def test_memory_is_bounded_and_the_kept_vectors_come_from_all_over(monkeypatch):
    monkeypatch.setattr(distances, "MOST_KEPT", 200)
    found = FeatureSet(50_000)
    tracemalloc.start()
    for batch in range(100):
        found.add(np.full((500, 64), batch, np.float32))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 50_000 * 64 * 4 / 20 and found.mean()[0] == 49.5
    assert len(found.kept()) == 200 and found.kept().mean() == pytest.approx(49.5, abs=6)


def test_the_figure_is_between_the_split_and_the_models_own_samples(glow, network):
    result = glow.evaluate(n=100, samples=300, features=network, temperature=0.8, seed=3)
    assert (result.features, result.n_samples, result.comparable) == (str(network), 300, True)

    features = sample_quality.feature_function(glow, read_pretrained(str(network)))
    real = features(open_data(glow.settings).validation_batch(range(100)).images).astype(float)
    drawn = features(glow.sample(300, 0.8, seed=3)).astype(float)
    first, second = np.cov(real.T), np.cov(drawn.T)
    spread = np.trace(first + second) - 2 * np.sqrt(scipy.linalg.eigvals(first @ second)).sum().real
    expected = np.square(real.mean(0) - drawn.mean(0)).sum() + spread
    assert expected > 0 and result.frechet_distance == pytest.approx(expected, rel=1e-3)


def test_a_model_is_near_its_own_samples_with_the_classes_in_their_proportions(conditional, network, here):
    labels = [3] * 150 + [7] * 50
    images = conditional.sample(200, 1.0, labels, seed=5)
    write_folder(here / "own", images, [f"{label}/{index}.png" for index, label in enumerate(labels)])
    flags = dict(data_dir="own", samples=200, features=network)
    same, cooler = (conditional.evaluate(**flags, seed=5, temperature=each) for each in (1.0, 0.5))
    assert abs(same.frechet_distance) < 1e-3 * cooler.frechet_distance
    assert "from 200 samples at temperature 0.5" in str(cooler)


@pytest.mark.mpi
def test_two_ranks_give_the_distances_of_one(model, glow, network, tmp_path):
    data = write_shards(tmp_path, validation=13)
    flags = ["--problem", "custom", "--data_dir", data, "--samples", 600, "--features", network, "--json"]
    result = run_tfglow("evaluate", model, *flags, ranks=2)
    assert result.returncode == 0, result.output
    alone = glow.evaluate(problem="custom", data_dir=data, samples=600, features=network)
    printed = json.loads(result.stdout)
    assert printed.keys() == alone.figures().keys() and printed["n_samples"] == 600
    for name in ("frechet_distance", "kernel_distance"):
        assert printed[name] == pytest.approx(getattr(alone, name), rel=1e-4)


def test_grey_models_are_judged_and_those_of_other_channels_refused(network, here):
    grey = tfglow.load(make_model("grey", channels=1))
    assert grey.evaluate(n=8, samples=8, features=network).frechet_distance > 0
    with pytest.raises(UsageError, match="5 channels"):
        tfglow.load(make_model("five", channels=5)).evaluate(n=8, samples=8, features=network)


@pytest.mark.quick
def test_weights_that_cannot_be_had_or_run_are_explained(network, here, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(here / "cache"))
    for name in (DEFAULT_FEATURES, "./no/such/folder"):
        with pytest.raises(CheckpointError, match=r"(?s)is not a folder.*model hub.*--features FOLDER"):
            read_pretrained(name)

    def refused(message):
        with pytest.raises(CheckpointError, match=rf"(?s)not a pretrained network.*{message}"):
            read_pretrained(".")

    refused("No such file")
    (here / "config.json").write_text('{"architecture": "vit_base_patch16_224"}')
    refused("the architecture vit_base")
    (here / "config.json").write_bytes((network / "config.json").read_bytes())
    (here / "model.safetensors").write_bytes((network / "model.safetensors").read_bytes()[:-9])
    refused("")
    weights = load_file(network / "model.safetensors")
    del weights["layer3.1.bn2.bias"]
    save_file(weights, "model.safetensors")
    refused("lacks 'layer3.1.bn2.bias'")
