"""The XLA programs of a training step, traced as they would be on a GPU. Needs no GPU."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil
import tensorflow as tf

from tfglow.config.schedule import Schedule
from tfglow.config.settings import Settings
from tfglow.data_loaders import Batch
from tfglow.engine.graphs import Program, tensors_in
from tfglow.engine.runtime import exact_float32
from tfglow.model import Glow
from tfglow.training.gradient import MicroBatch
from tfglow.training.optimizer_names import OPTIMIZERS
from tfglow.training.plan import GIB, Plan, make_plan
from tfglow.training.step import Step

GPU_MEMORY = 79 * GIB
RESULTS = ("sums", "d_state", "memory")  # of a program that computes gradients


class Exported(NamedTuple):
    hlo: bytes  # a serialised HloModuleProto
    inputs: list[str]  # such as "batch/images", "sums/NAME" or "weights/NAME"
    outputs: list[str]
    runs: int  # in a step
    gradient_bytes: int  # of its results, which the ranks sum


class Exporter:
    """One GPU's step for these training flags, with the whole batch on that GPU."""

    def __init__(self, settings: Settings) -> None:
        schedule = Schedule.plan(settings, 1)
        self.images = schedule.global_batch
        self.glow = Glow(settings.model_config(), settings.seed)
        kind = OPTIMIZERS[settings.optimizer]
        self.optimizer = kind(self.glow.store.trained, settings, schedule.beta2(settings))
        self.variables = {
            f"{group}/{name}": variable
            for group, variables in {
                "weights": self.glow.store.by_name,
                **self.optimizer.state,
                "average": self.optimizer.ema,
            }.items()
            for name, variable in variables.items()
        }

    def plan(self, settings: Settings) -> Plan:
        return make_plan(settings, self.images, GPU_MEMORY - self.optimizer.state_bytes(), on_gpu=True)

    def sums_on_this_device(self, settings: Settings, **batch: np.ndarray) -> dict[str, tf.Tensor]:
        """The losses and gradients of a batch, in float32 and without XLA."""
        settings = dataclasses.replace(settings, precision="float32", xla="0", micro_batch=0)
        plan = make_plan(settings, self.images, psutil.virtual_memory().available, on_gpu=False)
        step = Step(self.glow, self.optimizer, plan)
        with exact_float32():
            ((sums,),) = step.gradients(step.stage(Batch(**batch), self.images))
        return dict(sums)

    def programs(self, plan: Plan) -> dict[str, Exported]:
        """As each rank of a job has them: cut, so that sums can overlap them."""
        step = Step(self.glow, self.optimizer, plan, mock.Mock(size=2))
        factors = step.factorize.trace().result
        shape, size = self.glow.config.image_shape, plan.micro_batch
        batch = MicroBatch(
            images=tf.TensorSpec([size, *shape], tf.uint8),
            labels=tf.TensorSpec([size], tf.int64),
            noise=tf.TensorSpec([size, *shape], tf.float32),
            shares=tf.TensorSpec([size], tf.float32),
        )
        runs, given = math.ceil(self.images / size), {"batch": batch, "factors": factors}
        programs = {}
        with mock.patch.object(tf.config, "get_visible_devices", return_value=["a GPU"]):
            programs["top"], (sums, d_state, memory) = self._export(step.top_program, given, runs)
            parts = {"top": sums}
            for level in reversed(range(step.cuts)):
                name, arguments = (
                    f"level_{level}",
                    given | {f"memory/{level}": memory[level], "d_state": d_state},
                )
                programs[name], (parts[name], d_state) = self._export(
                    step.level_programs[level], arguments, runs
                )
            if runs > 1:
                for name, sums in parts.items():
                    addends = {"total": sums, "sums": sums}
                    programs[f"add_{name}"], _ = self._export(step.add_program, addends, runs - 1, "total")
            total = {name: each for sums in parts.values() for name, each in sums.items()}
            summed = {"total": total, "squares": {}}
            programs["measure"], _ = self._export(step.measure_program, summed, 1, "measured")
            update = summed | {"rates": self.optimizer.numbers(lr=0.0, norm=0.0)}
            programs["update"], _ = self._export(step.update_program, update, 1, "nothing")
        return programs

    def _export(
        self, program: Program, arguments: Mapping[str, Any], runs: int, only_result: str = ""
    ) -> tuple[Exported, Any]:
        """The program and its symbolic result. Only shapes are used, so no activation is ever allocated."""
        function, graph, result = program.trace(*arguments.values())
        results = {only_result: result} if only_result else dict(zip(RESULTS, result, strict=False))
        inputs, outputs = _named(arguments), list(_named(results))
        names = {id(variable.handle): name for name, variable in self.variables.items()}
        variables = [names[id(handle)] for handle in graph.captured_inputs]
        if only_result == "nothing":  # the update returns every variable
            outputs += variables
        specs = [tf.TensorSpec(each.shape, each.dtype) for each in inputs.values()]
        hlo = function.experimental_get_compiler_ir(*specs)(stage="hlo_serialized")
        gradient_bytes = sum(4 * math.prod(each.shape) for each in results.get("sums", {}).values())
        return Exported(hlo, [*inputs, *variables], outputs, runs, gradient_bytes), result


def _named(parts: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors of nested structures, in order: under their keys, their fields or else their numbers."""
    named = {}
    for name, part in parts.items():
        if tf.is_tensor(part) or isinstance(part, tf.TensorSpec):
            named[name] = part
            continue
        items: Iterable[tuple[Any, Any]]
        if isinstance(part, dict):
            items = sorted(part.items())
        elif hasattr(part, "_fields"):
            items = part._asdict().items()
        else:
            items = enumerate(part if isinstance(part, list) else tensors_in(part))
        named |= _named({f"{name}/{key}": value for key, value in items})
    return named
