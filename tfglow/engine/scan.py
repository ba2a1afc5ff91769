"""A graph loop over stacked tensors that collects some values from each iteration."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tfglow.engine.graphs import compiled
from tfglow.tfops import on_gpu, under_xla

Tensors: TypeAlias = list[tf.Tensor]
Body = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]

# Rows in one iteration on a GPU. They share the launches that read and write the stacks, but compile slower.
GPU_UNROLL = 4
ALONE = -1


# A table has a row for each iteration. Each way of running has a form of it that copies the least.


class EagerTable(NamedTuple):
    rows: list[Tensors]

    def row(self, index: int) -> Tensors:
        return self.rows[index]

    def column(self, number: int) -> tf.Tensor:
        return tf.stack([row[number] for row in self.rows])


class ListTable(tf.experimental.ExtensionType):
    """A TensorArray for each column, in a form that can pass from one tf.function to another."""

    flows: tuple[tf.Tensor, ...]
    shapes: tuple[tf.TensorShape, ...]
    dtypes: tuple[tf.DType, ...]
    length: int

    def row(self, index: tf.Tensor) -> Tensors:
        return [tf.ensure_shape(self._array(n).read(index), shape) for n, shape in enumerate(self.shapes)]

    def row_specs(self) -> list[tf.TensorSpec]:
        return list(map(tf.TensorSpec, self.shapes, self.dtypes))

    def column(self, number: int) -> tf.Tensor:
        return tf.ensure_shape(self._array(number).stack(), [self.length, *self.shapes[number]])

    def _array(self, number: int) -> tf.TensorArray:
        # Under a persistent tape, tf.function would otherwise take derivatives of the table without end.
        return tf.TensorArray(self.dtypes[number], flow=tf.stop_gradient(self.flows[number]))


class PackedTable(tf.experimental.ExtensionType):
    """For XLA: stacked tensors. Writing to one takes a launch, so small columns share one, side by side."""

    stacks: tuple[tf.Tensor, ...]
    places: tuple[tuple[int, int], ...]  # of each value of an iteration: its stack, and its offset or ALONE
    shapes: tuple[tf.TensorShape, ...]
    unroll: int  # rows in an iteration

    def row(self, index: tf.Tensor) -> Tensors:
        values = []
        for (stack, offset), shape in zip(self.places, self.shapes, strict=True):
            if offset == ALONE:
                values.append(tf.gather(self.stacks[stack], index))
            else:
                flat = tf.slice(self.stacks[stack], [index, offset], [1, shape.num_elements()])
                values.append(tf.reshape(flat, shape))
        return values

    def row_specs(self) -> list[tf.TensorSpec]:
        dtypes = [self.stacks[stack].dtype for stack, _ in self.places]
        return list(map(tf.TensorSpec, self.shapes, dtypes))[: len(self.places) // self.unroll]

    def column(self, number: int) -> tf.Tensor:
        (stack, offset), shape = self.places[number], self.shapes[number]
        length = self.unroll * self.stacks[stack].shape[0]
        if offset == ALONE:
            places = self.places[number :: len(self.places) // self.unroll]
            values = tf.stack([self.stacks[each] for each, _ in places], axis=1)
        else:
            values = tf.reshape(self.stacks[stack], [length, -1])[:, offset : offset + shape.num_elements()]
        return tf.reshape(values, [length, *(-1 if side is None else side for side in shape)])


Table: TypeAlias = EagerTable | ListTable | PackedTable


def scan(
    body: Body,
    carried: Tensors,
    stacked: Tensors,
    table: Table | None = None,
    *,
    reverse: bool = False,
    most_packed: float = math.inf,
) -> tuple[Tensors, Table]:
    """Call `carried, new_row = body(carried, row)` for each row of the stacked tensors and the table.

    Returns what is carried at the end, and the new rows. Under XLA, columns of more than `most_packed`
    values a row are stored by themselves, where they can be copied at full speed.
    """
    length, xla = stacked[0].shape[0], under_xla()
    if tf.executing_eagerly() or isinstance(table, EagerTable):
        rows: list[Tensors] = [[]] * length
        for index in _in_order(length, reverse):
            row = [each[index] for each in stacked] + ([] if table is None else table.row(index))
            carried, rows[index] = body(carried, row)
        return carried, EagerTable(rows)

    unroll = math.gcd(length, GPU_UNROLL) if xla and on_gpu() else 1
    if unroll == length > 1:  # XLA would drop the loop, and fuse the slices into products that it cannot tile
        unroll //= 2
    iterations = length // unroll

    def read(index: Any) -> list[Tensors]:
        """Return the rows of one iteration."""
        if xla:  # where a slice's care for negative indices would keep it from being fused
            blocks = [tf.reshape(each, [iterations, unroll, *each.shape[1:]]) for each in stacked]
            columns = [tf.unstack(tf.gather(each, index)) for each in blocks]
        else:
            begin, one = tf.reshape(index, [1]), tf.constant([1])  # shared, as `each[index]` traces slowly
            end = begin + one
            columns = [[tf.strided_slice(each, begin, end, one, shrink_axis_mask=1)] for each in stacked]
        kept = [] if table is None else table.row(index)
        width = len(kept) // unroll
        return [[each[n] for each in columns] + kept[n * width : (n + 1) * width] for n in range(unroll)]

    # The loop's variables must be known before it is built, so the body is traced first.
    shapes = [each.shape for each in carried]
    row_specs = [tf.TensorSpec(each.shape[1:], each.dtype) for each in stacked]
    if table is not None:
        row_specs += table.row_specs()
    traced = compiled(body).get_concrete_function(_specs(carried), row_specs)
    written = unroll * list(traced.structured_outputs[1])
    groups = _groups(written, most_packed if xla else -1)

    def iterate(count: tf.Tensor, carried: Tensors, arrays: list[tf.TensorArray]) -> tuple:
        index = iterations - 1 - count if reverse else count
        rows = read(index)
        for place in _in_order(unroll, reverse):
            carried, rows[place] = traced(carried, rows[place])
        values = tf.nest.flatten(rows)
        arrays = [
            array.write(index, _pack(values, group)) for array, group in zip(arrays, groups, strict=True)
        ]
        return count + 1, list(map(tf.ensure_shape, carried, shapes)), arrays

    arrays = [tf.TensorArray(written[group[0]].dtype, iterations) for group in groups]
    _, carried, arrays = tf.while_loop(
        lambda *_: True, iterate, (0, carried, arrays), maximum_iterations=iterations, parallel_iterations=1
    )
    new_shapes = [each.shape for each in written]
    if xla:
        return carried, PackedTable(
            [array.stack() for array in arrays], _places(written, groups), new_shapes, unroll
        )
    flows, dtypes = [array.flow for array in arrays], [array.dtype for array in arrays]
    return carried, ListTable(flows, new_shapes, dtypes, length)


def _in_order(count: int, reverse: bool) -> range:
    return range(count)[::-1] if reverse else range(count)


def _specs(tensors: Tensors) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(each.shape, each.dtype) for each in tensors]


def _groups(row: Tensors, most_packed: float) -> list[list[int]]:
    """Group the columns that are stored together: the small ones of each type."""
    groups: dict[Any, list[int]] = {}
    for number, each in enumerate(row):
        small = each.shape.is_fully_defined() and each.shape.num_elements() <= most_packed
        groups.setdefault(each.dtype.name if small else number, []).append(number)
    return list(groups.values())


def _places(row: Tensors, groups: list[list[int]]) -> list[tuple[int, int]]:
    places = {}
    for stack, group in enumerate(groups):
        offset = 0
        for number in group:
            places[number] = stack, offset if len(group) > 1 else ALONE
            offset += row[number].shape.num_elements() or 0
    return [places[number] for number in range(len(row))]


def _pack(row: Tensors, group: list[int]) -> tf.Tensor:
    return row[group[0]] if len(group) == 1 else tf.concat([tf.reshape(row[n], [-1]) for n in group], 0)
