"""Tiles, orders and plans graphs, and runs them on tflite-micro with each vendor's kernels."""

import dataclasses
import itertools

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from tflite_micro.python.tflite_micro import runtime

import quantize
from quantize.litert import flatbuffer
from quantize.litert.operators import constant
from quantize.memory import fitting, ordering, placement, tiling, work
from quantize.memory.aliasing import Aliasing
from quantize.memory.arena import OFFLINE_PLAN, Arena
from quantize.memory.kernel_sets import KernelSet
from tests.quantize.memory.support import Network, needs_builds, random_graph, run
from tests.runtimes import BUILDS


def tilings(graph, random):
    """Yields the graph with a random stage tiled: along each axis, and in two dimensions."""
    ops = graph.operators
    for axis, columns in ((1, 1), (2, 1), (3, 1), (1, 2)):
        stop = int(random.choice([len(ops), random.integers(1, len(ops) + 1)]))
        if len(ops[stop - 1].outputs[0].shape) < 4:
            continue
        count = min(len(list(tiling.cuts(ops[:stop], a))) for a in {axis, max(axis, columns)})
        stage = ops[stop - count : stop]
        if stage and (columns == 1 or tiling.takes_columns(stage, columns)):
            results = [*graph.outputs, *(x for op in ops[stop:] for x in op.inputs)]
            tiled = tiling.tiled(stage, results, axis, int(random.integers(2, 14)), columns)
            yield dataclasses.replace(graph, operators=ops[: stop - count] + tiled + ops[stop:])


def funnel():
    net = Network((1, 64, 64, 1))
    x = net.input
    for depth in (24, 32):
        x = net.filter("MAX_POOL_2D", net.convolve(x, depth), size=(2, 2), stride=2)
    return net.graph(x)


@needs_builds
class RandomGraphTest(tf.test.TestCase, parameterized.TestCase):
    def check(self, seed):
        graph = random_graph(seed)
        expected, used = run(graph)
        self.assert_covers(graph, used)
        for tiled in (graph, *tilings(graph, np.random.default_rng(seed))):
            planned, _ = placement.with_plan(ordering.reordered(tiled) if seed % 2 else tiled, 0)
            outputs, used = run(planned)
            self.assertTrue(outputs == expected, f"seed {seed}")
            self.assert_covers(planned, used)

    def assert_covers(self, graph, used):
        arena = Arena(graph)
        for build, size in zip(BUILDS, used):
            self.assertGreaterEqual(arena.bytes_for(KernelSet(build)), size)
            # In a small arena the records of start-up count, and the builds do not report those.
            if Aliasing(graph).live_bytes().max() > 150 * len(graph.tensors):
                self.assertLessEqual(arena.bytes_for(KernelSet(build)), 1.02 * size + 512)

    def test_outputs_are_unchanged_and_the_arena_is_known(self):
        for seed in range(10):
            self.check(seed)

    @pytest.mark.slow
    def test_many_more(self):
        for seed in range(10, 70):
            self.check(seed)


class FitTest(tf.test.TestCase, parameterized.TestCase):
    def test_branches_finish_one_at_a_time(self):
        net = Network((1, 16, 16, 1))
        wide = [net.convolve(net.input, 64) for _ in range(4)]
        narrow = [net.convolve(x, 1) for x in wide]
        graph = net.graph(net.emit("CONCATENATION", narrow, (1, 16, 16, 4), axis=3))
        fitted = fitting.fit(graph)
        self.assertLess(fitted.arena_bytes, Arena(graph).bytes - 2.9 * 16 * 16 * 64)
        self.assertLen(fitted.graph.operators, len(graph.operators))

    def test_elementwise_ops_work_in_place_unless_their_operand_is_needed(self):
        net = Network((1, 32, 32, 16))
        y = net.emit("LEAKY_RELU", [net.input], net.input.shape, alpha=0.1)
        y = net.emit("MUL", [y, y], y.shape)
        self.assertEqual(Aliasing(net.graph(y)).live_bytes().max(), 32 * 32 * 16)
        y = net.emit("ADD", [y, net.input], y.shape)
        self.assertEqual(Aliasing(net.graph(y)).live_bytes().max(), 2 * 32 * 32 * 16)

    @parameterized.parameters((1, 1, 600), (16, 16, 8))
    def test_the_runtime_starts_in_the_arena_even_if_that_takes_more_than_running(self, *shape):
        net = Network((1, *shape[:2], 4))
        graph = net.graph(net.convolve(net.convolve(net.input, 4), shape[2], size=(1, 1)))
        content, size = flatbuffer.encode(graph), Arena(graph).bytes
        runtime.Interpreter.from_bytes(content, arena_size=size).invoke()

    def test_needless_records_are_left_out(self):
        net = Network((1, 1, 1, 8))
        x = net.input
        for shape in ((1, 8), (1, 2, 4), (1, 8), (1, 2, 4), (1, 8)):
            x = net.emit("TANH", [x], x.shape)
            x = net.emit("RESHAPE", [x, constant("shape", shape)], shape)
        dense = net.emit("FULLY_CONNECTED", [x, *net.weights((3, 8))], (1, 3), keep_num_dims=False)
        graph = fitting.fit(net.graph(dense)).graph
        self.assertEqual([op.code for op in graph.operators[-2:]], ["TANH", "FULLY_CONNECTED"])
        self.assertLen([x for x in graph.tensors if x.name == "shape"], 2)

    def test_a_plan_that_saves_nothing_is_left_out(self):
        net = Network((1, 32, 32, 4))
        graph = net.graph(net.convolve(net.input, 8))
        self.assertNotIn(OFFLINE_PLAN, fitting.fit(graph).graph.metadata)

    def test_tighter_budgets_cost_more_work_and_the_least_found_is_met(self):
        graph = funnel()
        whole = fitting.fit(graph)
        self.assertEmpty(fitting.fit(graph, whole.arena_bytes).stages)
        with self.assertRaisesRegex(quantize.ExportError, "cannot fit an arena of 5,000") as error:
            fitting.fit(graph, 5000)
        least = int(str(error.exception).partition("max_arena=")[2].split()[0])
        self.assertLess(least, 0.4 * whole.arena_bytes)
        budgets = [whole.arena_bytes - 1, whole.arena_bytes // 2, least]
        fits = [fitting.fit(graph, budget) for budget in budgets]
        self.assertTrue(all(f.arena_bytes <= budget for f, budget in zip(fits, budgets)))
        works = [work.total_work(f.graph.operators) for f in (whole, *fits)]
        self.assertTrue(all(a <= b for a, b in itertools.pairwise(works)), works)

    def test_strips_compute_no_row_twice(self):
        net = Network((1, 40, 12, 8))
        graph = net.graph(net.convolve(net.convolve(net.convolve(net.input, 8), 8, stride=2), 8))
        tiled = tiling.tiled(graph.operators, graph.outputs, axis=1, parts=7)
        self.assertEqual(work.total_macs(tiled), (40 * 12 + 2 * 20 * 6) * 8 * 9 * 8)

    @parameterized.parameters(0, -5, True, 1e5, "most", "64KB")
    def test_bad_budgets(self, budget):
        with self.assertRaisesRegex(quantize.ExportError, "whole number of bytes, or 'least'"):
            fitting.check_budget(budget, has_signatures=False)
