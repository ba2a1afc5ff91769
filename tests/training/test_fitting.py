"""`tfglow.create`, `glow.fit` and `glow.save`."""

import json
import os
import signal

import numpy as np
import pytest

import tfglow
from tests.support import read_lines, run_python, run_train
from tfglow.errors import CheckpointError, UsageError
from tfglow.images.pictures import write_picture
from tfglow.training.step_log import StepLog

LABELS = np.arange(60) % 2
IMAGES = (
    np.random.default_rng(0).integers(0, 16, (60, 8, 8, 1)) + 60 + 100 * LABELS[:, None, None, None]
).astype(np.uint8)
SMALL = dict(width=8, depth=1, n_levels=1)


def test_an_array_becomes_a_model_that_is_saved_and_trained_further(tmp_path):
    environment, handler = dict(os.environ), signal.getsignal(signal.SIGINT)
    glow = tfglow.create((8, 8, 1))
    history = glow.fit(IMAGES[10:, ..., 0], validation=IMAGES[:10], max_steps=40)
    assert (dict(os.environ), signal.getsignal(signal.SIGINT)) == (environment, handler)
    assert glow.settings.width < 512 and [line["step"] for line in history["train"]] == [10, 20, 30, 40]
    best = min(min(line["bits_x"], line["bits_x_ema"]) for line in history["validation"])
    assert best < 6 and glow.bits_per_dim(IMAGES[:10]).mean() == pytest.approx(best, abs=0.05)

    path = tmp_path / "model.safetensors"
    glow.save(path)
    with pytest.raises(UsageError, match="overwrite=True"):
        glow.save(path)
    glow.save(path, overwrite=True)
    loaded = tfglow.load(path)
    assert type(loaded) is type(glow) and loaded.fingerprint() == glow.fingerprint()

    module = loaded.module
    held_out = IMAGES[:10], LABELS[:10]
    further = loaded.fit(IMAGES[10:], LABELS[10:], validation=held_out, ycond=True, lr=0, max_steps=1)
    assert further["validation"][-1]["bits_x"] == pytest.approx(best, abs=1e-4)
    assert loaded.config.n_classes == 2 and loaded.module is not module
    with pytest.raises(CheckpointError, match="--depth: the model has"):
        glow.fit(IMAGES, depth=99)


def test_fit_is_the_loop_of_train_py_and_ctrl_c_keeps_its_work(tmp_path, monkeypatch):
    for number, image in enumerate(IMAGES):
        write_picture(tmp_path / "pictures" / f"{number}.png", image)
    flags = SMALL | dict(
        recipe="modern",
        logit=1e-6,  # `create` fixes the architecture, where the command would choose these two by the data
        dequantization="variational",
        optimizer="adam",  # the two processes round differently, which SOAP magnifies within a few steps
        network="glow",
        conv_init="rotations",
        global_batch=8,
        max_steps=9,
        log_steps=1,
        augment="flip,rotate90",
        valid_steps=2,
    )
    words = [
        word
        for name, value in flags.items()
        for word in ([f"--{name}"] if value is True else [f"--{name}", value])
    ]
    assert run_train(tmp_path / "pictures", *words, "--logdir", tmp_path / "command").returncode == 0

    record = StepLog.add

    def interrupted(self, *args):
        record(self, *args)
        if self._run.metrics.step == 5:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(StepLog, "add", interrupted)
    glow = tfglow.create((8, 8, 1), **flags)
    module = glow.module
    with pytest.raises(KeyboardInterrupt):
        glow.fit(tmp_path / "pictures", logdir=tmp_path / "script")
    assert glow.step == 5 and glow.is_initialized
    history = glow.fit(tmp_path / "pictures", logdir=tmp_path / "script")
    assert glow.module is module
    for key in "loss", "lr":
        expected = [line[key] for line in read_lines(tmp_path / "command" / "metrics.jsonl")]
        assert [line[key] for line in history["train"]] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_without_a_logdir_keeps_the_work(tmp_path, monkeypatch, capsys, error):
    record = StepLog.add

    def failing(self, *args):
        record(self, *args)
        if self._run.metrics.step == 3:
            raise error

    monkeypatch.setattr(StepLog, "add", failing)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    glow = tfglow.create((8, 8, 1), **SMALL)
    with pytest.raises(error):
        glow.fit(IMAGES, max_steps=5, lr=0.0003, log_steps=1)
    [folder] = tmp_path.glob("tfglow-fit-*")
    assert glow.step == 3 and glow.is_initialized and f"logdir='{folder}'" in capsys.readouterr().err
    if error is RuntimeError:
        history = glow.fit(IMAGES, logdir=folder)
        assert [line["step"] for line in history["train"]] == [1, 2, 3, 4, 5] and glow.settings.lr == 0.0003


SCRIPT = """
import json, os, sys
import numpy as np, tfglow
rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
images = np.load(sys.argv[1] + "/images.npy")
glow = tfglow.create((8, 8, 1), width=8, depth=1, n_levels=1, global_batch=8)
assert "tensorflow" not in sys.modules
histories = [glow.fit(images, max_steps=10), glow.fit(images, max_steps=10)]
with open(f"{sys.argv[1]}/{rank}.json", "w") as file:
    json.dump([glow.fingerprint(), histories], file)
if sys.argv[2:]:
    glow.fit(images + rank)
"""


@pytest.mark.parametrize("differ", [False, True])
def test_a_script_fits_twice_on_two_ranks_and_goes_on(tmp_path, differ):
    np.save(tmp_path / "images.npy", IMAGES)
    result = run_python("-c", SCRIPT, tmp_path, *["differ"] * differ, ranks=2)
    assert result.returncode == (2 if differ else 0), result.output
    assert (
        result.stderr.count("were given different images") == differ and "2 ranks on 1 host" in result.stderr
    )
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert first[1][1]["validation"][-1]["loss"] < first[1][0]["validation"][-1]["loss"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tfglow.create(8), "height, width, channels"),
        (lambda: tfglow.create((8, 8, 0)), "image_shape"),
        (lambda: tfglow.create((8, 8, 1), dpeth=1), "Did you mean depth"),
        (lambda: tfglow.create((7, 7, 1)), "cannot be halved"),
        (lambda: tfglow.create((8, 8, 1), width=16384, depth=4096), "not enough memory"),
        (lambda: tfglow.create((8, 8, 1)).fit(IMAGES * np.nan), "not finite"),
        (lambda: tfglow.create((8, 8, 3)).fit(IMAGES), r"takes \[N, 8, 8, 3\]"),
        (lambda: tfglow.create((8, 8, 1)).fit(IMAGES[:0]), "no train images"),
        (lambda: tfglow.create((8, 8, 1)).fit(IMAGES, ycond=True), "Give labels"),
        (lambda: tfglow.create((8, 8, 1)).fit(IMAGES, LABELS[1:], ycond=True), "for 60 images"),
        (lambda: tfglow.create((8, 8, 1)).fit(IMAGES, LABELS), "Add ycond=True"),
        (lambda: tfglow.create((8, 8, 1)).fit(IMAGES, validation=(IMAGES, LABELS)), "Add ycond=True"),
        (lambda: tfglow.create((8, 8, 1)).fit("pictures", LABELS), "subfolder"),
        (lambda: tfglow.create((8, 8, 1)).fit(IMAGES, restore_path="run"), "tfglow.load"),
    ],
)
def test_a_wrong_call_is_refused_before_any_work(call, words):
    with pytest.raises(UsageError, match=words):
        call()


@pytest.mark.quick
@pytest.mark.parametrize("name", ["data", "labels", "validation", "max_minutes", "augment", "logdir"])
@pytest.mark.parametrize("value", [np.eye(3), [None], {1: 2}])
def test_a_value_of_the_wrong_kind_is_refused(name, value):
    glow = tfglow.create((8, 8, 1), ycond=True, n_y=2, max_steps=1, **SMALL)
    with pytest.raises(UsageError):
        glow.fit(**{"data": IMAGES, "labels": 0} | {name: value})


def test_the_trainer_initialises_a_new_model_and_spares_a_trained_one():
    new = tfglow.create((8, 8, 1), **SMALL)
    tfglow.Trainer(new).step(IMAGES)
    assert new.is_initialized and np.concatenate(new.encode(IMAGES), axis=None).std() == pytest.approx(
        1, abs=0.1
    )

    glow = tfglow.create((8, 8, 1), width=32, depth=2, n_levels=1, flow_coupling=1)
    glow.fit(IMAGES, max_steps=200, lr=0.02)
    before, trainer = glow.bits_per_dim(IMAGES).mean(), tfglow.Trainer(glow)
    assert max(trainer.step(IMAGES) for _ in range(30)) < before + 0.03
    assert (new.step, glow.step > 30) == (1, True)  # so a later Trainer spares both
