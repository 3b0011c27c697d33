"""Random graphs of file operators, and tflite-micro's three builds to run them on."""

import math
import pathlib
import subprocess
import tempfile
import unittest

import numpy as np

from quantize.litert import flatbuffer
from quantize.litert.operators import FileGraph, FileTensor, Operator, constant
from tests.runtimes import BINARIES, BUILDS

needs_builds = unittest.skipUnless(BINARIES.is_dir(), "needs the builds of tflite-micro")


def noise(tensors, seed=0):
    random = np.random.default_rng(seed)
    return [x.encode(random.normal(size=x.shape)) for x in tensors]


def on_builds(content, inputs, builds=BUILDS, runs=2):
    """Runs a file on each build. Returns the outputs' bytes, and the arena that each used."""
    outputs, arenas = [], []
    with tempfile.TemporaryDirectory() as folder:
        model, given, results = (pathlib.Path(folder, name) for name in ("model", "in", "out"))
        model.write_bytes(content)
        given.write_bytes(b"".join(x.tobytes() for x in inputs) * runs)
        for build in builds:
            command = [BINARIES / build, model, given, results]
            arenas.append(int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))
            outputs.append(results.read_bytes())
    return outputs, arenas


def run(graph):
    return on_builds(flatbuffer.encode(graph), noise(graph.inputs))


class Network:
    """Builds a graph on images whose activations all have one scale."""

    def __init__(self, shape, seed=0, dtype="int8"):
        self.random = np.random.default_rng(seed)
        scale = np.float32([8 / 2 ** np.iinfo(dtype).bits])
        self.input = FileTensor("x", shape, dtype, scale, -9 * (dtype == "int8"))
        self.operators = []

    def graph(self, *outputs):
        return FileGraph(self.operators, [self.input], list(dict.fromkeys(outputs)))

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def emit(self, code, inputs, shape, **attrs):
        y = self.input.like(f"t{len(self.operators)}", shape=tuple(map(int, shape)))
        self.operators.append(Operator(code, inputs, [y], attrs))
        return y

    def weights(self, shape, axis=0):
        channels = shape[axis]
        spread = self.random.uniform(0.7, 1.3, channels) / (math.prod(shape) / channels) ** 0.5
        scale, codes = np.float32(spread / 64), self.random.integers(-127, 128, shape, np.int8)
        wide = "int32" if self.input.dtype == "int8" else "int64"
        bias = self.random.integers(-500, 500, channels, wide)
        return [
            FileTensor("weights", shape, "int8", scale, 0, axis, codes),
            FileTensor("bias", (channels,), wide, scale * self.input.scale, data=bias),
        ]

    def filter(self, code, x, depth=None, size=(3, 3), stride=1, padding="SAME", dilation=1):
        spans = (np.array(size) - 1) * dilation + 1 if padding == "VALID" else 1
        shape = (1, *(np.array(x.shape[1:3]) - spans) // stride + 1, depth or x.shape[3])
        attrs = {"padding": padding, "stride_h": stride, "stride_w": stride}
        if "POOL" in code:
            return self.emit(code, [x], shape, filter_height=size[0], filter_width=size[1], **attrs)
        attrs |= {"dilation_h_factor": dilation, "dilation_w_factor": dilation}
        if code == "CONV_2D":
            weights = self.weights((shape[3], *size, x.shape[3]))
            return self.emit(code, [x, *weights], shape, groups=1, **attrs)
        weights = self.weights((1, *size, shape[3]), axis=3)
        return self.emit(code, [x, *weights], shape, depth_multiplier=1, **attrs)

    def convolve(self, x, depth, **options):
        return self.filter("CONV_2D", x, depth, **options)

    def _any_filter(self, x):
        code = self.pick("CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D")
        stride, size = self.pick(1, 1, 2, 3), (self.pick(1, 2, 3, 5), self.pick(1, 3, 4))
        dilation = self.pick(1, 1, 2) if stride == 1 and "CONV" in code else 1
        padding = self.pick("SAME", "VALID") if min(x.shape[1:3]) > 10 else "SAME"
        depth = self.pick(3, 16, 24) if code == "CONV_2D" else None
        return self.filter(code, x, depth, size, stride, padding, dilation)

    def _enlarge(self, x):
        _, height, width, depth = x.shape
        kind = self.pick("RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR", "TRANSPOSE_CONV", "blocks")
        if height * width > 900:
            return self.filter("MAX_POOL_2D", x, size=(2, 2), stride=2)
        if kind == "TRANSPOSE_CONV":
            size, padding = self.pick((2, "SAME"), (3, "SAME"), (3, "VALID"), (4, "VALID"))
            extra = (size - 2) * (padding == "VALID")
            shape = (1, 2 * height + extra, 2 * width + extra, 8)
            weights, bias = self.weights((8, size, size, depth))
            inputs = [constant("shape", shape), weights, x, bias]
            return self.emit(kind, inputs, shape, padding=padding, stride_h=2, stride_w=2)
        if kind == "blocks" and x.dtype == "int8":
            shape = (1, 2 * height, 2 * width, 4)
            return self.emit("DEPTH_TO_SPACE", [self.convolve(x, 16)], shape, block_size=2)
        code = kind if kind != "blocks" and x.dtype == "int8" else "RESIZE_NEAREST_NEIGHBOR"
        factor, is_centred = self.pick(2, 2, 3, 4), self.pick(True, False)
        shape = (1, factor * height, factor * width, depth)
        inputs = [x, constant("size", shape[1:3])]
        return self.emit(code, inputs, shape, align_corners=False, half_pixel_centers=is_centred)

    def _branch(self, x):
        other = self.convolve(self.filter("DEPTHWISE_CONV_2D", x), x.shape[3], size=(1, 1))
        code = self.pick("ADD", "SUB", "MUL", "MAXIMUM", "SQUARED_DIFFERENCE", "CONCATENATION")
        if code == "CONCATENATION":
            return self.emit(code, [x, other], (*x.shape[:3], 2 * x.shape[3]), axis=3)
        return self.emit(code, list(self.pick((x, other), (other, x))), x.shape)

    def _rearrange(self, x):
        _, height, width, depth = x.shape
        kind = self.pick("PAD", "RESHAPE", "TRANSPOSE", "SLICE", "shift", "gate", "LEAKY_RELU")
        if kind == "PAD":
            paddings = np.pad(self.random.integers(0, 6, (2, 2)), ((1, 1), (0, 0)))
            return self.emit(kind, [x, constant("paddings", paddings)], x.shape + paddings.sum(1))
        if kind == "RESHAPE":
            flat = self.emit(kind, [x, constant("shape", x.shape[1:])], x.shape[1:])
            flat = self.emit("ADD", [flat, flat], flat.shape)
            return self.emit(kind, [flat, constant("shape", x.shape)], x.shape)
        if kind == "TRANSPOSE":
            return self.emit(kind, [x, constant("order", [0, 2, 1, 3])], (1, width, height, depth))
        if kind == "SLICE" and depth > 1:
            return self.slice(x, (0, 0, 0, 1), (1, height, width, depth - 1))
        if kind == "shift" and height > 2:
            shape = (1, height - 1, width, depth)
            return self.emit("SUB", [self.slice(x, (0, i, 0, 0), shape) for i in (1, 0)], shape)
        if kind == "gate":
            means = self.emit(
                "MEAN", [x, constant("axes", [1, 2])], (1, 1, 1, depth), keep_dims=True
            )
            return self.emit("ADD", [means, x], x.shape)
        return self.emit("LEAKY_RELU", [x], x.shape, alpha=0.3)

    def slice(self, x, begin, shape):
        return self.emit("SLICE", [x, constant("begin", begin), constant("size", shape)], shape)


def random_graph(seed):
    """Returns a few random layers, with one inner tensor as a second output."""
    random = np.random.default_rng(seed)
    shape = (1, *random.integers(9, 33, 2).tolist(), int(random.choice([1, 3, 16])))
    net = Network(shape, seed, "int8" if seed % 4 else "int16")
    tensors = [net.input]
    for _ in range(random.integers(2, 7)):
        layer = net.pick(
            net._any_filter, net._any_filter, net._enlarge, net._branch, net._rearrange
        )
        tensors.append(layer(tensors[-1]))
    return net.graph(tensors[-1], net.pick(*tensors[1:]))
