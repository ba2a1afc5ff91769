"""Settings from --config, from the run in --logdir and from the model in --restore_path."""

import json
import re
import shutil

import numpy as np
import pytest

from tests.support import GOLDEN, read_lines, run_tfglow, run_train
from tfglow.checkpoints import read_model
from tfglow.checkpoints.reading import read_settings
from tfglow.config.flags import parse_flags
from tfglow.config.resolver import Origin
from tfglow.config.settings import Settings
from tfglow.errors import CheckpointError, UsageError
from tfglow.images.pictures import write_picture
from tfglow.training.stored_settings import find_stored, model_flags, require_fit

TOML = """\
# für später
problem = "mnist"
lr = 2e-3
learntop = true
image_size = 16
augment = ["crop", "flip"]
"""


@pytest.mark.quick
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_toml_file_gives_flags_and_those_beside_it_win(tmp_path, encoding, newline):
    (tmp_path / "a.toml").write_text(TOML, encoding, newline=newline)
    line = "--problem mnist --lr 0.002 --learntop --image_size 8 --augment flip,crop"
    assert (
        parse_flags(["--config", str(tmp_path / "a.toml"), "--image_size", "8"]).settings
        == parse_flags(line.split()).settings
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("dpeth = 3", r"a\.toml, dpeth is not a setting\n  Did you mean depth"),
        ("[model]\ndepth = 3", r"table \[model\]"),
        ("depth = 3\ndepth = 4\n", "not valid TOML.*line 2"),
        ("problem = mnist", "not valid TOML"),
        ("depth = 2.5", r"a\.toml.*depth is '2.5'"),
        ("depth = true", "depth is 'True'"),
        ("preset = [1]", "preset"),
        ("", "holds no flags"),
        ('{"format": "tfglow-run", "version": 99}', "version 99"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, text, words):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(UsageError, match=words):
        _ = parse_flags(["--config", str(tmp_path / "a.toml")]).settings


@pytest.mark.quick
def test_data_alone_means_the_auto_preset():
    assert parse_flags(["pictures"]).given == {"preset": "auto", "problem": "custom", "data_dir": "pictures"}
    assert parse_flags(["pictures", "--image_size", "28"]).settings.n_levels == 2
    with pytest.raises(UsageError, match="takes no value"):
        parse_flags(["--learntop", "1"])
    with pytest.raises(UsageError, match="both"):
        parse_flags(["a", "--data_dir", "b"])


MODEL = Settings.from_json(
    dict(image_size=16, channels=1, width=8, depth=2, n_levels=2, n_bits_x=5, learntop=True)
)


def flags_for(line, model=MODEL):
    resolved = parse_flags(line.split()).add(Origin.RESTORED, model_flags(model))
    require_fit(model, resolved, "model")
    return resolved.values_from(Origin.RESTORED)


@pytest.mark.quick
def test_a_model_gives_its_flags_and_names_those_that_differ():
    assert (
        flags_for("").items() >= dict(image_size=16, channels=1, width=8, n_bits_x=5, learntop=True).items()
    )
    assert "ycond" not in flags_for("--ycond --weight_y 0.1 --image_size 28")
    with pytest.raises(CheckpointError) as refusal:
        flags_for("--width 9 --depth 2 --channels 3")
    assert refusal.value.details == (
        "--width: the model has 8, this job 9",
        "--channels: the model has 1, this job 3",
    )


@pytest.mark.quick
def test_a_command_that_describes_the_layers_still_takes_the_models_bits_and_size():
    taken = flags_for("--width 8 --depth 2 --n_levels 2 --learntop")
    assert (taken["n_bits_x"], taken["image_size"]) == (5, 16)


@pytest.mark.quick
def test_the_settings_of_a_2018_checkpoint_are_read_without_its_weights(tmp_path):
    assert read_settings(GOLDEN / "conditional").n_y == read_model(GOLDEN / "conditional").settings.n_y
    shutil.copytree(GOLDEN / "conditional", tmp_path / "bare", ignore=shutil.ignore_patterns("hps.json"))
    assert read_settings(tmp_path / "bare") is None


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """Ten steps on a folder of two classes, which is named relative to the working directory."""
    home = tmp_path_factory.mktemp("stored")
    for number, image in enumerate(np.random.default_rng(0).integers(0, 200, (40, 12, 12, 1), np.uint8)):
        write_picture(home / "pictures" / "ab"[number % 2] / f"{number}.png", image)
    flags = "pictures --width 8 --depth 1 --max_steps 10 --log_steps 1 --hang_timeout 77 --logdir run"
    result = run_train(*flags.split(), cwd=home)
    assert result.returncode == 0, result.output
    return home


def test_the_folder_alone_resumes_from_anywhere(first_run, tmp_path):
    run = shutil.copytree(first_run / "run", tmp_path / "moved")
    before = json.loads((run / "config.json").read_text())["settings"]
    result = run_train("--logdir", run, "--max_steps", 12, ranks=2)
    assert result.returncode == 0 and "auto:" not in result.output, result.output
    assert [line["step"] for line in read_lines(run / "metrics.jsonl")] == list(range(1, 13))
    changed = {"logdir": str(run), "max_steps": 12, "data_dir": str(first_run / "pictures")}
    assert json.loads((run / "config.json").read_text())["settings"] == before | changed
    origins = json.loads((run / "config.json").read_text())["origins"]
    assert (origins["lr"], origins["width"]) == ("auto preset", "command line")


def test_a_config_json_repeats_its_run(first_run):
    settings = parse_flags(
        ["--config", str(first_run / "run" / "config.json"), "--logdir", "new", "--epochs", "3"]
    ).settings
    assert (settings.width, settings.hang_timeout, settings.logdir, settings.max_steps) == (8, 77, "new", 0)


def test_an_unconditional_model_is_fine_tuned_into_a_conditional_one(first_run, tmp_path):
    source = shutil.copytree(first_run / "run", tmp_path / "source")
    flags = ["--problem", "custom", "--data_dir", first_run / "pictures", "--restore_path", source]
    flags += [
        "--ycond",
        "--weight_y",
        0.01,
        "--global_batch",
        4,
        "--lr",
        0,
        "--sample_grid",
        1,
        "--logdir",
        tmp_path / "new",
    ]
    result = run_train(*flags, "--max_steps", 1)
    assert result.returncode == 0 and "--width 8 --depth 1 --n_levels 2" in result.output, result.output
    before, after = read_lines(source / "test.txt")[-1], read_lines(tmp_path / "new" / "test.txt")[-1]
    assert after["bits_x"] == pytest.approx(min(before["bits_x"], before["bits_x_ema"]), abs=1e-5)
    assert read_model(tmp_path / "new").weights["model/prior/y_emb/W"].shape[0] == 2
    shutil.rmtree(source)
    assert find_stored(parse_flags(list(map(str, flags)))).settings.width == 8


def test_info_describes_a_run_and_its_checkpoint(first_run):
    run = json.loads(run_tfglow("info", first_run / "run", "--json").stdout)
    logged = read_lines(first_run / "run" / "test.txt")[-1]
    assert logged.pop("kind") == "validation"
    assert (run["kind"], run["step"], run["image_shape"], run["best"]) == ("run", 10, [12, 12, 1], logged)
    assert run["latent_shapes"] == [[6, 6, 2], [3, 3, 8]]
    origins = {name: run["origins"][name] for name in ("width", "lr", "n_y", "beta1")}
    assert origins == {"width": "command line", "lr": "auto preset", "n_y": "data", "beta1": "default"}
    assert re.search(r"command line: .*--width 8", run_tfglow("info", first_run / "run").stdout)
    text = run_tfglow("info", first_run / "run" / "checkpoints" / "best").stdout
    assert (
        f"{min(logged['bits_x'], logged['bits_x_ema']):.4f} bits/dim" in text
        and f"{run['weights']:,}" in text
        and "--width 8" in text
    )


def test_info_describes_shards_and_explains_pictures(first_run, tmp_path):
    assert (
        run_tfglow("convert", first_run / "pictures", tmp_path / "shards", "--image_size", 8).returncode == 0
    )
    facts = json.loads(run_tfglow("info", tmp_path / "shards", "--json").stdout)
    assert (sum(facts["images"].values()), facts["classes"]) == (40, ["a", "b"])
    assert facts["image_shape"] == [8, 8, 3]
    refused = run_tfglow("info", first_run / "pictures")
    assert refused.returncode == 2 and "holds pictures" in refused.stderr
