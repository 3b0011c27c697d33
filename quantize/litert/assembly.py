"""Turns simulated steps into operators, with the very codes that the simulation computed with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from quantize.kernels import KERNELS
from quantize.kernels.expressions import Expr
from quantize.kernels.steps import Step, Tensor
from quantize.litert.operators import FileGraph, FileTensor, Operator, constant
from quantize.simulation.quantizers import Quantized
from quantize.simulation.simulator import Simulator

_EDGES = {"TO_FLOAT": "DEQUANTIZE", "FROM_FLOAT": "QUANTIZE"}


def assemble(simulator: Simulator) -> FileGraph:
    """Returns the file for a simulator that has run every step once, and kept its values.

    Each float island is one operator, "FLOAT", until `converter.splice` replaces it.
    """
    plan, assembler = simulator.plan, _Assembler(simulator)
    inputs = [assembler.activation(tensor) for tensor in plan.inputs]
    for step in plan.steps:
        assembler.add(step)
    outputs = [assembler.tensors[tensor.name] for tensor in plan.outputs]
    return FileGraph(assembler.operators, inputs, outputs, assembler.tensors)


class _Assembler:
    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self.operators: list[Operator] = []
        self.tensors: dict[str, FileTensor] = {}
        self._stored: dict[Any, FileTensor] = {}
        self._scales = simulator.grids.all.scale.numpy()
        self._zero_points = simulator.grids.all.zero_point.numpy()

    def activation(self, tensor: Tensor) -> FileTensor:
        shape = tuple(self.simulator.values[tensor.name].shape)
        made = FileTensor(tensor.name.removesuffix(":0"), shape, tf.as_dtype(tensor.dtype).name)
        if tensor.is_real:
            number = self.simulator.plan.range_numbers[tensor.name]
            made.dtype = f"int{self.simulator.plan.ranges[number].bits}"
            made.scale = self._scales[number : number + 1]
            made.zero_point = int(self._zero_points[number])
        elif tensor.dtype == "uint8":
            made.scale = np.ones(1, np.float32)  # The kernels take bytes for quantized values.
        self.tensors[tensor.name] = made
        return made

    def add(self, step: Step) -> None:
        if step.kernel in ("IDENTITY", "FAKE_QUANT"):
            self.tensors[step.outputs[0].name] = self.tensors[step.tensors[0].name]
            return
        inputs = [self._operand(step, slot) for slot in range(len(step.inputs))]
        outputs = [self.activation(tensor) for tensor in step.outputs]
        if step.kernel == "LOOKUP":
            self._look_up(step, *inputs, *outputs)
        elif step.kernel == "FLOAT":
            self.operators.append(Operator("FLOAT", inputs, outputs, {"step": step}))
        elif step.kernel in _EDGES:
            self.operators.append(Operator(_EDGES[step.kernel], inputs, outputs))
        elif step.kernel == "FROM_INTEGER":
            code = "QUANTIZE" if inputs[0].is_quantized else "CAST"
            self.operators.append(Operator(code, inputs, outputs))
        else:
            inputs = [inputs[i] for i in KERNELS[step.kernel].order or range(len(inputs))]
            attrs = dict(step.attrs)
            self.operators.append(Operator(step.kernel, inputs, outputs, attrs, step.activation))

    def _look_up(self, step: Step, x: FileTensor, y: FileTensor) -> None:
        levels = x.decode(np.arange(-128, 128))
        results = KERNELS[step.kernel].compute(tf.constant(levels), **step.attrs)
        table = y.like(f"{y.name}/table", shape=(256,), data=y.encode(results))
        codes, places = (
            FileTensor(f"{y.name}/{part}", x.shape, "int32") for part in ("codes", "places")
        )
        self.operators += [
            Operator("CAST", [x], [codes]),
            Operator("ADD", [codes, constant(f"{y.name}/offset", [128])], [places]),
            Operator("GATHER", [table, places], [y], {"axis": 0, "batch_dims": 0}),
        ]

    def _operand(self, step: Step, slot: int) -> FileTensor:
        operand = step.inputs[slot]
        if not isinstance(operand, Expr):
            return self.tensors[operand.name]
        quantized = self.simulator.constants(step).get(slot)
        if quantized is None:
            array = np.asarray(self.simulator.evaluate(operand))
            key: Any = (array.dtype.name, array.shape, array.tobytes())
            return self._stored.setdefault(
                key, constant(f"const{len(self._stored)}", array, key[0])
            )
        # Steps that share weights get the same object from the simulator.
        key = (id(quantized), step.kernel, step.bits)
        if key not in self._stored:
            self._stored[key] = self._quantized(step, slot, quantized)
        return self._stored[key]

    def _quantized(self, step: Step, slot: int, quantized: Quantized) -> FileTensor:
        values, scale = np.asarray(quantized.values), np.ravel(quantized.scale)
        weights, layer = KERNELS[step.kernel].weights, step.layer.rpartition("/")[0] or step.layer
        if weights is None:
            stored = FileTensor(f"{layer}/const", values.shape, f"int{step.bits}", scale)
            stored.zero_point = int(quantized.zero_point)
            stored.data = stored.encode(values)
            return stored
        if slot == 2:
            dtype = f"int{step.bits * 4}"
            codes = np.rint(values / scale.astype(np.float64)).astype(dtype)
            return FileTensor(f"{layer}/bias", codes.shape, dtype, scale, data=codes)
        codes = _transposed(np.rint(values / scale).astype(np.int8), weights.permutation)
        is_packed = weights.is_packed(step, self.simulator.plan.settings.target)
        axis = weights.channel_axis if step.per_channel else 0
        dtype = "int4" if is_packed else "int8"
        return FileTensor(f"{layer}/weights", codes.shape, dtype, scale, 0, axis, codes)


def _transposed(array: np.ndarray, permutation: Sequence[int]) -> np.ndarray:
    return np.ascontiguousarray(array.transpose(permutation))
