"""The fault matrix. Each case runs a real job, and checks its status, its words and that nothing is left."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

from tests.cluster.jobs import DRIVER, FAULTY_TRAIN, TFGLOW, TRAIN, wait_for
from tests.data_loaders.shards import write_shards
from tests.support import mpiexec

HOST = socket.gethostname()
HANG = ("--hang_timeout", "5")
CASES = []


def case(function, skip=""):
    function.skip = skip
    CASES.append(function)
    return function


def _why_no_hosts():
    with suppress(OSError):
        trial = ["unshare", "--net", "--uts", "--mount", "ip", "link", "add", "type", "veth"]
        if subprocess.run(trial, capture_output=True).returncode == 0:
            return ""
    return "two hosts need root and iproute2"


NO_HOSTS = _why_no_hosts()


def two_host_case(function):
    return case(function, NO_HOSTS)


def _own_shards(job, *flags, program=TRAIN):
    """Two ranks, each with its own copy of the data, as on two hosts."""
    write_shards(job.folder / "data-0", train=64)
    shutil.copytree(job.folder / "data-0", job.folder / "data-1")
    first, second = (
        [*program, *job.tiny("--problem", "custom", "--data_dir", job.folder / f"data-{rank}", *flags)]
        for rank in (0, 1)
    )
    return [*mpiexec(1), *first, ":", "-n", "1", *second]


def _saved_steps(job):
    return [int(path.name.removeprefix("step-")) for path in job.logdir.glob("checkpoints/step-*")]


# --- In mid-run, with train.py and Horovod


@case
def rank_killed(job):
    job.train().after_steps().rank(1).kill()
    job.ends(137, f"error: rank 1 on {HOST} died while", "SIGKILL", "--micro_batch")
    assert "rank 0" in job.diagnosis()


@case
def rank_0_frozen(job):
    job.train(*HANG).after_steps().rank(0).suspend()
    job.ends(
        3, f"error: rank 0 on {HOST} froze while training", "only waiting: rank 1", "5 s (--hang_timeout)"
    )
    for section in job.diagnosis().split("\n--- ")[1:]:
        assert "train.py" in section and "took" in section  # its stack and its events


@case
def rank_1_frozen(job):
    job.train(*HANG).after_steps().rank(1).suspend()
    job.ends(
        3, f"error: rank 1 on {HOST} froze while training", "only waiting: rank 0", "still waiting for rank 1"
    )


@case
def shard_cut_short_on_one_rank(job):
    job.start(*_own_shards(job)).after_steps()
    for shard in (job.folder / "data-1").rglob("train-*"):
        os.truncate(shard, 0)
    job.ends(2, f"rank 1 on {HOST}", "data-1/train/train-r03")


@case
def rank_calls_sys_exit(job):
    job.start(*mpiexec(2), *FAULTY_TRAIN, *job.tiny(), env={"FAULTS": str(job.folder)}).after_steps()
    job.rank(1).send_signal(signal.SIGALRM)
    job.ends(3, "error: sys.exit(0) was called", f"rank 1 on {HOST}", traceback=True)


@case
def rank_stuck_on_a_shard(job):
    job.start(*_own_shards(job, *HANG, program=FAULTY_TRAIN), env={"FAULTS": str(job.folder)}).after_steps()
    os.mkfifo(job.folder / "stuck-1")
    job.ends(3, f"error: rank 1 on {HOST} stopped making progress", "only waiting: rank 0", "storage")
    assert "in read_from_stuck_storage" in job.diagnosis(), job.diagnosis()


def _with_a_sum_under_way(job, fault, *flags):
    flags = job.tiny(*HANG, "--n_levels", "2", "--overlap", "1", *flags)
    job.start(*mpiexec(2), *FAULTY_TRAIN, *flags, env={"FAULTS": str(job.folder)}).after_steps()
    (job.folder / f"{fault}-1").touch()


@case
def rank_stuck_with_a_sum_under_way(job):
    _with_a_sum_under_way(job, "pause", "--gradient_compression", "float16")
    job.ends(3, f"error: rank 1 on {HOST} stopped making progress", "only waiting: rank 0")


@case
def rank_fails_with_a_sum_under_way(job):
    _with_a_sum_under_way(job, "fail")
    job.ends(2, "out of memory in a training step", f"rank 1 on {HOST}")


@case
def mpiexec_killed(job):
    job.train().after_steps().process.kill()
    job.ends(-signal.SIGKILL, errors=0)


@case
def ctrl_c_to_mpiexec(job):
    job.train().after_steps()
    os.killpg(job.process.pid, signal.SIGINT)
    job.ends(1, errors=0)  # Open MPI's own status
    assert _saved_steps(job) == [job.steps()]


@case
def ctrl_c_to_mpiexec_before_a_slow_save(job):
    job.drive("none:endless", ranks=2).after_steps()
    os.killpg(job.process.pid, signal.SIGINT)
    job.ends(1, errors=0)
    assert (job.logdir / "saved").exists()


@case
def slow_rank_0_then_suspension_then_sigusr1(job):
    (job.folder / "slow-0").touch()
    flags = job.tiny(*HANG, "--n_train", "24")  # rank 0 writes eight pictures after step 3, and after step 30
    job.start(*mpiexec(2), *FAULTY_TRAIN, *flags, env={"FAULTS": str(job.folder)}).after_steps(4)
    (job.folder / "slow-0").unlink()
    ranks = [job.rank(0), job.rank(1)]
    for rank in ranks:
        rank.suspend()
    time.sleep(9)
    for rank in ranks:
        rank.resume()
    job.after_steps().process.send_signal(signal.SIGUSR1)
    job.ends(75, "stopped by a signal")
    assert job.steps() in _saved_steps(job)


@case
def sigterm_to_launch(job):
    job.start(
        *TFGLOW, "launch", "-n", "2", "--restarts", "1", "--", *job.tiny()
    ).after_steps().process.terminate()
    assert "-----" not in job.ends(75, "stopped by a signal")
    assert _saved_steps(job) == [job.steps()]


# --- Before TensorFlow starts, with train.py


@case
def no_shards(job):
    flags = "--problem celeba --image_size 256 --n_level 6 --depth 32 --flow_permutation 2 --flow_coupling 0"
    flags += " --seed 0 --learntop --lr 0.001 --n_bits_x 5"
    places = ("--data_dir", job.folder / "nothing", "--logdir", job.logdir)
    job.start(*mpiexec(4), *TRAIN, *flags.split(), *places, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "tensorflow" not in job.ends(2, str(job.folder / "nothing"))
    assert not job.logdir.exists()


@case
def shard_missing_on_one_rank(job):
    command = _own_shards(job)
    shard = sorted((job.folder / "data-1").rglob("train-*"))[1]
    shard.unlink()
    assert "rank 0" not in job.start(*command).ends(2, f"rank 1 on {HOST}", shard.name)


@case
def shard_is_a_named_pipe(job):
    command = _own_shards(job)
    shard = sorted((job.folder / "data-1").rglob("train-*"))[1]
    shard.unlink()
    os.mkfifo(shard)
    job.start(*command).ends(2, f"rank 1 on {HOST}", shard.name)


@case
def rank_never_joins(job):
    job.start(*mpiexec(2), *TRAIN, *job.tiny("--startup_timeout", "8"), ":", "-n", "1", "sleep", "1000")
    job.ends(3, f"error: rank 2 on {HOST} never joined", "8 s (--startup_timeout)", "for rank 2 to join")
    assert "mpi.py" in job.diagnosis()


@case
def no_shards_and_no_other_rank(job):
    flags = job.tiny("--problem", "custom", "--data_dir", job.folder / "nothing")
    job.start(*mpiexec(1), *TRAIN, *flags, ":", "-n", "1", "sleep", "1000")
    job.ends(2, str(job.folder / "nothing"), f"rank 0 on {HOST}")


@case
def flags_differ(job):
    job.start(*mpiexec(2), *TRAIN, *job.tiny(), ":", "-n", "1", *TRAIN, *job.tiny("--lr", "0.5"))
    job.ends(2, "differ in their settings", "--lr is", f"0.001: rank 0, rank 1 on {HOST}", "0.5: rank 2")


@case
def wrong_flag_on_all_ranks(job):
    assert "rank 0" not in job.start(*mpiexec(4), *TRAIN, "--depht", "3").ends(2, "Did you mean --depth?")


@case
def wrong_flag_on_one_rank(job):
    job.start(*mpiexec(1), *TRAIN, *job.tiny(), ":", "-n", "1", *TRAIN, *job.tiny("--depth", "0"))
    job.ends(2, "--depth 0 is too small", f"rank 1 on {HOST}")


@case
def variables_of_a_foreign_launcher(job):
    job.start(*TRAIN, *job.tiny(), env={"PMI_SIZE": "2", "PMI_RANK": "0", "SLURM_JOB_ID": job.mark})
    job.ends(2, "the launcher does not match the MPI library, Open MPI", "PMI_RANK")
    assert not job.logdir.exists()


@case
def srun_without_pmix(job):
    job.start(
        *TRAIN, *job.tiny(), env={"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1", "SLURM_JOB_ID": job.mark}
    )
    job.ends(2, "srun started 2 ranks", "--mpi=pmix")


@case
def horovod_not_installed(job):
    hidden = "import sys; sys.modules['horovod'] = None; from tfglow.train import main; main(sys.argv[1:])"
    job.start(*mpiexec(3), sys.executable, "-c", hidden, *job.tiny()).ends(2, "tfglow install-horovod")


# --- With empty steps


@case
def rank_raises(job):
    job.drive("1:bug").ends(
        3, "error: KeyError: 'missing key'", f"rank 1 on {HOST}", "in bug", traceback=True
    )


@case
def rank_crashes(job):
    job.drive("2:crash").ends(139, f"error: rank 2 on {HOST} crashed (Segmentation fault)", "in crash")


@case
def rank_stuck_holding_the_gil(job):
    job.drive("1:hold_the_gil", hang_timeout=3)
    job.ends(3, "stuck: rank 1", "only waiting: rank 0, rank 2", "in hold_the_gil")


@case
def rank_frozen_with_its_watchdog(job):
    rank = job.drive("none:endless", hang_timeout=3).after_steps().rank(1)
    for process in (*rank.children(), rank):
        process.suspend()
    job.ends(3, f"error: rank 1 on {HOST} stopped answering", "training")


@case
def all_processes_suspended(job):
    processes = job.drive("none:endless", hang_timeout=3).after_steps().processes()
    for process in processes:
        process.suspend()
    time.sleep(8)
    for process in processes:
        process.resume()
    job.after_steps(40).rank(2).terminate()
    job.ends(75, "saved")


@case
def watchdog_killed(job):
    job.drive("none:endless", ranks=2).after_steps().rank(1).children()[0].kill()
    job.after_steps().process.send_signal(signal.SIGUSR1)
    job.ends(75, "the watchdog has died")


@case
def long_download_on_one_rank(job):
    job.drive("1:download_slowly", hang_timeout=3).ends(0)


@case
def weights_drift_apart(job):
    job.drive("none:drift").ends(3, "differ in their weights", f"beef: rank 2 on {HOST}")


@case
def rank_0_is_last_to_diverge(job):
    job.drive("none:diverge").ends(4, "says rank 0")


@case
def sigterm_before_training(job):
    job.start(*mpiexec(1), *TRAIN, *job.tiny(), ":", "-n", "1", "sleep", "1000")
    assert wait_for(lambda: any("tfglow.cluster.watchdog" in each.cmdline() for each in job.processes()))
    job.fault_now()
    job.rank(0).terminate()
    job.ends(75, "stopped by SIGTERM", "nothing to save")


@case
def port_6006_held(job):
    with socket.socket() as board:
        with suppress(OSError):  # then something else holds it, which does as well
            board.bind(("127.0.0.1", 6006))
            board.listen()
        command = [*TFGLOW, "launch", "-n", "2", "--", *DRIVER, job.logdir, "0"]
        job.start(*command, env={"HWLOC_COMPONENTS": None}).ends(0)
    assert job.steps() == 10


# --- On two hosts


@two_host_case
def docker0_then_link_cut(job):
    job.on_two_hosts(["--docker0"], *TRAIN, *job.tiny(*HANG)).after_steps(10)
    subprocess.run(["ip", "-n", f"tfglow-a-{job.process.pid}", "link", "set", "eth0", "down"], check=True)
    job.ends(
        3, "rank 1 on host-b stopped answering host-a", "link between host-a and host-b", "exclude=lo,docker0"
    )


@two_host_case
def docker0_with_one_address_under_launch(job):
    job.on_two_hosts(["--same-bridge", "--launch", sys.executable], "--", *job.tiny("--max_steps", "3"))
    job.ends(0, "2 ranks on 2 hosts", "done: 3 steps")


@two_host_case
def forced_onto_docker0(job):
    forced = ["--mca", "btl_tcp_if_include", "docker0"]
    job.on_two_hosts(["--docker0"], *forced, *TRAIN, *job.tiny("--startup_timeout", "5"))
    job.ends(
        3, "OMPI_MCA_btl_tcp_if_include=docker0 lets traffic into docker0 (172.17.0.1)", "--startup_timeout"
    )


@two_host_case
def rank_0_frozen_on_two_hosts(job):
    job.on_two_hosts([], *DRIVER, job.logdir, "3", "none:endless").after_steps().rank(0).suspend()
    job.ends(3, "error: rank 0 on host-a froze", "only waiting: rank 1 on host-b")
    assert job.diagnosis().count("driver.py") >= 2


@two_host_case
def two_hosts_with_one_name(job):
    job.on_two_hosts(["--same-name"], *DRIVER, job.logdir, "0").ends(0, "2 different hosts are named host-a")


@two_host_case
def sigterm_to_mpiexec_on_two_hosts(job):
    job.on_two_hosts([], *DRIVER, job.logdir, "0", "none:endless").after_steps().rank(0).parent().terminate()
    job.ends(1, errors=0)
    assert (job.logdir / "saved").exists()
