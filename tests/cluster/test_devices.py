"""`--device`: a job that was given GPUs gets them, or an error that says why not."""

import os

import pynvml
import pytest

from tests.cluster import nvml
from tests.cluster.jobs import TFGLOW
from tests.cluster.nvml import GIB, card, seen
from tests.support import GOLDEN
from tests.tools.test_doctor_hardware import two_gpus_under_a_switch, write
from tfglow.cluster import cuda, devices
from tfglow.errors import ClusterError, TfglowError, UsageError
from tfglow.system import host
from tfglow.tools.doctor import hardware

LOST = card(1, error=pynvml.NVML_ERROR_GPU_IS_LOST)
FORBIDDEN = card(1, error=pynvml.NVML_ERROR_NO_PERMISSION)
NO_LIBRARY, NOT_LOADED = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED
A100 = host.Gpu(0, "GPU-0", "A100", 80 * GIB, 80 * GIB)


@pytest.fixture
def env(monkeypatch):
    """An environment of the test's own, since choosing a device may set a variable."""
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    return os.environ


class RankZero:
    """The first rank of a host, whose other ranks have these surveys."""

    def __init__(self, *others):
        self.rank, self.others, self.warnings = 0, others, []
        self.local_ranks = list(range(1 + len(others)))
        self.hosts = dict.fromkeys(self.local_ranks, "h")

    def together(self, work):
        return work()

    def allgather(self, mine):
        return [mine, *self.others]

    def warn(self, text):
        if text:
            self.warnings.append(text)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("cards", "error", "sysfs", "variables", "wanted", "status", "words"),
    [
        ([], NO_LIBRARY, "", {}, "auto", 0, "training will use the CPU"),
        ([], NO_LIBRARY, "", {"CUDA_VISIBLE_DEVICES": "0"}, "auto", 0, "training will use the CPU"),
        ([], NO_LIBRARY, "cards", {}, "auto", 0, "no driver is in reach"),
        ([], NOT_LOADED, "", {}, "auto", 0, "Driver Not Loaded"),
        ([FORBIDDEN], None, "cards", {}, "auto", 0, "training will use the CPU"),
        ([LOST], None, "cards", {"CUDA_VISIBLE_DEVICES": "", "SLURM_STEP_GPUS": "0"}, "auto", 0, "none is"),
        ([], NO_LIBRARY, "", {}, "gpu", 2, "--device gpu needs a GPU"),
        ([card(0)], None, "", {"CUDA_VISIBLE_DEVICES": "-1"}, "gpu", 2, "=-1 hides all"),
        ([], NO_LIBRARY, "nodes", {}, "auto", 2, "libnvidia-ml.so.1 cannot be loaded"),
        ([], NO_LIBRARY, "", {"SLURM_STEP_GPUS": "0"}, "auto", 2, "Slurm gave this job a GPU"),
        ([FORBIDDEN], None, "", {"SLURM_GPUS_ON_NODE": "1"}, "auto", 2, "shows this process none"),
        ([card(0)], None, "", {"CUDA_VISIBLE_DEVICES": "3"}, "auto", 2, "=3 names no GPU"),
        ([card(0)], None, "", {"CUDA_VISIBLE_DEVICES": "GPU-77"}, "auto", 2, "names no GPU"),
        ([card(0)], None, "", {"CUDA_VISIBLE_DEVICES": "MIG-77"}, "auto", 2, "names no GPU"),
        ([], pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "cards", {}, "auto", 3, "version mismatch"),
        ([card(0), LOST], None, "", {"CUDA_VISIBLE_DEVICES": "1"}, "auto", 3, "GPU 1 does not answer"),
        ([card(0), LOST], None, "", {"CUDA_VISIBLE_DEVICES": LOST.uuid}, "auto", 3, "GPU 1 does not answer"),
        ([card(0, mig=[None])], None, "", {}, "auto", 3, "MIG mode, with no instance"),
    ],
)  # fmt: skip
def test_the_cpu_is_taken_only_where_no_gpu_was_given(
    monkeypatch, env, tmp_path, cards, error, sysfs, variables, wanted, status, words
):
    nvml.install(monkeypatch.setattr, cards, error)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if sysfs == "cards":
        two_gpus_under_a_switch(tmp_path)
    if sysfs == "nodes":
        write(tmp_path / "dev/nvidia0", "")
    if status:
        with pytest.raises(TfglowError, match=words) as raised:
            devices.require_given_gpus(host.survey_gpus(), wanted, root=tmp_path)
        assert raised.value.status == status
    else:
        devices.require_given_gpus(host.survey_gpus(), wanted, root=tmp_path)
    (finding,) = hardware.check_gpus(tmp_path, wanted)
    assert words in finding.detail and (finding.result == "fail") == bool(status)
    assert [each.result for each in hardware.check_gpus(tmp_path, "cpu")] == ["pass"]


@pytest.mark.quick
def test_a_gpu_that_may_not_be_opened_has_no_number(monkeypatch, env):
    nvml.install(monkeypatch.setattr, [card(0), FORBIDDEN, card(2)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    world = RankZero()
    assert devices.choose(world, "auto").gpu.uuid == card(2).uuid
    assert (world.warnings, env["CUDA_VISIBLE_DEVICES"]) == ([], "1")


@pytest.mark.quick
def test_a_lost_gpu_is_named_and_the_others_are_used(monkeypatch, env):
    nvml.install(monkeypatch.setattr, [card(0), LOST, card(2)])
    found = host.survey_gpus()
    assert [each.result for each in hardware.check_gpus()] == ["fail", "pass", "pass"]
    with pytest.raises(ClusterError, match=r"(?s)none is left for rank 2.*on h, GPU 1 does not answer"):
        devices.choose(RankZero(found, found), "auto")
    world = RankZero(found)
    assert devices.choose(world, "auto").gpu.index == 0
    assert "GPU 1 does not answer (GPU is lost)" in world.warnings[0]
    assert env["CUDA_VISIBLE_DEVICES"] == f"{card(0).uuid},{card(2).uuid}"


@pytest.mark.quick
def test_in_a_container_a_mig_instance_is_found_with_its_own_memory(monkeypatch, env):
    slices = [None, card(0, uuid="MIG-a", memory=10 * GIB), card(0, uuid="MIG-b", memory=20 * GIB)]
    nvml.install(monkeypatch.setattr, [card(0, mig=slices)])
    world = RankZero(host.survey_gpus())
    device = devices.choose(world, "auto")
    assert (device.gpu.total_memory, device.visible, world.warnings) == (10 * GIB, [device.gpu], [])
    assert env["CUDA_VISIBLE_DEVICES"] == "MIG-a"
    assert [gpu.free_memory for gpu in host.survey_gpus().visible] == [10 * GIB]


@pytest.mark.quick
@pytest.mark.parametrize(("mine", "hidden"), [("0", True), ("0,1", False)])
def test_ranks_that_cannot_see_each_others_gpus_are_told_the_flag(monkeypatch, env, mine, hidden):
    nvml.install(monkeypatch.setattr, [card(0), card(1)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mine)
    world = RankZero(host.survey_gpus({"CUDA_VISIBLE_DEVICES": "1"}))
    assert devices.choose(world, "auto").peers_hidden == hidden
    assert ("--gpus-per-task" in "".join(world.warnings)) == hidden


@pytest.mark.quick
def test_a_mig_instance_is_a_gpu_of_its_own(driver):
    driver(card(0, mig=[card(0, uuid="MIG-a"), card(0, uuid="MIG-b")]))
    assigned = devices.assign([seen("MIG-a"), seen("MIG-b")], {0: "h", 1: "h"})
    assert [gpu.uuid for gpu in assigned] == ["MIG-a", "MIG-b"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("settings", "indexes"),
    [([None] * 3, [0, 1, 2]), (["2", "0"], [2, 0]), (["1,2"] * 2, [1, 2]), (["0,1", "0"], [1, 0])],
)
def test_each_rank_gets_its_own_gpu(driver, settings, indexes):
    driver(card(0), card(1), card(2))
    hosts = dict.fromkeys(range(len(settings)), "h")
    assert [gpu.index for gpu in devices.assign(list(map(seen, settings)), hosts)] == indexes


@pytest.mark.quick
def test_two_tasks_that_each_see_their_own_gpu_as_number_0(driver):
    driver(card(4))
    first = seen("0")
    driver(card(5))
    assert len({gpu.uuid for gpu in devices.assign([first, seen("0")], {0: "h", 1: "h"})}) == 2


@pytest.mark.quick
def test_more_ranks_than_gpus_are_refused(driver):
    driver(card(0), card(1))
    with pytest.raises(UsageError, match=r"(?s)none is left for rank 2 on h.*3 ranks.*GPU 0 .*GPU 1 "):
        devices.assign([seen(None)] * 3, dict.fromkeys(range(3), "h"))
    with pytest.raises(UsageError, match=r"(?s)rank 1 on bare.*no GPU"):
        devices.assign([seen(None), host.GpuSurvey()], {0: "h", 1: "bare"})
    assert devices.assign([host.GpuSurvey()] * 2, {0: "h", 1: "h"}) == [None, None]


def test_a_gpu_that_only_tensorflow_sees_is_not_passed_over(monkeypatch, env, tf):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["GPU:0"])
    with pytest.raises(UsageError, match=r"(?s)that NVML does not.*--device cpu"):
        cuda.open_device(devices.Device(None))


@pytest.mark.quick
def test_a_library_in_a_wheel_that_tensorflow_does_not_search(monkeypatch, tmp_path):
    write(tmp_path / "nvidia/cusolver/lib/libcusolver.so.11", "")
    monkeypatch.syspath_prepend(tmp_path)
    line = "I0000 dso_loader.cc:73] Could not load dynamic library '{0}'; dlerror: {0}: cannot open; LD_\n"
    error = cuda.explain(A100, line.format("libnvinfer.so.8") + line.format("libcusolver.so.11"))
    assert error.details == ("libcusolver.so.11 cannot be loaded: cannot open",)
    assert f"LD_LIBRARY_PATH: {tmp_path}/nvidia/cusolver/lib" in error.fix
    assert "and-cuda" in cuda.explain(A100, line.format("libcudnn.so.0")).fix
    assert "NO_DEVICE" in str(cuda.explain(A100, "E0000] failed call to cuInit: NO_DEVICE\nIndexError"))


@pytest.mark.parametrize("command", ["bench", "evaluate", "doctor"])
def test_device_gpu_demands_one(job, command):
    arguments = [GOLDEN / "reverse_affine", "--problem", "synthetic"] if command == "evaluate" else []
    job.start(*TFGLOW, command, *arguments, "--device", "gpu", env={"CUDA_VISIBLE_DEVICES": ""})
    job.ends(3 if command == "doctor" else 2, "--device gpu needs a GPU", errors=int(command != "doctor"))
