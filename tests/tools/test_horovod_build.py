"""`tfglow install-horovod`, short of compiling: scripts/setup.sh does that for these very tests."""

import os
import re
import sysconfig
from pathlib import Path

import pytest

from tests.support import run_tfglow
from tfglow import cli
from tfglow.errors import UsageError
from tfglow.tools.horovod_build import install, source, toolchain
from tfglow.tools.horovod_build.install import Pip
from tfglow.tools.horovod_build.source import Fixup
from tfglow.tools.horovod_build.toolchain import Cuda, Mpi

quick = pytest.mark.quick
MPI = Mpi(Path("/opt/mpi/bin/mpicc"), "cc", Path("/opt/mpi/lib/libmpi.so.40.1"))


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def toolkit(home, release):
    said = f"Cuda compilation tools, release {release}, V{release}.1"
    program(
        home / "bin/nvcc", f'[ "$1" = --version ] && echo "{said}" || echo compute_50 compute_80 compute_100'
    )
    return home


def nccl(home):
    for name in ("include/nccl.h", "lib/libnccl.so.2"):
        program(home / name, "")
    return home


@pytest.fixture
def other_mpi(tmp_path, monkeypatch):
    """An MPI that comes first on the PATH, and that nothing was built with."""
    library = program(tmp_path / "lib/libmpich.so.12.2", "")
    (tmp_path / "lib/libmpich.so").symlink_to(library)
    program(tmp_path / "bin/mpiexec", "")
    program(tmp_path / "bin/mpicc", f"echo gcc -I/x -L{tmp_path}/lib -lmpich")
    monkeypatch.delenv("MPICC", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return library.resolve()


def test_a_horovod_that_works_is_kept(tmp_path):
    env = {"TFGLOW_CACHE": str(tmp_path), "PIP_NO_INDEX": "1"}
    result = run_tfglow("install-horovod", "--source", "horovod.tar.gz", env=env)
    assert result.returncode == 0, result.output
    assert re.fullmatch(r"Horovod \S+ is ready, with .*MPI \(/.*libmpi.*\)\n", result.stdout)
    assert re.fullmatch(r"warning: --source has no effect.*--force.*\n", result.stderr)
    assert not list(tmp_path.iterdir())


def refusal(*arguments):
    """Return the message with which the command ends with status 2."""
    with pytest.raises(UsageError) as raised:
        cli.run(["install-horovod", *map(str, arguments)])
    assert raised.value.status == 2
    return str(raised.value)


@quick
def test_the_check_names_both_libraries_when_the_path_has_another_mpi(other_mpi, capsys):
    message = refusal("--check", "--source", "horovod.tar.gz")
    assert re.search(rf"it loads /.*libmpi.*, but .*mpicc links {re.escape(str(other_mpi))}", message)
    assert "--source has no effect with --check" in capsys.readouterr().err


@quick
def test_without_mpi_the_error_says_how_to_get_one(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("MPICC", "")
    assert "apt-get install openmpi-bin libopenmpi-dev" in refusal("--force")


@quick
def test_a_source_with_another_hash_is_refused_and_left_alone(tmp_path):
    archive = tmp_path / "horovod.tar.gz"
    archive.write_bytes(b"something else")
    assert source.SHA256 in refusal("--force", "--source", archive)
    assert archive.read_bytes() == b"something else"


@quick
def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TFGLOW_CACHE", str(tmp_path / "file"))
    assert "TFGLOW_CACHE" in refusal("--force")


@quick
def test_a_build_that_is_cut_short_leaves_no_wheel_in_the_cache(tmp_path, monkeypatch):
    def cut_short(pip, work, *_):
        (work / "a.whl").write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setenv("TFGLOW_CACHE", str(tmp_path))
    monkeypatch.setattr(install, "_build_horovod", cut_short)
    with pytest.raises(KeyboardInterrupt):
        install.install(gpu=False, force=True, archive=tmp_path / "source")
    assert (tmp_path / "horovod/build.log").exists() and not list(tmp_path.rglob("*.whl"))


@quick
def test_a_fixup_edits_every_place_or_fails_loudly(tmp_path):
    (tmp_path / "a.cc").write_text("old(); old();")
    fixup = Fixup("renamed upstream", "a.cc", "old(", "new(")
    source.apply(fixup, tmp_path)
    assert (tmp_path / "a.cc").read_text() == "new(); new();"
    with pytest.raises(UsageError, match=r"(?s)no longer applies.*a\.cc.*renamed upstream"):
        source.apply(fixup, tmp_path)


@quick
def test_the_cache_key_follows_what_a_wheel_depends_on(monkeypatch):
    cuda = Cuda(Path("nvcc"), "release 12.9", "80", Path("/nccl/include"), Path("/nccl/lib/libnccl.so.2"))
    keys = [
        install.wheel_key(MPI, None),
        install.wheel_key(MPI._replace(library=Path("/opt/mpi/lib/libmpi.so.40.2")), None),
        install.wheel_key(MPI, cuda),
        install.wheel_key(MPI, cuda._replace(architectures="80,90")),
    ]
    assert keys[0] == install.wheel_key(MPI, None)
    monkeypatch.setattr(install, "_tensorflow_release", lambda: "tensorflow-0.1")
    keys.append(install.wheel_key(MPI, None))
    monkeypatch.setattr(sysconfig, "get_config_var", lambda _: "cpython-399")
    keys.append(install.wheel_key(MPI, None))
    assert len(set(keys)) == len(keys)


@quick
@pytest.mark.parametrize(("folder", "static"), [("/usr/lib64", False), ("/opt/gcc-14/lib64", True)])
def test_a_compilers_own_cpp_library_is_linked_in(tmp_path, monkeypatch, folder, static):
    monkeypatch.setenv("CXX", str(program(tmp_path / "c++", f"echo {folder}/libstdc++.so.6")))
    assert ("-static-libstdc++" in install._build_switches(None).get("LDFLAGS", "")) == static


@quick
def test_a_toolkit_of_tensorflows_cuda_is_chosen_over_a_newer_one(tmp_path, monkeypatch):
    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(toolkit(tmp_path / "new", "13.0")))
    monkeypatch.setenv("CUDA_HOME", str(toolkit(tmp_path / "fit", "12.9")))
    monkeypatch.setenv("HOROVOD_NCCL_HOME", str(nccl(tmp_path / "nccl")))
    monkeypatch.delenv("HOROVOD_BUILD_CUDA_CC_LIST", raising=False)
    cuda = toolchain.find_cuda()
    assert (cuda.nvcc, cuda.architectures) == (tmp_path / "fit/bin/nvcc", "80,100")
    assert cuda.nccl_library == tmp_path / "nccl/lib/libnccl.so.2"

    for wrong in ("8.0", "-80", "80;100", "80,999"):
        monkeypatch.setenv("HOROVOD_BUILD_CUDA_CC_LIST", wrong)
        with pytest.raises(UsageError, match=r"(?s)no list of compute capabilities.*50,80,100"):
            toolchain.find_cuda()
    monkeypatch.setenv("HOROVOD_BUILD_CUDA_CC_LIST", "50, 100")
    assert toolchain.find_cuda().architectures == "50,100"

    monkeypatch.setenv("HOROVOD_NCCL_HOME", str(tmp_path / "absent"))
    with pytest.raises(UsageError, match=r"(?s)needs NCCL.*absent.*and-cuda"):
        toolchain.find_cuda()

    monkeypatch.setattr(toolchain, "_nvcc_candidates", lambda: [tmp_path / "new/bin/nvcc"])
    with pytest.raises(UsageError, match=r"(?s)CUDA 12.*is release 13\.0.*CUDA_HOME"):
        toolchain.find_cuda()


def test_a_failure_of_pip_quotes_its_cause_and_names_the_log(tmp_path):
    pip = Pip(tmp_path / "build.log")
    with pytest.raises(UsageError, match=r"(?s)fetching failed.*ERROR.*absent\.txt.*build\.log"):
        pip("fetching", "download", "--no-index", "-r", tmp_path / "absent.txt", "-d", tmp_path)
    assert "absent.txt" in pip.log.read_text()
