"""`inspect`: what a model will become, or what a file holds. It needs no data."""

from __future__ import annotations

import collections
import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import collector
from graph_transforms.attributes import Shape
from quantize import pipeline, sources, storage
from quantize.errors import QuantizeError
from quantize.inspection import tflite
from quantize.inspection.remedies import width_label
from quantize.inspection.tables import table
from quantize.ir.expressions import Expr
from quantize.ir.graph import FloatNode
from quantize.ir.ops import Op
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS
from quantize.litert.decoding import DecodedFile, is_tflite
from quantize.litert.examples import usual_shapes
from quantize.litert.operators import FileTensor, Operator
from quantize.litert.stored_weights import bits_per_weight
from quantize.memory.footprint import Footprint, footprint_of_file
from quantize.memory.forecast import forecast
from quantize.passes.compilation import Compilation
from quantize.passes.lowering.lower import float_lines
from quantize.preparation import lower_program
from quantize.settings import Rules, Settings, read_rules
from quantize.simulation.executor import Executor
from quantize.simulation.model import QuantizedModel

_OPEN_SIZE = 64  # Stands in for a size that varies. Few constants depend on one.
# The bytes of the format's tables, less names and data.
_FILE_BYTES, _OPERATOR_BYTES, _TENSOR_BYTES = 300, 30, 85


@dataclasses.dataclass(frozen=True)
class End:
    """An input or output. A file's integers stand for `scale * (code - zero_point)`."""

    name: str
    shape: Shape
    dtype: str
    scale: float | None = None
    zero_point: int | None = None

    def __str__(self) -> str:
        grid = f", scale {self.scale:.6g}, zero point {self.zero_point}" if self.scale else ""
        return f"{self.name!r} {list(self.shape or ())} {self.dtype}{grid}"


@dataclasses.dataclass(frozen=True)
class Layer:
    """One operator. A layer that takes several has a row for each, under the same name."""

    name: str
    kernel: str
    weight_bits: int | None
    activation_bits: int | None  # None in float.
    shape: Shape  # Of its result.
    bytes: int  # Of the constants that it is the first to read.

    @property
    def width(self) -> str:
        bits = self.activation_bits
        if bits or self.weight_bits in (None, 32):
            return width_label(self.weight_bits, bits) if bits else "float"
        return f"W{self.weight_bits} float"


@dataclasses.dataclass(frozen=True, repr=False)
class Inspection:
    inputs: tuple[End, ...]
    outputs: tuple[End, ...]
    layers: tuple[Layer, ...]
    floats: tuple[FloatNode, ...]  # What stays float, and why.
    bytes: int
    is_estimate: bool  # Whether `bytes` is; a file's is exact.
    scheme: str = ""  # Such as "dynamic range", if the model is not meant to be full-integer.
    footprint: Footprint | None = None  # RAM and arithmetic, where the inputs' sizes are known.

    @property
    def arena_bytes(self) -> int | None:
        return self.footprint.arena_bytes if self.footprint else None

    @property
    def macs(self) -> int | None:
        return self.footprint.macs if self.footprint else None

    def __str__(self) -> str:
        rows = [
            (x.kernel, x.width, str(list(x.shape or ())), f"{x.bytes:,}" if x.bytes else "", x.name)
            for x in self.layers
        ]
        kind = f"{len(self.floats)} ops in float" if self.floats else "fully integer"
        kind = self.scheme or kind
        lines = [
            *(f"input  {end}" for end in self.inputs),
            *(f"output {end}" for end in self.outputs),
            "",
            table(("kernel", "width", "result", "bytes", "layer"), rows, numeric=(3,)),
            "",
            *(f"float: {line}" for line in float_lines(self.floats)),
            f"{len(rows)} ops, {'about ' * self.is_estimate}{self.bytes:,} bytes, {kind}",
            *(self.footprint.lines() if self.footprint else ()),
        ]
        return "\n".join(lines)

    __repr__ = __str__

    def to_json(self) -> str:
        figures = {"arena_bytes": self.arena_bytes, "macs": self.macs}
        return json.dumps(dataclasses.asdict(self) | figures, indent=2)


@collector.paused()
def inspect(
    model: Any,
    *,
    weight_bits: int = 8,
    activation_bits: int | str = 8,
    block_size: int | None = None,
    per_channel: bool = True,
    target: str = "litert",
    rules: Rules = (),
    **loading: Any,
) -> Inspection:
    """Lists what `prepare` would make of a model, or what its result or a `.tflite` file holds.

    The keywords are those of `prepare`; `loading` has `inputs`, `input_shapes`, `outputs`, `feeds`,
    `signature` and `custom_objects`. Calibration may still widen a few tensors to 16 bits.
    """
    sources.check_keywords("inspect", loading)
    settings = Settings(
        weight_bits,
        activation_bits,
        per_channel,
        target,
        read_rules(rules),
        True,
        block_size=block_size,
    )
    has_options = settings != Settings(allow_float=True) or any(loading.values())
    # With options, a float file is a source like any other.
    is_file = is_tflite(model) and (not has_options or DecodedFile(model).first_quantized())
    model = model if is_file else storage.load(model) or model
    if is_file or isinstance(model, QuantizedModel):
        if has_options:
            raise QuantizeError(
                "The model is quantized already, so its widths and ends cannot be chosen. Leave "
                "those options out, or give the float model."
            )
        if is_file:
            return _of_file(tflite.File(model))
        return _of_plan(model.plan, model.executor(), usual_shapes(model))
    program, lowered = lower_program(sources.load(model, training=False, **loading), settings)
    if settings.has_float_activations:
        plan, _, tuning = pipeline.without_data(program, lowered, settings)
    else:
        plan, tuning = Compilation(lowered, settings).run(pipeline.INSPECT).plan, ()
    values = {v.tensor: v.value for v in (*program.variables, *tuning)}
    any_bounds = np.tile([-1.0, 1.0], (len(plan.ranges), 1))  # Sizes do not depend on them.
    shapes = [[n or (None if i else 1) for i, n in enumerate(x.shape)] for x in program.inputs]
    return _of_plan(plan, Executor(program, plan, values, any_bounds), shapes)


def stored_operands(executor: Executor) -> dict[Expr, Any]:
    """Returns the operands that the file stores, but for those that come from a layer's shape."""
    program, lowered = executor.program, executor.lowered
    batch = [
        tf.zeros([n or (_OPEN_SIZE if i else 1) for i, n in enumerate(port.shape)], port.dtype)
        for port in program.inputs
    ]
    evaluate = executor.simulator(batch).evaluate
    made = {y.name for op in lowered.ops for y in op.outputs}
    operands = (x for op in lowered.ops for x in op.inputs if isinstance(x, Expr))
    return {x: evaluate(x) for x in operands if made.isdisjoint(x.tensors())}


class _Sizes:
    """Adds up a file's bytes, with each constant stored once."""

    def __init__(self, plan: Plan, constants: dict[Expr, Any]) -> None:
        self._target, self._constants = plan.settings.target, constants
        self._seen: set[Any] = set()
        self.tables = _FILE_BYTES + _TENSOR_BYTES * len(plan.inputs)

    def _is_new(self, key: Any) -> bool:
        count = len(self._seen)
        self._seen.add(key)
        return len(self._seen) > count

    def add(self, op: Op) -> int:
        """Returns the bytes of the op's constants, with their scales."""
        self.tables += _OPERATOR_BYTES + sum(_TENSOR_BYTES + len(y.name) for y in op.outputs)
        weights, size = KERNELS[op.kernel].weights, 256 * (op.kernel == "LOOKUP")
        for slot, operand in enumerate(op.inputs):
            if not isinstance(operand, Expr) or not self._is_new((operand, op.bits)):
                continue
            self.tables += _TENSOR_BYTES + len(op.layer)
            if (value := self._constants.get(operand)) is None:
                continue
            bits: float = op.bits if value.dtype == "float32" and op.kernel != "FLOAT" else 32
            if op.activations.mode != "static":
                bits = (
                    bits_per_weight(op, value.shape, self._target) if weights and slot == 1 else 32
                )
            elif weights and slot in (1, 2):
                is_packed = weights.is_packed(op, self._target)
                bits = op.bits * 4 if slot == 2 else 4 if is_packed else 8
                scales = value.shape[-1] if op.weights.per_channel else 1
                size += 4 * scales
                self.tables += 8 * scales * self._is_new(scales)  # Zero points are shared.
            size += math.ceil(math.prod(value.shape) * bits / 8)
        return size


def _bits(op: Op) -> int | None:
    if op.kernel == "FLOAT" or op.activations.mode == "float":
        return None
    if op.activations.mode == "dynamic":
        return op.bits
    return op.bits if any(t.is_real for t in (*op.tensors, *op.outputs)) else 32


def _of_plan(plan: Plan, executor: Executor, shapes: Sequence[Any]) -> Inspection:
    program, sizes = executor.program, _Sizes(plan, stored_operands(executor))
    layers = [
        Layer(
            op.layer,
            "+".join(filter(None, [KERNELS[op.kernel].written_as or op.kernel, op.activation])),
            op.weights.bits if KERNELS[op.kernel].weights else None,
            _bits(op),
            op.outputs[0].shape if op.outputs else (),
            sizes.add(op),
        )
        for op in plan.ops
        if KERNELS[op.kernel].written_as != ""
    ]
    inputs, outputs = (
        tuple(End(port.name, port.shape, port.dtype) for port in ports)
        for ports in (program.inputs, program.outputs)
    )
    size = sizes.tables + sum(layer.bytes for layer in layers)
    scheme, is_open = plan.settings.scheme, any(None in shape for shape in shapes)
    footprint = None if scheme or is_open or program.signatures else forecast(executor, shapes)
    return Inspection(inputs, outputs, (*layers,), plan.floats, size, True, scheme, footprint)


def _of_file(file: tflite.File) -> Inspection:
    def ends(tensors: Sequence[FileTensor]) -> tuple[End, ...]:
        grids = [(float(t.scale[0]), t.zero_point) if t.is_quantized else () for t in tensors]
        return tuple(
            End(file.names[t], file.open_shapes[t], t.dtype, *grid)
            for t, grid in zip(tensors, grids)
        )

    def name_of(op: Operator) -> str:
        return op.outputs[0].name.partition(";")[0] if op.outputs else ""

    floats, operators = dict.fromkeys(file.float_operators()), [*file.operators, *file.nested]
    stored = collections.Counter[Operator]()
    for tensor, reader in {x: op for op in reversed(operators) for x in op.inputs}.items():
        stored[reader] += 0 if tensor.data is None else tensor.data.size
    layers = []
    for op in operators:
        weights, tensors = tflite.weights_of(op), (*op.outputs, *op.inputs)
        bits = next((tflite.bits_of(t) for t in tensors if t.is_quantized), 32)
        layers.append(
            Layer(
                name_of(op),
                tflite.kernel_of(op),
                tflite.weight_bits(weights) if weights else None,
                None if op in floats else bits,
                op.outputs[0].shape if op.outputs else (),
                stored[op],
            )
        )
    reasons = (FloatNode(name_of(op), op.code, "the file gives it float tensors") for op in floats)
    listed = ends(file.inputs), ends(file.outputs), (*layers,), (*reasons,)
    return Inspection(*listed, len(file.content), False, footprint=footprint_of_file(file))
