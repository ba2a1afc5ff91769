"""Building and calling TensorFlow graphs."""

import hashlib
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import config, ops

from tfglow.engine import xla
from tfglow.errors import UsageError

# The passes of TensorFlow's graph optimiser that speed our programs up. The others take seconds.
GRAPH_PASSES = ("pruning", "common_subgraph_elimination", "remap", "dependency")


def compiled(function: Callable[..., Any], xla: bool = False) -> Any:
    return tf.function(function, autograph=False, jit_compile=xla or None)


class Trace(NamedTuple):
    """A function's graph for one set of shapes. It takes and returns flat lists of tensors."""

    function: Any  # a tf.function
    graph: Any  # its concrete function
    result: Any  # the structure of the original result, holding symbolic tensors


class Program:
    """A compiled function of nested tensors that is cheap to call. It is not differentiable.

    A tf.function checks each argument in Python, which for a training step's would take 15 ms, and a GPU
    would idle meanwhile. This traces once for each list of shapes, so other differences between calls,
    such as a dict's keys, must show in the shapes too.
    """

    def __init__(self, function: Callable[..., Any], xla: bool = False) -> None:
        self._function, self._xla = function, xla
        self._traces: dict[tuple, Trace] = {}
        self._compiled: set[tuple] = set()  # the shapes with which it has run
        self._tracing = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        tensors = tensors_in(arguments)
        shapes = tuple((each._shape_tuple(), each.dtype) for each in tensors)  # `shape` is eight times slower
        if shapes in self._compiled:
            return _run(self._traces[shapes], tensors)
        try:
            result = _run(self.trace(*arguments), tensors)
        except tf.errors.OpError as error:
            # TensorFlow has one class of error for a full disk and for a full GPU.
            is_full = isinstance(error, tf.errors.ResourceExhaustedError)
            if not (self._xla and xla.cache_folder) or (
                is_full and not xla.is_about_the_cache(error.message)
            ):
                raise
            self._traces.pop(shapes, None)  # TensorFlow remembers that this trace failed
            result = _run_with_an_empty_cache(self.trace(*arguments), tensors)
        self._compiled.add(shapes)
        return result

    def trace(self, *arguments: Any) -> Trace:
        """Trace the function, once. Only shapes and types are read, so the arguments may be TensorSpecs."""
        specs, results = [tf.TensorSpec(each.shape, each.dtype) for each in tensors_in(arguments)], []
        shapes = tuple((tuple(each.shape), each.dtype) for each in specs)

        def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
            nonlocal arguments
            arguments = _filled(arguments, tensors)  # and the trace no longer holds the first call's values
            results.append(self._function(*arguments))
            return tensors_in(results[-1])

        with self._tracing:
            if shapes not in self._traces:
                function = compiled(flat, self._xla)
                name = getattr(self._function, "__name__", "")
                with _repeatable_names(f"{name} {specs}") if self._xla else nullcontext():
                    graph = function.get_concrete_function(*specs)
                self._traces[shapes] = Trace(function, graph, results[-1])
            return self._traces[shapes]


def _run(trace: Trace, tensors: Sequence[tf.Tensor]) -> Any:
    eager = context.context()
    usual = eager.function_call_options  # of this thread
    eager.function_call_options = _with_few_passes(usual.config_proto_serialized)
    try:
        outputs = trace.graph.inference_fn.call_flat(*tensors, *trace.graph.captured_inputs)
    finally:
        eager.function_call_options = usual
    return _filled(trace.result, outputs or [])


def _run_with_an_empty_cache(trace: Trace, tensors: Sequence[tf.Tensor]) -> Any:
    """Try again after a first run has failed, since a damaged file in XLA's cache fails in many ways."""
    xla.empty_cache()
    try:
        return _run(trace, tensors)
    except tf.errors.OpError as error:
        if not xla.is_about_the_cache(error.message):
            raise
        raise UsageError(
            f"XLA cannot write its cache in {xla.cache_folder}",
            error.message.strip().splitlines()[0],
            fix="Free some space there, or name another folder in TFGLOW_CACHE.",
        ) from error


@cache
def _with_few_passes(serialized_config: bytes) -> Any:
    proto = tf.compat.v1.ConfigProto.FromString(serialized_config)
    options = proto.graph_options.rewrite_options
    options.optimizers.extend(GRAPH_PASSES)
    options.meta_optimizer_iterations = options.ONE
    options.disable_tfg_optimizer = True
    return context.FunctionCallOptions(config_proto=proto)


_naming = threading.Lock()
_times_traced: Counter[str] = Counter()


@contextmanager
def _repeatable_names(program: str) -> Iterator[None]:
    """Give what this thread traces the same names in every run, and names that no other trace has.

    TensorFlow numbers functions from a counter that every eager tensor advances. The names are part of the
    key under which XLA caches a program, so a resumed run would never find the first run's. They also
    stand for the two switches that change the compiled code.
    """
    program += f" {config.is_op_determinism_enabled()} {config.tensor_float_32_execution_enabled()}"
    with _naming:
        _times_traced[program] += 1
        digest = hashlib.sha256(f"{program} {_times_traced[program]}".encode()).digest()
        numbers, thread, usual = itertools.count(int.from_bytes(digest[:7])), threading.get_ident(), ops.uid
        ops.uid = lambda: next(numbers) if threading.get_ident() == thread else usual()
        try:
            yield
        finally:
            ops.uid = usual


def tensors_in(structure: Any) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(structure, expand_composites=True) if leaf is not None]


def _filled(structure: Any, tensors: Sequence[tf.Tensor]) -> Any:
    """Return the structure with these tensors in place of its own."""
    remaining = iter(tensors)
    return tf.nest.map_structure(
        lambda leaf: None if leaf is None else next(remaining), structure, expand_composites=True
    )


@contextmanager
def memory_advice(work: str, remedy: str) -> Iterator[None]:
    """Turn running out of memory into an error that names the flags that help."""
    try:
        yield
    except (tf.errors.ResourceExhaustedError, MemoryError) as error:
        fix = f"Use {remedy}; else --precision bfloat16, or a smaller --width or --depth."
        raise UsageError(f"out of memory in {work}", fix=fix) from error
