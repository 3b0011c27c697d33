"""Turns simulated ops into operators, with the very codes that the simulation computed with."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from quantize.ir.expressions import Expr
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS
from quantize.litert import lookups, stored_weights
from quantize.litert.operators import FileGraph, FileTensor, Operator, constant
from quantize.simulation.quantizers import Quantized
from quantize.simulation.simulator import Simulator
from quantize.targets import TARGETS


def assemble(simulator: Simulator) -> FileGraph:
    """Returns the file for a simulator that has run every op once, and kept its values.

    Each float island is one operator, "FLOAT", until `converter.splice` replaces it.
    """
    plan, assembler = simulator.plan, _Assembler(simulator)
    inputs = [assembler.activation(tensor) for tensor in plan.inputs]
    for op in plan.ops:
        assembler.add(op)
    outputs = [assembler.tensors[tensor.name] for tensor in plan.outputs]
    return FileGraph(assembler.operators, inputs, outputs, assembler.tensors)


class _Assembler:
    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self._target = TARGETS[simulator.plan.settings.target]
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

    def add(self, op: Op) -> None:
        if KERNELS[op.kernel].written_as == "":
            self.tensors[op.outputs[0].name] = self.tensors[op.tensors[0].name]
            return
        if op.kernel == "RESHAPE" and not op.tensors:  # A constant output, or an initial state.
            stored = self.activation(op.outputs[0])
            stored.data = stored.encode(self.simulator.values[op.outputs[0].name].numpy())
            return
        inputs = [self._operand(op, slot) for slot in range(len(op.inputs))]
        outputs = [self.activation(tensor) for tensor in op.outputs]
        if op.kernel == "LOOKUP":
            self._look_up(op, *inputs, *outputs)
        elif op.kernel == "FLOAT":
            self.operators.append(Operator("FLOAT", inputs, outputs, {"island": op}))
        elif builtin := KERNELS[op.kernel].written_as:
            self.operators.append(Operator(builtin, inputs, outputs))
        elif op.kernel == "EMBEDDING_LOOKUP" and outputs[0].is_quantized:
            self.operators += lookups.integer_lookup(*inputs, *outputs)
        elif op.kernel == "EMBEDDING_LOOKUP" and inputs[1].dtype == "float16":
            rows = outputs[0].like(f"{outputs[0].name}/float16", dtype="float16")
            self.operators += [
                Operator(op.kernel, inputs, [rows]),
                Operator("DEQUANTIZE", [rows], outputs),
            ]
        elif op.kernel == "FROM_INTEGER":
            code = "QUANTIZE" if inputs[0].is_quantized else "CAST"
            self.operators.append(Operator(code, inputs, outputs))
        else:
            attrs = dict(op.attrs)
            if op.activations.mode == "dynamic":
                attrs["asymmetric_quantize_inputs"] = True
            if op.kernel == "FULLY_CONNECTED" and self._target.has_xnnpack and op.bits != 16:
                inputs[:2] = self._in_whole_bytes(*inputs[:2])
            inputs = [inputs[i] for i in KERNELS[op.kernel].order or range(len(inputs))]
            self.operators.append(Operator(op.kernel, inputs, outputs, attrs, op.activation))

    def _in_whole_bytes(self, x: FileTensor, weights: FileTensor) -> list[FileTensor]:
        if not (count := stored_weights.missing_inputs(weights)):
            return [x, weights]
        amounts = [(0, 0)] * (len(x.shape) - 1) + [(0, count)]
        wider = x.like(f"{x.name}/padded", shape=(*x.shape[:-1], x.shape[-1] + count), data=None)
        self.operators.append(Operator("PAD", [x, constant("padding", amounts)], [wider]))
        return [wider, stored_weights.padded(weights)]

    def _look_up(self, op: Op, x: FileTensor, y: FileTensor) -> None:
        levels = x.decode(np.arange(-128, 128))
        results = KERNELS[op.kernel].compute(tf.constant(levels), **op.attrs)
        table = y.like(f"{y.name}/table", shape=(256,), data=y.encode(results))
        codes, places = (
            FileTensor(f"{y.name}/{part}", x.shape, "int32") for part in ("codes", "places")
        )
        self.operators += [
            Operator("CAST", [x], [codes]),
            Operator("ADD", [codes, constant(f"{y.name}/offset", [128])], [places]),
            Operator("GATHER", [table, places], [y], {"axis": 0, "batch_dims": 0}),
        ]

    def _operand(self, op: Op, slot: int) -> FileTensor:
        operand = op.inputs[slot]
        if not isinstance(operand, Expr):
            return self.tensors[operand.name]
        quantized = self.simulator.constants(op).get(slot)
        if quantized is None:
            array = np.asarray(self.simulator.evaluate(operand))
            key: Any = (array.dtype.name, array.shape, array.tobytes())
            return self._stored.setdefault(
                key, constant(f"const{len(self._stored)}", array, key[0])
            )
        # Ops that share weights get the same object from the simulator.
        key = (id(quantized), op.kernel if quantized.values.shape.rank != 2 else "", op.bits == 16)
        if key not in self._stored:
            self._stored[key] = self._quantized(op, slot, quantized)
        stored = self._stored[key]
        reads_floats = op.activations.mode == "float" and op.kernel != "EMBEDDING_LOOKUP"
        if not reads_floats or stored.dtype == "float32":
            return stored
        if stored not in self._stored:
            self.operators.append(stored_weights.dequantizing(stored))
            (self._stored[stored],) = self.operators[-1].outputs
        return self._stored[stored]

    def _quantized(self, op: Op, slot: int, quantized: Quantized) -> FileTensor:
        weights, layer = KERNELS[op.kernel].weights, op.layer.rpartition("/")[0] or op.layer
        if weights and slot == 1:
            return stored_weights.stored(op, quantized, f"{layer}/weights", self._target.name)
        if quantized.scale is None:
            name, bits = ("bias", 32) if weights else ("const", op.weights.bits)
            return constant(f"{layer}/{name}", quantized.values, f"float{bits}")
        values, scale = np.asarray(quantized.values), np.ravel(quantized.scale)
        if weights is None:
            stored = FileTensor(f"{layer}/const", values.shape, f"int{op.bits}", scale)
            stored.zero_point = int(quantized.zero_point)
            stored.data = stored.encode(values)
            return stored
        dtype = f"int{op.bits * 4}"
        codes = np.rint(values / scale.astype(np.float64)).astype(dtype)
        return FileTensor(f"{layer}/bias", codes.shape, dtype, scale, data=codes)
