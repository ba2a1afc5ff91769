"""--recipe, and runs with all the options beside the 2018 model."""

import json
import runpy

import numpy as np
import pytest

import tfglow
from tests.support import ROOT, TINY, read_lines, run_train
from tfglow.checkpoints import read_model
from tfglow.config.flags import ignored_flags, parse_flags
from tfglow.config.own_code import OwnCode
from tfglow.config.resolver import Origin, settings_of
from tfglow.config.settings import Settings
from tfglow.errors import CheckpointError, UsageError
from tfglow.training.stored_settings import model_flags, require_fit

EVERY_OPTION = [
    *("--recipe", "modern", "--flow_coupling", "2", "--network", "residual", "--n_levels", "2"),
    *("--ycond", "--condition", "couplings", "--lr_schedule", "constant"),
]


@pytest.mark.quick
def test_flags_win_over_the_preset_and_that_over_the_recipe():
    settings = parse_flags(
        ["--preset", "cifar10-modern", "--dequantization", "uniform", "--epochs_warmup=2"]
    ).settings
    assert (settings.dequantization, settings.logit, settings.optimizer) == ("uniform", 0.05, "adam")
    assert settings.warmup_steps == -1
    assert settings_of({"recipe": 2018}) == settings_of({}) and not Settings().later_options


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(logit=0.5), "--logit 0.5 is out of range"),
        (dict(logit=1e-9), "1e-06 up to 0.5"),
        (dict(condition="couplings"), "Add --ycond"),
        (dict(condition="couplings", ycond=True, weight_y=0.1), "needs no classifier"),
        (dict(recipe="new"), "one of 2018, modern"),
    ],
)
def test_wrong_options_are_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        settings_of(flags).model_config()


@pytest.mark.quick
def test_a_network_class_wins_over_the_recipes_network_but_not_over_the_flag():
    own = runpy.run_path(str(ROOT / "examples/own_network.py"))["Residual"]
    assert tfglow.create((8, 8, 3), network=own, recipe="modern").config.network is own
    flags = OwnCode(network=own).flags({"network": "shortcut"})
    with pytest.raises(UsageError, match="both --network shortcut and a network class"):
        settings_of(flags).model_config(own)


@pytest.mark.quick
def test_the_size_of_an_option_that_is_off_is_named():
    found = ignored_flags(parse_flags(["--blocks=3", "--components=8", "--noise_depth=4"]), 1)
    assert sorted(line.split()[0] for line in found) == ["--blocks", "--components", "--noise_depth"]


@pytest.mark.quick
def test_a_run_that_starts_from_a_model_takes_its_options():
    modern = settings_of({"recipe": "modern"})

    def starting_from(model, *argv):
        resolved = parse_flags(argv).add(Origin.RESTORED, model_flags(model))
        require_fit(model, resolved, "it")
        return resolved.settings

    assert starting_from(modern).logit == modern.logit
    assert starting_from(Settings(), "--recipe=modern").dequantization == "uniform"
    with pytest.raises(CheckpointError, match=r"--logit: the model has 1e-06, this job 0\.05"):
        starting_from(modern, "--logit=0.05")


@pytest.mark.quick
def test_the_flow_plus_plus_preset_and_its_page_agree_with_that_model():
    # From flows/run_cifar.py in the authors' repository, aravindsrinivas/flowpp.
    theirs = dict(width=96, blocks=10, components=32, noise_depth=4, global_batch=64, lr=3e-4)
    theirs |= dict(warmup_steps=2000, clip_norm=1, optimizer="adam", dal=0)
    settings = parse_flags(["--preset", "cifar10-modern"]).settings
    assert settings.to_json().items() >= theirs.items()
    page = (ROOT / "docs" / "training.md").read_text()
    assert settings.depth * settings.n_levels == 10 and "ten couplings where Flow++ has nine" in page
    assert "3.08" in page and "importance-weighted" in page


@pytest.mark.mpi
def test_every_option_resumes_exactly_and_on_other_ranks(tmp_path):
    def train(name, steps, **options):
        result = run_train(*TINY, *EVERY_OPTION, "--logdir", tmp_path / name, "--max_steps", steps, **options)
        assert result.returncode == 0, result.output
        return [line["loss"] for line in read_lines(tmp_path / name / "metrics.jsonl")]

    whole = train("whole", 6)
    train("parts", 3)
    assert train("parts", 6) == whole
    np.testing.assert_equal(read_model(tmp_path / "parts").weights, read_model(tmp_path / "whole").weights)
    assert train("ranks", 6, ranks=2) == pytest.approx(whole, rel=1e-3)  # SOAP magnifies rounding
    for name in ("config.json", "checkpoints/best/checkpoint.json"):
        assert json.loads((tmp_path / "whole" / name).read_text())["version"] == 3
