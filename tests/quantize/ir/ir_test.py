"""The builder, the matcher and the verifier, and the direction of the package's imports."""

import ast
import dataclasses
import graphlib
import pathlib

import tensorflow as tf

from quantize.ir import verifier
from quantize.ir.builder import Declined, OpBuilder, Rewrite
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import QuantSpec, Tensor
from quantize.ir.patterns import Pattern

ROOT = pathlib.Path(__file__).parents[3]
X = Tensor("x", (None, 4))
SWISH = Pattern("MUL", "x", Pattern("LOGISTIC", "x", name="gate"))


def swish():
    b = OpBuilder("t", QuantSpec(), ("layer",))
    y = b.emit("MUL", b.emit("LOGISTIC", X), X)
    return LoweredGraph(tuple(b.ops), (X,), (y,))


class IrTest(tf.test.TestCase):
    def test_a_match_is_replaced(self):
        graph = swish()
        match, b = SWISH.match(graph, graph.ops[1]), Rewrite(graph.ops[1], "test")
        b.emit("HARD_SWISH", match.operands["x"])
        graph = graph.replaced(match.replaced_by(b.finished()))
        self.assertEqual([op.kernel for op in graph.readers[X]], ["HARD_SWISH"])
        self.assertEmpty(list(verifier.faults(graph)))

    def test_a_name_stands_for_one_operand(self):
        graph = swish()
        other = graph.ops[1].renamed({X: Tensor("other", X.shape)})
        self.assertIsNone(SWISH.match(graph, other))

    def test_a_match_whose_inner_result_is_needed_declines(self):
        graph = swish()
        graph = dataclasses.replace(graph, outputs=(*graph.outputs, *graph.ops[0].outputs))
        with self.assertRaisesRegex(Declined, "outside the pattern"):
            SWISH.match(graph, graph.ops[1])

    def test_the_verifier_names_faults(self):
        gate, product = (graph := swish()).ops
        for ops, fault in (
            ((product, gate), "before any op makes it"),
            ((gate, gate, product), "a second time"),
            ((gate,), "no op makes the output"),
            ((gate.replace(activation="RELU"), product), "fused activation"),
        ):
            self.assertRegex(next(verifier.faults(dataclasses.replace(graph, ops=ops))), fault)

    def test_imports_have_no_cycle(self):
        files = [
            f
            for package in ("quantize", "graph_transforms")
            for f in (ROOT / package).rglob("*.py")
        ]
        names = {
            ".".join(f.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): f
            for f in files
        }

        def imported(file):
            for node in ast.parse(file.read_text("utf-8")).body:
                for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                    whole = f"{node.module}.{alias.name}"
                    yield whole if whole in names else node.module

        graph = {name: set(imported(file)) & names.keys() for name, file in names.items()}
        self.assertLen(list(graphlib.TopologicalSorter(graph).static_order()), len(names))
