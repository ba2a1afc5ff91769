"""Programs, XLA's cache, and the private parts of TensorFlow that they rest on."""

import os

import pytest

from tests.support import run_python
from tfglow.engine import xla
from tfglow.system import host

RUN_A_PROGRAM = """
import sys
from tfglow.engine.runtime import claim_process, start_tensorflow
claim_process()
start_tensorflow()
import tensorflow as tf
from tfglow.engine.graphs import Program

for _ in range(int(sys.argv[1])):  # as other work would, this advances TensorFlow's counter
    tf.ones(1)
factor = float(sys.argv[2])
program = Program(lambda x: tf.while_loop(lambda x: x < 10, lambda x: [factor * x], [x])[0], xla=True)
print(float(program(tf.constant(1.0))))
"""


@pytest.mark.quick
def test_a_program_traces_once_for_each_shape(tf):
    from tfglow.engine.graphs import Program

    traced = []
    program = Program(
        lambda parts, nothing: traced.append(1) or {"sum": parts["a"] + parts["b"], "no": nothing}
    )
    for size in (2, 2, 3):
        result = program({"b": tf.ones(size), "a": tf.fill([size], 2.0)}, None)
        assert (result["sum"].numpy().tolist(), result["no"]) == ([3] * size, None)
    assert len(traced) == 2


@pytest.mark.quick
def test_tensorflow_still_has_the_private_parts_that_graphs_py_uses(tf):
    from tensorflow.python.eager import context
    from tensorflow.python.framework import config, ops

    assert tf.__internal__.get_enclosing_xla_context() is None
    assert tf.ones([2, 3])._shape_tuple() == (2, 3)
    assert tf.function(lambda: tf.ones([]), autograph=False).get_concrete_function().inference_fn.call_flat()
    assert isinstance(context.context().function_call_options.config_proto_serialized, bytes)
    assert ops.uid() < ops.uid()
    assert config.is_op_determinism_enabled() in (False, True)


def test_the_cache_is_found_again_and_is_never_stale_or_fatal(tmp_path):
    def run(*arguments, cache=tmp_path / 'a "folder"'):
        result = run_python("-c", RUN_A_PROGRAM, *arguments, env={"TFGLOW_CACHE": str(cache)})
        assert result.returncode == 0, result.output
        return float(result.stdout), {path: path.stat().st_mtime_ns for path in cache.glob("xla/*/*.pb")}

    value, first = run(0, 2)
    assert (value, len(first)) == (16, 1)
    assert run(7, 2) == (16, first)
    value, edited = run(0, 3)
    assert (value, len(edited)) == (27, 2)
    for path in edited:
        path.write_bytes(path.read_bytes()[:100])
    assert run(0, 2)[0] == 16
    (tmp_path / "a file").touch()
    assert run(0, 2, cache=tmp_path / "a file") == (16, {})


def test_a_cache_that_fills_up_is_named(tmp_path):
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    script = RUN_A_PROGRAM.replace("factor = ", f"{no_room}\nfactor = ")
    result = run_python("-c", script, 0, 2, env={"TFGLOW_CACHE": str(tmp_path)})
    assert f"UsageError: XLA cannot write its cache in {tmp_path}" in result.stderr, result.output


@pytest.mark.parametrize(("first", "threads"), [("", "1"), ("import tensorflow", "0")])
def test_a_narrow_model_sets_the_threads_only_of_a_script_that_leaves_tensorflow_to_it(first, threads):
    script = f"""{first}
import tfglow
tfglow.create((8, 8, 1), width=16, depth=1).sample(1)
import tensorflow as tf
print(tf.config.threading.get_intra_op_parallelism_threads())"""
    result = run_python("-c", script, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.stdout.strip() == (threads if host.usable_cores() <= 8 else "0"), result.output


@pytest.mark.quick
def test_the_users_flags_win_and_a_parents_are_replaced(monkeypatch, tmp_path):
    monkeypatch.setattr(
        os, "environ", {"XLA_FLAGS": "--xla_gpu_enable_triton_gemm=true", "TF_XLA_FLAGS": "/a/file"}
    )
    monkeypatch.setattr(xla, "cache_folder", None)
    for name in ("parent", "child"):
        xla.configure(tmp_path / name)
    flags = os.environ["XLA_FLAGS"]
    assert flags.endswith(" --xla_gpu_enable_triton_gemm=true")
    assert str(tmp_path / "child") in flags and str(tmp_path / "parent") not in flags
    assert os.environ["TF_XLA_FLAGS"] == "/a/file"
