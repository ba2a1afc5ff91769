"""Checkpoints of the 2018 program, as its runs left them and as people pass them on."""

import json
import os
import shutil

import numpy as np
import pytest

from tests.checkpoints.support import assert_same_arrays, flip_byte
from tests.support import GOLDEN
from tfglow.checkpoints import read_model, read_weights
from tfglow.config.schedule import Schedule
from tfglow.errors import CheckpointError

pytestmark = pytest.mark.quick
CASE = GOLDEN / "conditional"
HPS = json.loads((CASE / "hps.json").read_text())
DATA = "model_best_loss.ckpt.data-00000-of-00001"


@pytest.fixture
def logs(tmp_path):
    """A log folder of the 2018 program, copied from the machine that trained it."""
    folder = tmp_path / "logs [old]"
    folder.mkdir()
    for file in CASE.glob("model.ckpt.*"):
        shutil.copyfile(file, folder / file.name.replace("model", "model_best_loss"))
    (folder / "model_best_loss.ckpt.meta").touch()
    (folder / "._model_best_loss.ckpt.index").touch()
    (folder / "checkpoint").write_text('model_checkpoint_path: "/gone/logs/model_best_loss.ckpt"\n')
    logged = HPS | {"data_dir": None, "rnd_crop": False, "top_shape": [4, 4, 24], "local_batch_train": 4}
    (folder / "train.txt").write_text(json.dumps(logged) + '\n{"epoch": 1, "loss": "4.1000"}\n')
    return folder


@pytest.mark.parametrize(
    "name", ["", "model_best_loss.ckpt", "model_best_loss.ckpt.index", DATA, "train.txt"]
)
def test_every_way_to_name_it(logs, tf, name):
    model = read_model(logs / name)
    reader = tf.train.load_checkpoint(str(CASE / "model.ckpt"))
    assert_same_arrays(model.weights, {name: reader.get_tensor(name) for name in np.load(CASE / "steps.npz")})
    assert model.settings == read_model(CASE).settings
    assert (model.settings.n_y, model.settings.channels, model.step) == (10, 3, 0)
    assert model.schedule == Schedule(4, 4, 100)


def test_the_ema_keeps_the_shuffle(tf, capsys):
    model = read_model(GOLDEN / "shuffle_additive", ema=True)
    stored = tf.train.load_checkpoint(str(model.source)).get_tensor
    kernel, shuffle = "model/0/1/f1/l_1/W", "model/0/1/shuffle/indices"
    np.testing.assert_array_equal(model.weights[kernel], stored(f"{kernel}/ExponentialMovingAverage"))
    np.testing.assert_array_equal(model.weights[shuffle], stored(shuffle))
    assert "the raw weights are better" in capsys.readouterr().err


TEXT = json.dumps(HPS, indent=1)
SAVED_AS = {
    "byte order mark": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "windows line ends": ("\n" + TEXT).replace("\n", "\r\n").encode(),
    "all in quotes": json.dumps({name: str(value) for name, value in HPS.items()}).encode(),
    "whole floats": json.dumps(HPS | {"width": 16.0, "image_size": 16.0, "learntop": 1}).encode(),
    "flags only": json.dumps({k: v for k, v in HPS.items() if k not in ("n_y", "train_its")}).encode(),
    "n_level": TEXT.replace("n_levels", "n_level").encode(),
    "hyphens": TEXT.replace("_", "-").encode(),
    "as flags": json.dumps({f"--{name.upper()} ": value for name, value in HPS.items()}).encode(),
    "repeated alike": TEXT.replace("{", '{"n_level": 2, "depth": 2,').encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_settings_as_people_save_them(logs, form, capsys):
    (logs / "train.txt").unlink()
    (logs / "hps.json").write_bytes(SAVED_AS[form])
    model, clean = read_model(logs), read_model(CASE)
    assert (model.settings, model.schedule) == (clean.settings, clean.schedule)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (TEXT.replace("flow_coupling", "flow_cupling"), "'flow_cupling'. Did you mean flow_coupling?"),
        (json.dumps(HPS | {"model": {"depth": 3}, "note": None}), "left out: 'model', 'note'"),
        (json.dumps(HPS | {"flow_coupling": None}), "null settings take their defaults: flow_coupling"),
        (json.dumps(HPS | {"ycond": "no"}), "weight_y is left out"),
        (TEXT + '\n{"n_bits_x": 5}', """left out: '{"n_bits_x": 5}'"""),
    ],
    ids=["misspelt", "foreign", "null", "no effect", "a second object"],
)
def test_a_key_that_is_not_used_is_named(logs, capsys, text, warning):
    (logs / "hps.json").write_text(text)
    read_model(logs)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"warning: {logs / 'hps.json'}: ") and warning in line


def test_all_that_the_2018_program_logged_is_known(logs, capsys):
    read_model(logs)
    assert capsys.readouterr().err == ""


def test_settings_of_a_far_larger_model_are_refused_before_it_is_built(logs):
    (logs / "hps.json").write_text(json.dumps(HPS | {"width": 4096, "depth": 1000}))
    with pytest.raises(CheckpointError, match=r"(?s)holds 37,084 weights.*width 4096, depth 1000"):
        read_model(logs)


def test_an_index_that_claims_more_than_the_data_is_refused(logs, tf):
    big = {"model/0/0/actnorm_center/b": tf.zeros([2**20])}
    tf.raw_ops.SaveV2(
        prefix=str(logs / "big"), tensor_names=list(big), shape_and_slices=[""], tensors=[*big.values()]
    )
    os.truncate(logs / "big.data-00000-of-00001", 4096)
    with pytest.raises(CheckpointError, match="its index lists 4,194,304 bytes, and its data has 4,096"):
        read_weights(logs / "big")


def test_what_only_2018_accepted_or_wrote(logs):
    quirks = {"ycond": False, "train_its": 13, "category": "tower", "data_dir": "/mnt/lsun/tower"}
    (logs / "hps.json").write_text(json.dumps(HPS | quirks))
    model = read_model(logs)
    assert (model.settings.weight_y, model.settings.data_dir) == (0, "/mnt/lsun")
    assert model.schedule == Schedule(32, 32, 13)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        (TEXT[:100], r"not valid JSON .*line \d+ column \d+"),
        ("[1]", "not a JSON object"),
        ('{"problem": "celeba"}', "must give n_bits_x"),
        (json.dumps(HPS | {"depth": 2.5}), "depth is '2.5'"),
        (json.dumps(HPS | {"ycond": "maybe"}), "ycond is 'maybe'"),
        (json.dumps(HPS | {"depth": True}), "depth is 'True'"),
        (json.dumps(HPS | {"problem": ["celeba"]}), "the setting problem is"),
        (json.dumps(HPS | {"train_its": 10**400}), "train_its is 1000"),
        (json.dumps(HPS | {"train_its": 2.5}), "train_its is 2.5"),
        (json.dumps(HPS | {"flow-coupling": 1}), "flow_coupling is given twice, as 0 and 1"),
        (TEXT.replace("{", '{"n_bits_x": 5,'), "n_bits_x is given twice, as 5 and 8"),
        (json.dumps(HPS | {"image_size": -1, "problem": None}), "image_size or problem"),
        ("[" * 100_000, "not valid JSON"),
        ('{"depth": ' + "1" * 5000 + "}", "not valid JSON"),
    ],
    ids=lambda text: text[-30:],
)
def test_bad_settings_name_the_file_and_the_fault(logs, text, message):
    (logs / "hps.json").write_text(text)
    with pytest.raises(CheckpointError, match=f"hps.json: .*{message}"):
        read_model(logs)


def test_without_settings_only_the_weights_open(logs):
    (logs / "train.txt").unlink()
    assert_same_arrays(read_weights(logs), read_model(CASE).weights)
    with pytest.raises(CheckpointError, match=r"hps\.json, train\.txt"):
        read_model(logs)


@pytest.mark.parametrize(
    "damage",
    [
        lambda logs: (logs / DATA).unlink(),
        lambda logs: (logs / DATA).write_bytes((logs / DATA).read_bytes()[:300_000]),
        lambda logs: (logs / DATA).write_bytes(bytes((logs / DATA).stat().st_size)),
        lambda logs: (logs / "model_best_loss.ckpt.index").unlink(),
        lambda logs: (logs / "model_best_loss.ckpt.index").write_text("<html>Not found</html>"),
        lambda logs: flip_byte(logs / "model_best_loss.ckpt.index", 500),
    ],
)
def test_damage_is_reported(logs, damage):
    damage(logs)
    with pytest.raises(CheckpointError, match=r"model_best_loss\.ckpt is damaged"):
        read_model(logs)


def test_of_several_the_savers_own_choice_is_taken(logs):
    (logs / "other.ckpt.index").touch()
    assert read_model(logs).source.name == "model_best_loss.ckpt"
    (logs / "checkpoint").unlink()
    with pytest.raises(CheckpointError, match=r"several.*model_best_loss\.ckpt, other\.ckpt"):
        read_model(logs)
