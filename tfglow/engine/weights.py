"""A model's variables, stacked over each level's steps, and their names in the 2018 program."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import tensorflow as tf

from tfglow.engine.graphs import Program
from tfglow.errors import MAX_NAMED, CheckpointError

STEP = "*"  # in a name, stands for the index along the variable's first axis
BESIDE_THE_NETWORK = ("actnorm_center", "actnorm_scale", "invconv", "shuffle")  # in a step
OWN_LAYER = "layer"  # in a step, stands before the class of `ModelConfig.layer`
NETWORK_FLAGS = {"f1": "glow", "ShortcutNetwork": "shortcut", "ResidualNetwork": "residual"}  # by their names

T = TypeVar("T")


class Weights(tf.Module):
    """Creates variables, and converts between them and `{2018 name: array}`."""

    def __init__(self, seed: int, dtype: tf.DType) -> None:
        super().__init__(name="weights")
        self.random = np.random.default_rng(seed)
        self.dtype = dtype
        self.by_name: dict[str, tf.Variable] = {}

    def add(self, name: str, value: np.ndarray, *, trainable: bool = True) -> tf.Variable:
        # TensorFlow places int32 variables on the host, where a GPU's XLA program cannot read them.
        dtype = tf.int64 if value.dtype.kind == "i" else self.dtype
        value = value.astype(dtype.as_numpy_dtype, copy=False)
        self.by_name[name] = tf.Variable(value, trainable=trainable, name=name.replace(STEP, "steps"))
        return self.by_name[name]

    def zeros(self, name: str, *shape: int) -> tf.Variable:
        return self.add(name, np.zeros(shape, np.float32))

    def normal(self, name: str, deviation: float, *shape: int) -> tf.Variable:
        return self.add(name, deviation * self.random.standard_normal(shape, np.float32))

    def rotations(self, count: int, size: int) -> np.ndarray:
        return np.linalg.qr(self.random.standard_normal((count, size, size)))[0]

    @property
    def trained(self) -> dict[str, tf.Variable]:
        return {name: variable for name, variable in self.by_name.items() if variable.trainable}


class Placeholders(Weights):
    """Makes tensors of a graph in place of variables, so that a network can be measured at no cost."""

    def add(self, name: str, value: np.ndarray, *, trainable: bool = True) -> tf.Tensor:
        self.by_name[name] = tf.fill(value.shape, tf.zeros([], self.dtype))
        return self.by_name[name]

    def zeros(self, name: str, *shape: int) -> tf.Tensor:
        return self.add(name, np.broadcast_to(0.0, shape))

    def normal(self, name: str, deviation: float, *shape: int) -> tf.Tensor:
        return self.zeros(name, *shape)


class Cached(Generic[T]):
    """The result of a function of some layers' variables, computed again only when their values change."""

    def __init__(self, function: Callable[[], T], layers: Any) -> None:
        self._function = function
        self._variables = [leaf for leaf in tf.nest.flatten(layers) if isinstance(leaf, tf.Variable)]
        self._known: tuple[list[tf.Tensor], T] | None = None
        self._unchanged = Program(self._equal_to)

    def get(self) -> T:
        known = self._known
        if known is None or not self._unchanged(known[0]):
            self._known = known = [variable.read_value() for variable in self._variables], self._function()
        return known[1]

    def _equal_to(self, values: list[tf.Tensor]) -> tf.Tensor:
        pairs = zip(self._variables, values, strict=True)
        return tf.reduce_all([tf.reduce_all(variable == value) for variable, value in pairs])


def is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor | tf.Variable | np.ndarray)  # ten times as fast as tf.is_tensor


def nth(steps: T, index: int | tf.Tensor) -> T:
    """Return one step of a structure of weights that are stacked along their first axis."""
    return tf.nest.map_structure(lambda leaf: leaf[index] if is_tensor(leaf) else leaf, steps)


def count_steps(steps: Any) -> int:
    return next(filter(is_tensor, tf.nest.flatten(steps))).shape[0]


def replace_layers(structure: Any, matches: Callable[[Any], bool], replace: Callable[[Any], Any]) -> Any:
    """Return nested tuples, lists and dicts with `replace(layer)` in place of each layer that matches."""
    if matches(structure):
        return replace(structure)
    if isinstance(structure, Mapping):
        return {name: replace_layers(each, matches, replace) for name, each in structure.items()}
    if isinstance(structure, tuple | list):
        parts = [replace_layers(each, matches, replace) for each in structure]
        return type(structure)(*parts) if hasattr(structure, "_fields") else parts
    return structure


def unstack(stacked: Mapping[str, tf.Tensor | tf.Variable]) -> dict[str, np.ndarray]:
    """Return host copies under their 2018 names, one array for each step."""
    named: dict[str, np.ndarray] = {}
    for name, tensor in stacked.items():
        array = tensor.numpy()
        if array.dtype == np.int64:
            array = array.astype(np.int32)  # as the 2018 program stores indices
        named.update(zip(_names(name, array.shape), array if STEP in name else [array], strict=True))
    return named


def assign(variables: Mapping[str, tf.Variable], named: Mapping[str, np.ndarray]) -> None:
    """Set the variables from arrays under their 2018 names. Nothing is set unless everything fits."""
    misfits = _misfits(variables, named)
    if misfits:
        more = [f"and {len(misfits) - MAX_NAMED} more"] if len(misfits) > MAX_NAMED else []
        raise CheckpointError(
            "the stored weights do not fit this model",
            *misfits[:MAX_NAMED],
            *more,
            fix=_remedy(variables, named),
        )
    for name, variable in variables.items():
        value = np.stack([named[each] for each in _names(name, variable.shape)]).reshape(variable.shape)
        variable.assign(value.astype(variable.dtype.as_numpy_dtype, copy=False))


def assign_step(variable: tf.Variable, index: tf.Tensor, value: tf.Tensor) -> None:
    """Set one step's row of a stacked variable."""
    row = tf.reshape(tf.cast(value, variable.dtype), [1, *variable.shape[1:]])
    variable.assign(tf.tensor_scatter_nd_update(variable, tf.reshape(index, [1, 1]), row), read_value=False)


def _names(name: str, shape: Sequence[int]) -> list[str]:
    return [name.replace(STEP, str(step)) for step in range(shape[0])] if STEP in name else [name]


def network_layers(names: Iterable[str]) -> set[str]:
    """Return the layers in a step's names that code defines: "f1/l_1", "ClassName/l_1", "layer/ClassName"."""
    first_level = [name.split("/")[3:5] for name in names if name.startswith("model/0/")]
    return {"/".join(parts) for parts in first_level if parts and parts[0] not in BESIDE_THE_NETWORK}


def _classes(names: Iterable[str]) -> tuple[str, str]:
    """Return the classes of the network and of the added layer that these weights belong to, or ""."""
    network = layer = ""
    for each in network_layers(names):
        first, _, second = each.partition("/")
        if first == OWN_LAYER:
            layer = second
        else:
            network = first
    return network, layer


def _remedy(variables: Mapping[str, tf.Variable], named: Mapping[str, np.ndarray]) -> str:
    network, layer = _classes(named)
    own_network, own_layer = _classes(variables)
    from_python = "From Python, give {} to tfglow.load or train.main."
    if network != own_network and {network, own_network} <= NETWORK_FLAGS.keys():
        return f"Use --network {NETWORK_FLAGS[network]}, as they were trained with."
    if network and network != own_network:
        wanted = "no network" if network in NETWORK_FLAGS else f"network={network}"
        return "They are of another coupling network. " + from_python.format(wanted)
    if layer != own_layer:
        wanted = f"layer={layer}" if layer else "no layer"
        return "Their steps of flow have other layers. " + from_python.format(wanted)
    return "Use the model flags that the weights were trained with (--width, --depth, --n_levels, ...)."


def _misfits(variables: Mapping[str, tf.Variable], named: Mapping[str, np.ndarray]) -> list[str]:
    wanted = {
        each: list(variable.shape[1:] if STEP in name else variable.shape)
        for name, variable in variables.items()
        for each in _names(name, variable.shape)
    }
    misshapen = [
        f"{name} is stored as {list(np.shape(named[name]))}, the model needs {shape}"
        for name, shape in wanted.items()
        if name in named and list(np.shape(named[name])) != shape
    ]
    missing = [f"{name} is not stored" for name in wanted if name not in named]
    return misshapen + missing + [f"{name} has no place in the model" for name in named if name not in wanted]
