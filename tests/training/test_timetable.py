import pytest

from tfglow.config.flags import parse_flags
from tfglow.config.schedule import Schedule
from tfglow.errors import UsageError
from tfglow.training.metrics import Metrics
from tfglow.training.timetable import Timetable, require_an_end, require_repeatable

pytestmark = pytest.mark.quick


def timetable(line, n_images=500, **counters):
    settings = parse_flags(f"--global_batch 10 {line}".split()).settings
    schedule = Schedule.plan(settings, 1)
    return Timetable(settings, schedule, Metrics(schedule, **counters), n_images)


def test_cosine_rises_to_the_rate_and_ends_on_its_floor():
    line = "--lr 1 --warmup_steps 10 --lr_schedule cosine --max_steps 111"
    rates = [timetable(line, step=step).learning_rate() for step in (0, 5, 10, 60, 110)]
    assert rates == pytest.approx([0, 0.5, 1, 0.505, 0.01])


def test_cosine_follows_the_limit_that_is_nearer():
    line = "--lr 1 --warmup_steps 0 --lr_schedule cosine --max_minutes 2 --max_steps 101"
    assert timetable(line, step=1, elapsed=60).learning_rate() == pytest.approx(0.505)
    assert timetable(line, step=50, elapsed=1).learning_rate() == pytest.approx(0.505)
    assert timetable(line, step=1, elapsed=500).learning_rate() == pytest.approx(0.01)
    with pytest.raises(UsageError, match="decays by the clock"):
        require_repeatable(parse_flags(f"{line} --deterministic".split()).settings)


def test_cosine_needs_an_end():
    with pytest.raises(UsageError, match="--max_minutes"):
        require_an_end(parse_flags(["--lr_schedule", "cosine"]).settings)
    require_an_end(parse_flags(["--lr_schedule", "cosine", "--epochs", "3"]).settings)


@pytest.mark.parametrize(
    ("line", "counters", "flag"),
    [
        ("--max_passes 2.5", dict(step=124), ""),
        ("--max_passes 2.5", dict(step=125), "max_passes"),
        ("--max_passes 2.5 --max_steps 7", dict(step=7), "max_steps"),
        ("--max_minutes 1", dict(elapsed=59.9), ""),
        ("--max_minutes 1", dict(elapsed=60), "max_minutes"),
        ("--patience 3", dict(since_best=2), ""),
        ("--patience 3", dict(since_best=3), "patience"),
        ("", dict(since_best=99, elapsed=1e9), ""),
    ],
)
def test_what_ends_a_run(line, counters, flag):
    assert timetable(line, **counters).ending_flag() == flag


@pytest.mark.parametrize(
    ("line", "validations", "samples"),
    [
        ("--n_train 50 --epochs_full_valid 8", [40, 80], [5, 50]),
        ("--n_train 50 --epochs_full_valid 8 --valid_steps 33 --sample_steps 45", [33, 66, 99], [45, 90]),
        ("--preset auto --valid_steps 70 --sample_steps 280", [30, 70], [30]),
    ],
)
def test_steps_win_over_epochs(line, validations, samples):
    steps = {step: timetable(line, step=step) for step in range(1, 100)}
    assert [step for step, each in steps.items() if each.validation_due()] == validations
    assert [step for step, each in steps.items() if each.samples_due()] == samples


def test_a_schedule_that_does_not_fit_names_flags_that_do():
    warning = timetable("", n_images=486).misfit()
    assert "the warm-up takes 50,000 steps (1,029 passes)" in warning
    flags = warning.partition("Add ")[2].partition(",")[0]
    assert flags == "--warmup_steps 100 --valid_steps 243 --sample_steps 243"
    assert timetable(flags, n_images=486).misfit() == ""
    assert timetable("", n_images=50_000).misfit() == ""
    assert "--warmup_steps 50," in timetable("--max_steps 500", n_images=50_000).misfit()


def test_a_run_without_an_end_promises_none():
    assert [timetable(line).steps_to_show() for line in ("", "--max_minutes 1", "--max_passes 1")] == [
        None,
        None,
        50,
    ]
