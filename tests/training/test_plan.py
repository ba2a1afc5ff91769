import pytest

from tfglow.cluster.defaults import for_cpu_steps
from tfglow.config.flags import parse_flags
from tfglow.training.cost import Devices, step_seconds
from tfglow.training.plan import GIB, cpu_streams, forward_flops, make_plan, streams_of_job
from tfglow.training.samples import default_side

pytestmark = pytest.mark.quick


def plan(line, images, gib, on_gpu=True):
    return make_plan(parse_flags(line.split()).settings, images, gib * GIB, on_gpu)


def test_the_papers_model_costs_8_gflop_an_image():
    assert forward_flops(parse_flags(["--preset", "cifar10"]).settings.model_config()) == pytest.approx(
        8.1e9, rel=0.01
    )


def test_auto_stores_where_activations_fit():
    roomy, tight = plan("--preset cifar10", 64, 80), plan("--preset cifar10", 64, 3)
    assert (roomy.store, roomy.micro_batch) == (True, 64)
    assert (tight.store, tight.micro_batch) == (False, 64)
    assert not plan("--preset celeba256", 1, 200, on_gpu=False).store


def test_a_batch_too_large_for_the_device_is_cut_into_passes():
    cut = plan("--preset celeba256", 40, 16)
    assert (cut.store, cut.micro_batch) == (True, 4)
    assert plan("--preset celeba256", 40, 0.1).micro_batch == 1


def test_flags_win():
    forced = plan("--gradient_checkpointing 0 --micro_batch 24 --xla 0 --precision bfloat16", 64, 0.1)
    assert (forced.store, forced.micro_batch, forced.xla, forced.bfloat16) == (True, 22, False, True)
    assert not plan("--gradient_checkpointing 1", 1, 80).store


def test_xla_is_on_by_default_only_on_a_gpu():
    assert [plan("", 8, 16, on_gpu).xla for on_gpu in (True, False)] == [True, False]


def test_a_cpu_draws_smaller_grids_of_a_large_model():
    faces, clothes = (
        parse_flags(["--preset", name]).settings.model_config() for name in ("celeba256", "quickstart")
    )
    assert [default_side(faces, True), default_side(faces, False), default_side(clothes, False)] == [4, 1, 10]


@pytest.mark.parametrize(
    ("width", "images", "cores", "streams", "micro_batch"),
    [(64, 16, 2, 2, 8), (64, 128, 32, 32, 4), (64, 7, 2, 1, 7), (512, 16, 2, 2, 8), (512, 128, 32, 1, 32)],
)
def test_each_core_takes_its_own_passes_if_memory_allows(width, images, cores, streams, micro_batch):
    settings = parse_flags(["--width", str(width)]).settings
    made = make_plan(settings, images, GIB * 20, False, cpu_streams(settings, images, cores))
    assert (made.streams, made.micro_batch) == (streams, micro_batch)


def test_a_resumed_batch_keeps_the_streams_that_the_threads_were_set_for():
    settings = parse_flags(["--width", "64"]).settings
    streams = streams_of_job(settings, ranks=8, cores=4)
    assert (streams, make_plan(settings, 8, GIB * 20, False, streams=streams).streams) == (4, 4)


@pytest.mark.parametrize(
    ("flags", "milliseconds"),
    [("--preset quickstart", "8"), ("--n_batch_train 4", "54"), ("--preset celeba256", "100")],
)
def test_horovod_wakes_less_often_for_a_longer_step(flags, milliseconds):
    seconds = step_seconds(parse_flags(flags.split()).settings, Devices(ranks=2, cores=1, on_gpu=False))
    assert for_cpu_steps(seconds) == {"HOROVOD_CYCLE_TIME": milliseconds}


def test_a_deterministic_plan_needs_no_known_memory():
    assert plan("--preset cifar10 --deterministic", 64, float("inf")).micro_batch == 64
