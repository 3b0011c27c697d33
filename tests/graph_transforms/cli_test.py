"""The three commands, and the files that they read and write."""

import contextlib
import errno
import io
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
from unittest import mock

import tensorflow as tf
from absl.testing import parameterized

import graph_transforms as gt
from graph_transforms import cli, files, registry
from tests.graph_transforms import support
from tests.graph_transforms.support import batch_norm, build, conv, ops, run, v1, weights

ROOT = pathlib.Path(__file__).resolve().parents[2]


def call(command, *arguments, **flags):
    argv = [command, *map(str, arguments), *(f"--{key}={value}" for key, value in flags.items())]
    output = io.StringIO()
    quiet = mock.patch.object(cli.commands, "import_tensorflow_quietly")
    with quiet, contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        return getattr(cli, command)(argv), output.getvalue()


def python(code, *arguments, **environment):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TF_")} | environment
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


class CliTest(support.TransformTest, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(tempfile.mkdtemp(" modèle"))
        self.addCleanup(shutil.rmtree, self.folder)
        self.source, self.target = self.folder / "in.pb", self.folder / "out.pb"
        self.graph_def = build(lambda x: tf.nn.relu(batch_norm(conv(x, name="c")), name="y"))
        gt.write_graph(self.source, self.graph_def)

    def transform(self, **flags):
        usual = {
            "in_graph": self.source,
            "out_graph": self.target,
            "transforms": "optimize_for_inference",
        }
        return call("transform_graph", **usual | flags)

    def test_process_is_quiet_and_gives_the_same_bytes(self):
        self.transform(outputs="y")
        other = self.folder / "other.pb"
        code = "import sys; from graph_transforms import cli; sys.exit(cli.transform_graph())"
        flags = f"--in_graph={self.source}", f"--out_graph={other}", "--outputs=y"
        done = python(code, *flags, "--transforms=optimize_for_inference", PYTHONHASHSEED="7")
        self.assertEqual((done.returncode, done.stderr), (0, f"Wrote {other}: 6 nodes, from 9\n"))
        self.assertEqual(other.read_bytes(), self.target.read_bytes())

    def test_help_and_usage_errors_do_not_import_tensorflow(self):
        done = python(
            "import sys; from graph_transforms import cli\n"
            "commands = cli.transform_graph, cli.summarize_graph, cli.compare_graphs\n"
            "print([c(['c', *a]) for c in commands for a in (['--help'], [], ['--what'])],"
            " 'tensorflow' in sys.modules)"
        )
        self.assertEndsWith(done.stdout, "[0, 2, 2, 0, 2, 2, 0, 2, 2] False\n")

    def test_text_with_other_line_ends_equals_binary(self):
        self.transform(transforms="sort_by_execution_order", output_as_text="true")
        self.target.write_bytes(b"\xef\xbb\xbf" + self.target.read_bytes().replace(b"\n", b"\r\n"))
        self.assertEqual(
            call("compare_graphs", self.source, self.target), (0, "Graphs are equal.\n")
        )

    def test_explanations_drawings_and_differences(self):
        _, text = self.transform(outputs="y", explain="true", dump_graphviz=self.folder / "dot")
        self.assertIn("fold_into_preceding rewrote c", text)
        drawings = [(self.folder / "dot" / f"{n}.dot").read_text() for n in ("before", "after")]
        self.assertEqual(["BiasAdd" in drawing for drawing in drawings], [False, True])
        status, text = call("compare_graphs", self.source, self.target)
        self.assertEqual(status, 1)
        self.assertIn("op: 'FusedBatchNormV3' against 'BiasAdd'", text)

    def test_names_stay_text_in_a_drawing(self):
        dot = gt.to_dot(v1.GraphDef(node=[{"name": 'a"];\n\\N&', "op": "Mine"}]))
        self.assertIn(r'n0 [label="a\"]; \\N&amp;\nMine"];', dot)

    def test_plugin_from_the_manual(self):
        manual = (ROOT / "docs" / "graph-transforms.md").read_text()
        (self.folder / "mine.py").write_text(manual.split("# mine.py")[1].split("```")[0])
        self.addCleanup(registry.TRANSFORMS.pop, "use_relu6")
        gt.write_graph(self.source, build(lambda x: tf.minimum(6.0, tf.nn.relu(x), name="y")))
        self.transform(plugins=self.folder / "mine.py", transforms="use_relu6")
        self.assertEqual(ops(gt.read_graph(self.target)), {"Placeholder": 1, "Relu6": 1})
        self.assertEmpty([name for name in registry.TRANSFORMS if name not in manual])
        self.assertIn(
            "remove_nodes(op*, max_inputs)", call("transform_graph", "--list_transforms")[1]
        )

    def test_summary(self):
        _, text = call("summarize_graph", in_graph=self.source, print_structure="true")
        self.assertIn("Found 1 possible inputs: (name=x, type=float(1), shape=[2,6,6,3])", text)
        self.assertIn("Found 1 possible outputs: (name=y, op=Relu)", text)
        self.assertIn("Found 124 (124) const parameters", text)
        self.assertIn("c (Conv2D): [x, c/filter]", text)

    @parameterized.parameters(b"", b"\x89PNG\r\n\x1a\n", b"node { name: ", None)
    def test_bad_file_is_named_and_the_old_output_stays(self, data):
        self.source.write_bytes(self.source.read_bytes()[:99] if data is None else data)
        self.target.write_bytes(b"earlier")
        status, text = self.transform(outputs="y")
        self.assertEqual((status, self.target.read_bytes()), (255, b"earlier"))
        self.assertIn(f"{self.source} is not a GraphDef", text)

    def test_bad_paths(self):
        self.assertIn("is an input", self.transform(out_graph=self.source)[1])
        self.assertIn("does not exist", self.transform(in_graph=self.folder / "none.pb")[1])
        self.assertIn("folder that exists", self.transform(out_graph=self.folder / "a" / "b")[1])
        os.truncate(self.source, 2**31)
        self.assertIn("2 GB", self.transform()[1])

    def test_no_part_of_a_checkpoint_is_the_output(self):
        parts = [self.folder / f"m.{end}" for end in ("meta", "index", "data-00000-of-00001")]
        for path in (*parts, self.folder / "checkpoint"):
            path.touch()
        for source in (self.folder, self.folder / "checkpoint", self.folder / "m", *parts):
            for part in parts:
                self.assertIn("is an input", self.transform(in_graph=source, out_graph=part)[1])

    @parameterized.parameters(
        ({"tensor_content": b"abcd", "tensor_shape": {"dim": [{"size": 3}]}}, "reshape"),
        ({"float_val": [1], "tensor_shape": {"dim": [{"size": 10**12}]}}, "2 GB"),
        ({"dtype": 0}, "DType"),
    )
    def test_a_damaged_constant_is_named(self, fields, cause):
        attrs = {"dtype": {"type": 1}, "value": {"tensor": {"dtype": 1, **fields}}}
        gt.write_graph(self.source, v1.GraphDef(node=[{"name": "w", "op": "Const", "attr": attrs}]))
        status, text = self.transform(transforms="quantize_weights(minimum_size=1)")
        self.assertEqual(status, 255)
        self.assertRegex(text, f"in.pb: .*Node 'w', 'value': .*{cause}")

    def test_a_repeated_node_is_a_difference(self):
        self.graph_def.node.append(self.graph_def.node[0])
        gt.write_graph(self.target, self.graph_def)
        self.assertEqual(call("compare_graphs", self.source, self.target)[0], 1)

    @parameterized.parameters(OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt())
    def test_failed_write_leaves_the_old_file(self, failure):
        before = self.source.read_bytes()
        with mock.patch("os.fsync", side_effect=failure), self.assertRaises(type(failure)):
            files.write_atomically(self.source, b"new")
        self.assertEqual((os.listdir(self.folder), self.source.read_bytes()), (["in.pb"], before))

    def test_saved_model_with_variables_in_a_loop(self):
        module = tf.Module()
        module.w = tf.Variable(weights(3, 3))

        def function(x):
            return tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y @ module.w), [0, x])[1]

        module.f = tf.function(function, [tf.TensorSpec((None, 3), name="x")], autograph=False)
        tf.saved_model.save(module, self.folder / "saved")
        self.assertIn("9 (9) variable", call("summarize_graph", in_graph=self.folder / "saved")[1])
        status, text = self.transform(in_graph=self.folder / "saved" / "saved_model.pb")
        self.assertEqual(status, 0, text)
        x = weights(2, 3)
        (y,) = run(
            gt.read_graph(self.target), {"serving_default_x": x}, ["StatefulPartitionedCall"]
        )
        self.assertAllClose(y, module.f(x))

    @parameterized.parameters(True, False)
    def test_checkpoint(self, use_resource):
        with tf.Graph().as_default(), v1.Session() as session:
            w = v1.Variable(2.0, name="w", use_resource=use_resource)
            tf.multiply(v1.placeholder(tf.float32, name="x"), w, name="y")
            step = tf.identity(v1.assign_add(w, 1.0), name="step")
            session.run(w.initializer)
            saver = v1.train.Saver()
            first = saver.save(session, str(self.folder / "a"))
            session.run(step)
            saver.save(session, str(self.folder / "b"))
        for path, expected in ((first, 6), (f"{first}.meta", 6), (f"{self.folder}/", 9)):
            self.assertEqual(self.transform(in_graph=path, outputs="y")[0], 0)
            self.assertEqual(run(gt.read_graph(self.target), {"x": 3})[0], expected)
        self.assertIn("Give --outputs", self.transform(in_graph=first)[1])
        self.assertIn("changes it", self.transform(in_graph=first, outputs="step")[1])
        self.assertIn("'w' has another value", call("compare_graphs", first, self.folder / "b")[1])
