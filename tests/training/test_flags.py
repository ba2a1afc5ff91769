import dataclasses
import json

import pytest

from tests.support import GOLDEN, TINY, run_python, run_train
from tfglow.config.architecture import ModelConfig
from tfglow.config.flags import as_command_line, ignored_flags, parse_flags
from tfglow.config.presets import PRESETS
from tfglow.config.schedule import Schedule
from tfglow.config.settings import Settings
from tfglow.errors import UsageError

pytestmark = pytest.mark.quick

DEFAULTS_OF_2018 = dict(
    verbose=False, restore_path="", inference=False, logdir="./logs", problem="cifar10", category="",
    data_dir="", dal=1, fmap=1, pmap=16, n_train=50000, n_test=-1, n_batch_train=64, n_batch_test=50,
    n_batch_init=256, optimizer="adamax", lr=0.001, beta1=0.9, polyak_epochs=1, weight_decay=1, weight_y=0,
    epochs=1000000, epochs_warmup=10, epochs_full_valid=50, image_size=-1, anchor_size=32, width=512,
    depth=32, n_bits_x=8, n_levels=3, n_sample=1, epochs_full_sample=50, learntop=False, ycond=False,
    seed=0, flow_permutation=2, flow_coupling=0,
)  # fmt: skip


def parse(line):
    return parse_flags(line.split()).settings


def test_the_2018_flags_keep_their_names_and_defaults():
    assert Settings().to_json().items() >= DEFAULTS_OF_2018.items()
    written = json.loads((GOLDEN / "conditional" / "hps.json").read_text())
    assert written.keys() - Settings().to_json().keys() == {"train_its"}


def test_prefixes_and_the_readme_spelling():
    settings = parse("--n_level 4 --gradient_ch 1 --flow_c=1 --image_size 48x64 --learn")
    assert (settings.n_levels, settings.gradient_checkpointing, settings.flow_coupling) == (4, "1", 1)
    assert (settings.size, settings.learntop) == ((48, 64), True)


def test_an_image_size_from_python_is_a_number_a_text_or_a_pair():
    sizes = [Settings(image_size=size).size for size in (64, "48x64", (48, 64), -1)]
    assert sizes == [(64, 64), (48, 64), (48, 64), (32, 32)]
    with pytest.raises(UsageError, match="is not a size"):
        Settings(image_size=(8, 8, 3))


def test_every_switch_can_be_turned_off():
    switches = [field.name for field in dataclasses.fields(Settings) if isinstance(field.default, bool)]
    on, off = (as_command_line(dict.fromkeys(switches, value)) for value in (True, False))
    assert all(getattr(parse(on), name) for name in switches)
    assert not any(getattr(parse(f"--preset cifar10 {on} {off}"), name) for name in switches)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--image_size 28", "--image_size 24 or --image_size 32 or --n_levels 2"),
        ("--image_size 32x36", "--image_size 32 or --image_size 32x40"),
        ("--image_size 0", "is not a size"),
        ("--image_size big", "is not a size"),
        ("--n_levels 6", "--image_size 64 or --n_levels 5"),
        ("--depth 0", "The least is --depth 1"),
        ("--n_bits_x 17", "The most is --n_bits_x 16"),
        ("--weight_y 0.01", "Add --ycond"),
        ("--lr nan", "not a finite number"),
        ("--width wide", "invalid int value: 'wide'"),
        ("--flow_permutation 4", "Use one of 0, 1, 2, 3"),
        ("--problem celeb", "Did you mean celeba?"),
        ("--preset quikstart", "Did you mean quickstart?"),
        ("--dpeth 3", "Did you mean --depth?"),
        ("--n_batch 3", "ambiguous"),
        ("--n_test 0", "-1 for all"),
        ("--batch_size 8", "Did you mean --global_batch?"),
        ("--learning-rate=0.1", "Did you mean --lr?"),
        ("--max-steps 3", "Did you mean --max_steps?"),
        ("--dropout 0.1", "--dropout\n  See train.py --help"),
        ("--global_batch 1000000000", "The most is --global_batch 16777216"),
        ("--depth 100000", "The most is --depth 4096"),
        ("--image_size 65536", "The most is 8192"),
        (f"--image_size {'9' * 5000}", "The most is 8192"),
    ],
)
def test_impossible_flags_are_refused_with_the_nearest_choice(line, words):
    with pytest.raises(UsageError) as refusal:
        parse(line)
    assert words in refusal.value.report()


@pytest.mark.parametrize("field", dataclasses.fields(Settings), ids=lambda field: field.name)
def test_no_setting_takes_a_number_of_any_size(field):
    if type(field.default) in (int, float):
        for value in (10**400, -(10**400), "1e300", "inf"):
            with pytest.raises(UsageError, match=field.name):
                parse(f"--{field.name}={value}")
        with pytest.raises(UsageError, match=field.name):
            Settings(**{field.name: "many"})


@pytest.mark.parametrize("name", ["width", "depth", "n_levels", "n_classes", "context_channels"])
def test_a_model_made_from_python_has_the_same_limits(name):
    with pytest.raises(UsageError, match=name):
        ModelConfig((8, 8, 3), **{name: 10**9})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--global_batch 16000000", "batches of 16,000,000 images"),
        ("--image_size 8192 --width 512", "batches of 8 images of 8192x8192x3"),
        ("--width 16384 --depth 64", "the weights"),
        ("--n_batch_init 16000000", "initialising actnorm on 16,000,000 images"),
        ("--sample_grid 256 --image_size 256", "grids of 256 by 256"),
    ],
)
def test_a_job_that_cannot_fit_is_refused_before_tensorflow_starts(flags, words, tmp_path):
    limited = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9,) * 2)\n"
        "sys.modules['tensorflow'] = None\n"
        "from tfglow import train; train.main(sys.argv[1:])"
    )
    result = run_python("-c", limited, *TINY, *flags.split(), "--logdir", tmp_path / "run")
    assert result.returncode == 2 and f"not enough memory for {words}" in result.output, result.output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "ranks", "ignored"),
    [
        ("--preset cifar10 --n_batch_train 8", 1, []),
        ("--global_batch 8 --n_batch_train 8", 1, ["--n_batch_train"]),
        ("--restore_path run --n_batch_init 8", 1, ["--n_batch_init"]),
        ("--overlap 1 --gradient_compression float16", 1, ["--overlap", "--gradient_compression"]),
        ("--overlap 1 --gradient_compression float16", 2, []),
        ("--overlap 1 --n_levels 1", 2, ["--overlap"]),
        ("--preset quickstart --inference --profile_steps 2", 1, ["--profile_steps"]),
    ],
)
def test_a_flag_that_can_have_no_effect_is_named(line, ranks, ignored):
    assert [sentence.split()[0] for sentence in ignored_flags(parse_flags(line.split()), ranks)] == ignored


@pytest.mark.parametrize(
    "start", ["run_path('train.py', None, '__main__')", "run_module('tfglow', None, '__main__')"]
)
def test_ctrl_c_during_the_imports_gives_no_traceback(start):
    program = f"""
import os, runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, args: event == "import" and args[0] == "psutil" and os.kill(os.getpid(), 2))
runpy.{start}"""
    result = run_python("-c", program, "train")
    assert (result.returncode, result.output) == (130, "")


def test_a_mistake_is_one_block_and_needs_no_tensorflow():
    result = run_train("--depth", "0")
    assert (result.returncode, result.output) == (
        2,
        "error: --depth 0 is too small\n  The least is --depth 1.\n",
    )
    assert (
        run_python("-c", "import sys, tfglow.train; print('tensorflow' in sys.modules)").stdout == "False\n"
    )


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_the_same_experiment_on_any_number_of_ranks(name):
    settings = parse(f"--preset {name}")
    assert Schedule.plan(settings, 1) == Schedule.plan(settings, 40)
    assert Settings.from_json(json.loads(json.dumps(settings.to_json()))) == settings


def test_flags_win_over_a_preset():
    assert parse("--depth 2 --preset celeba256").depth == 2
    assert Schedule.plan(parse("--preset celeba256"), 8).global_batch == 40
    assert Schedule.plan(parse("--preset celeba256 --n_batch_train 128"), 8).global_batch == 16


@pytest.mark.parametrize(
    ("line", "ranks", "expected"),
    [
        ("", 8, (512, 512, 98)),
        ("--problem celeba", 40, (40, 2560, 20)),
        ("--preset celeba256", 3, (40, 2560, 20)),
        ("--problem lsun --image_size 96", 2, (14, 128, 391)),
        ("--problem celeba --n_batch_train 3", 1, (1, 3, 16667)),
    ],
)
def test_batches_and_epochs_are_counted_at_the_anchor_size(line, ranks, expected):
    assert Schedule.plan(parse(line), ranks) == Schedule(*expected)


def test_warm_up_and_beta2():
    settings = parse("--n_train 640 --epochs_warmup 2")
    schedule = Schedule.plan(settings, 1)
    assert [schedule.learning_rate(settings, step) for step in (0, 5, 20, 99)] == [0, 0.00025, 0.001, 0.001]
    assert schedule.learning_rate(parse("--epochs_warmup 0"), 0) == 0.001
    assert (schedule.beta2(settings), schedule.beta2(parse("--polyak_epochs 0"))) == (0.9, 0)
