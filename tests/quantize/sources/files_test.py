"""Files give Programs that compute what TensorFlow does, or a message that names the cause."""

import json
import pathlib
import shutil
import sys
import tempfile
import zipfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from absl.testing import parameterized
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from quantize.errors import ModelError
from quantize.sources import load
from tests.quantize.sources_helpers import normal, ops, randomize, run, spec

v1 = tf.compat.v1
MODELS = pathlib.Path(__file__).parents[4] / "shared" / "models"


def small_model(k, *extra):
    layers = [k.layers.Dense(4), k.layers.BatchNormalization(), k.layers.Dropout(0.5), *extra]
    return randomize(k.Sequential([k.Input((3,), name="x"), *layers]))


def frozen(function, *shape):
    with tf.Graph().as_default() as graph:
        tf.identity(function(v1.placeholder(tf.float32, shape, "x")), "y")
    return graph.as_graph_def()


def doubled(x):
    return x * 2


class Case(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = (
            pathlib.Path(self.enter_context(tempfile.TemporaryDirectory())) / "mes modèles"
        )
        self.folder.mkdir()


class KerasFileTest(Case):
    @parameterized.product(k=(keras, tf_keras), name=("m.keras", "m.h5"))
    def test_round_trip(self, k, name):
        model, path = small_model(k), self.folder / name
        model.save(str(path))
        program = load(path)
        self.assertAllClose(run(program, [normal(2, 3)])[0], model(normal(2, 3)), atol=1e-5)
        self.assertLen(program.training.detours, 1)
        path.write_bytes(path.read_bytes()[:2000])
        with self.assertRaisesRegex(ModelError, f"{name} is truncated"):
            load(path)

    @parameterized.parameters(
        (tf_keras, "m.h5", "m.keras"),
        (tf_keras, "m.h5", "m.model"),
        (keras, "m.keras", "m.keras.zip"),
        (keras, "m.keras", "download"),
        (keras, "m.keras", "m.h5"),
    )
    def test_content_decides_the_format(self, k, saved, renamed):
        model = small_model(k)
        model.save(str(self.folder / saved))
        program = load((self.folder / saved).rename(self.folder / renamed))
        self.assertAllClose(run(program, [normal(2, 3)])[0], model(normal(2, 3)), atol=1e-5)

    def test_unzipped_folder(self):
        model = small_model(keras)
        keras.saving.save_model(model, self.folder, zipped=False)
        self.assertAllClose(run(load(self.folder), [normal(2, 3)])[0], model(normal(2, 3)))
        with_code = small_model(keras, keras.layers.Lambda(lambda x: x * 2))
        keras.saving.save_model(with_code, self.folder / "code", zipped=False)
        with self.assertRaisesRegex(ModelError, "Lambda.*never run"):
            load(self.folder / "code")

    def test_a_model_inside_a_folder_or_an_archive_is_pointed_to(self):
        small_model(keras).export(str(self.folder / "1"), verbose=False)
        with self.assertRaisesRegex(ModelError, "such as .*modèles/1"):
            load(self.folder)
        with self.assertRaisesRegex(ModelError, "Unpack it"):
            load(shutil.make_archive(self.folder / "m", "zip", self.folder / "1"))

    def test_cut_at_a_keras_tensor(self):
        model = small_model(keras)
        first, x = model.layers[0], normal(2, 3)
        self.assertAllClose(run(load(model, outputs=first.output), [x])[0], first(x))

    @parameterized.product(k=(keras, tf_keras), name=("m.keras", "m.h5"))
    def test_lambdas_never_run(self, k, name):
        small_model(k, k.layers.Lambda(lambda x: x * 2)).save(str(self.folder / name))
        with self.assertRaisesRegex(ModelError, "Lambda.*never run"):
            load(self.folder / name)

    @parameterized.parameters(
        (keras, keras.ops, "m.keras"), (tf_keras, tf, "m.h5"), (tf_keras, tf, "m.keras")
    )
    def test_ops_between_layers_and_layers_of_the_user(self, k, library, name):
        class Twice(k.layers.Layer):
            def call(self, x):
                return x * 2

        x = k.Input((4,))
        model = k.Model(x, library.tanh(Twice()(k.layers.Dense(3, "gelu")(x))[:, 1:] + 1.0))
        model.save(str(self.folder / name))
        with self.assertRaisesRegex(ModelError, "custom_objects"):
            load(self.folder / name)
        program = load(self.folder / name, custom_objects={"Twice": Twice})
        self.assertAllClose(run(program, [normal(2, 4)])[0], model(normal(2, 4)), atol=1e-5)

    def test_lambda_of_a_function_that_the_user_gives(self):
        model = small_model(keras, keras.layers.Lambda(doubled))
        model.save(self.folder / "m.keras")
        program = load(self.folder / "m.keras", custom_objects={"doubled": doubled})
        self.assertAllClose(run(program, [normal(2, 3)])[0], model(normal(2, 3)), atol=1e-5)

    def test_modules_that_a_file_names_are_not_imported(self):
        config = {"module": "colorsys", "class_name": "Block", "config": {}}
        with zipfile.ZipFile(self.folder / "m.keras", "w") as archive:
            archive.writestr("metadata.json", json.dumps({"keras_version": "2.15.0"}))
            archive.writestr("config.json", json.dumps(config))
        with self.assertRaisesRegex(ModelError, "needs your 'Block'.*custom_objects"):
            load(self.folder / "m.keras")

    def test_keras_2_files_name_what_they_lack(self):
        model = small_model(tf_keras)
        model.save(str(self.folder / "m.h5"))
        model.save_weights(str(self.folder / "weights.h5"))
        with self.assertRaisesRegex(ModelError, "weights but no model"):
            load(self.folder / "weights.h5")
        with (
            mock.patch.dict(sys.modules, {"tf_keras": None}),
            self.assertRaisesRegex(ModelError, "pip install tf_keras"),
        ):
            load(self.folder / "m.h5")


class SavedModelTest(Case):
    def test_keras_3_export_by_any_path(self):
        model, x = small_model(keras), normal(2, 3)
        model.export(self.folder, verbose=False)
        loaded = tf.saved_model.load(self.folder)
        for source in (f"{self.folder}/", self.folder / "saved_model.pb", loaded):
            program = load(source)
            self.assertAllClose(run(program, [x])[0], model(x), atol=1e-5)
            self.assertEqual(sorted(v.trainable for v in program.variables), [0, 0, 1, 1, 1, 1])
        (data,) = self.folder.glob("variables/*.data-*")
        data.write_bytes(data.read_bytes()[:20])
        with self.assertRaisesRegex(ModelError, "missing or truncated"):
            load(self.folder)

    @parameterized.parameters(False, True)
    def test_tensorflow_1(self, use_resource):
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, (None, 3))
            w = v1.get_variable("w", initializer=normal(3, 2), use_resource=use_resource)
            session.run(w.initializer)
            v1.saved_model.simple_save(session, str(self.folder), {"row": x}, {"out": x @ w})
        for source in (self.folder, tf.saved_model.load(self.folder)):
            program = load(source)
            self.assertEqual([p.name for p in program.inputs + program.outputs], ["row", "out"])
            self.assertEqual([v.trainable for v in program.variables], [True])
            self.assertAllClose(run(program, [normal(4, 3)])[0], normal(4, 3) @ normal(3, 2))

    def test_signatures(self):
        module = tf.Module()
        module.gain = tf.Variable(3.0)
        signatures = {
            "scale": tf.function(lambda x: x * module.gain).get_concrete_function(spec(2)),
            "shift": tf.function(lambda x: x + module.gain).get_concrete_function(spec(2)),
        }
        tf.saved_model.save(module, str(self.folder), signatures)
        with self.assertRaisesRegex(ModelError, r"one of \['scale', 'shift'\] as `signature`"):
            load(self.folder)
        with self.assertRaisesRegex(ModelError, "Did you mean 'shift'"):
            load(self.folder, signature="shif")
        x = normal(2, 2)
        self.assertAllClose(run(load(self.folder, signature="shift"), [x])[0], x + 3)


class CheckpointTest(Case):
    @parameterized.parameters(False, True)
    def test_training_graph(self, use_resource):
        data = normal(4, 3)
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(data)).get_next()
            is_training = v1.placeholder(tf.bool, (), "is_training")
            keep_prob = v1.placeholder(tf.float32, name="keep_prob")
            halves = v1.fixed_size_partitioner(2)
            w = v1.get_variable("w", (3, 2), use_resource=use_resource, partitioner=halves)
            mean = v1.get_variable("mean", (2,), trainable=False, use_resource=use_resource)
            y = v1.nn.dropout(tf.matmul(x, w), rate=1 - keep_prob)
            y = y - tf.cond(is_training, lambda: tf.reduce_mean(y, 0), lambda: tf.identity(mean))
            y = tf.identity(y, "y")
            v1.train.AdamOptimizer().minimize(tf.reduce_sum(y))
            session.run(v1.global_variables_initializer())
            feeds = {"is_training": False, "keep_prob": 1.0}
            expected = session.run(y, {is_training: False, keep_prob: 1})
            saver = v1.train.Saver({f"saved/{i}": v for i, v in enumerate([w, mean])})
            saver.save(session, str(self.folder / "model.ckpt"), global_step=5)
            prefix = self.folder / "model.ckpt-5"
            sources = (prefix, f"{prefix}.meta", self.folder, session)
            programs = [load(source, outputs=[y], feeds=feeds) for source in sources]
        for program in programs:
            self.assertAllClose(run(program, [data])[0], expected)
            self.assertEqual([v.trainable for v in program.variables], [True, True, False])
            self.assertNotIn("RandomUniform", ops(program))
        with self.assertRaisesRegex(ModelError, "Give `outputs`"):
            load(prefix)
        with self.assertRaisesRegex(ModelError, "'is_training'.*`feeds`"):
            load(prefix, outputs=["y"], feeds={"keep_prob": 1.0})
        pathlib.Path(f"{prefix}.meta").unlink()
        with self.assertRaisesRegex(ModelError, "weights but no graph"):
            load(prefix)


class FrozenGraphTest(Case):
    def test_weights_become_variables_and_other_constants_do_not(self):
        def network(x):
            x = x - tf.constant(normal(2), name="pixel_mean")
            kernel = tf.constant(normal(1, 1, 2, 3), name="kernel")
            kernel = tf.quantization.fake_quant_with_min_max_vars(kernel, -2.0, 2.0)
            x = tf.nn.conv2d(x * 0.5, kernel, 1, "SAME") + tf.zeros(3, name="bias")
            gamma, beta = tf.ones(3, name="gamma"), tf.zeros(3, name="beta")
            x = v1.nn.fused_batch_norm(x, gamma, beta, beta, gamma, is_training=False)[0]
            return tf.nn.relu(x) + tf.constant(normal(3), name="slope") * tf.minimum(x, 0.0)

        graph_def, x = frozen(network, None, 2, 2, 2), normal(3, 2, 2, 2)
        original = graph_def.SerializeToString(deterministic=True)
        program = load(graph_def)
        names = {v.name.removesuffix("_1") for v in program.variables if v.trainable}
        self.assertEqual(names, {"kernel", "bias", "gamma", "beta", "slope"})
        self.assertIn("FakeQuantWithMinMaxVars", ops(program))
        self.assertAllClose(run(program, [x])[0], network(x), atol=1e-5)
        self.assertEqual(graph_def.SerializeToString(deterministic=True), original)

    @parameterized.parameters(False, True)
    def test_frozen_by_tensorflow_2(self, lower_control_flow):
        model = randomize(tf_keras.Sequential([tf_keras.Input((3, 2)), tf_keras.layers.LSTM(2)]))
        function = tf.function(model).get_concrete_function(tf.TensorSpec([1, 3, 2]))
        graph = convert_variables_to_constants_v2(function, lower_control_flow).graph
        program, x = load(graph.as_graph_def()), normal(3, 3, 2)
        self.assertIsNone(program.batch_size)
        self.assertLen(program.variables, 3)
        self.assertAllClose(run(program, [x])[0], model(x), atol=1e-5)

    @parameterized.named_parameters(
        ("reshape", lambda x: tf.reshape(tf.reshape(x, [16, 1]), [4, -1]), None),
        ("zero_state", lambda x: tf.concat([x, tf.zeros([4, 2, 2, 1])], 3), None),
        (
            "transposed_convolution",
            lambda x: tf.nn.conv2d_transpose(x, normal(2, 2, 3, 1), [4, 4, 4, 3], 2),
            None,
        ),
        ("mixes_samples", lambda x: x - tf.reduce_mean(x, 0), 4),
        ("constant_per_sample", lambda x: x + normal(4, 2, 2, 1), 4),
        ("no_batch_axis", lambda x: tf.reduce_sum(x, 0), 0),
    )
    def test_baked_batch_size_is_freed_only_where_samples_are_independent(self, network, size):
        program, x = load(frozen(network, 4, 2, 2, 1)), normal(4, 2, 2, 1)
        self.assertEqual(program.batch_size, size)
        count = 3 if size is None else 4
        self.assertAllClose(run(program, [x[:count]])[0], network(x)[:count])

    @parameterized.parameters(
        lambda x, size: tf.reshape(x, [size, 4]),
        lambda x, size: tf.nn.conv2d_transpose(x, normal(2, 2, 3, 1), [size, 4, 4, 3], 2),
    )
    def test_batch_size_that_the_placeholder_does_not_show(self, network):
        program, x = load(frozen(lambda x: network(x, 8), None, 2, 2, 1)), normal(5, 2, 2, 1)
        self.assertAllClose(run(program, [x])[0], network(x, 5))

    def test_bare_squeeze_spares_the_batch_axis(self):
        program = load(frozen(tf.squeeze, None, 1, 1, 5))
        self.assertEqual(run(program, [normal(1, 1, 1, 5)])[0].shape, (1, 5))

    def test_shapes_come_from_the_user_or_the_data(self):
        with tf.Graph().as_default() as graph:
            tf.nn.relu(v1.placeholder(tf.float32, name="x"), "y")
        (path := self.folder / "graph.pbtxt").write_text(str(graph.as_graph_def()))
        with self.assertRaisesRegex(ModelError, "graph.pbtxt.*`input_shapes`"):
            load(path)
        self.assertEqual(load(path, data_specs=spec(3)).inputs[0].shape, (None, 3))
        for shapes in ([[None, None, 3]], {"x:0": [-1, None, 3]}):
            self.assertEqual(load(path, input_shapes=shapes).outputs[0].shape, (None, None, 3))
        self.assertEqual(load(path, input_shapes=[[5, 3]], data_specs=spec(5, 3)).batch_size, 0)
        with self.assertRaisesRegex(ModelError, r"\[1, 4\].*\[None, 3\]"):
            load(frozen(tf.nn.relu, None, 3), input_shapes=[[1, 4]])

    def test_file_operations_never_run(self):
        target = self.folder / "written"

        def writing(x):
            with tf.control_dependencies([tf.io.write_file(str(target), "text")]):
                return tf.nn.relu(x)

        self.assertEqual(ops(load(frozen(writing, 2, 3))), {"Placeholder", "Relu"})
        self.assertFalse(target.exists())
        reading = frozen(lambda x: x + tf.strings.to_number(tf.io.read_file(str(target))), 2, 3)
        with self.assertRaisesRegex(ModelError, "ReadFile.*outside the graph"):
            load(reading)

    def test_bad_files(self):
        with self.assertRaises(FileNotFoundError):
            load(self.folder / "absent.pb")
        with self.assertRaisesRegex(ModelError, "no saved_model.pb and no checkpoint"):
            load(self.folder)
        whole = frozen(tf.nn.relu, 2, 3).SerializeToString()
        for content in (b"", whole[:-9], b"\x89PNG\r\n"):
            (self.folder / "graph.pb").write_bytes(content)
            with self.assertRaisesRegex(ModelError, "graph.pb is not a GraphDef"):
                load(self.folder / "graph.pb")
        with self.assertRaisesRegex(ModelError, "old eight-bit ops"):
            load(frozen(lambda x: tf.quantization.quantize(x, 0, 1, tf.quint8)[0], 2, 3))


class PublishedModelTest(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        if not MODELS.is_dir():
            self.skipTest("needs ../shared/models")

    @parameterized.parameters(
        ("arm_kws/DS_CNN_S.pb", (49, 10), {"inputs": ["Mfcc"]}),
        ("arm_kws/Basic_LSTM_S.pb", (49, 10), {"inputs": ["Mfcc"]}),
        ("arm_kws/GRU_S.pb", (25, 10), {"inputs": ["Mfcc"]}),
        ("fsrcnn/FSRCNN_x2.pb", (9, 8, 1), {}),
        ("tf2onnx/lstm.pb", (784,), {"feeds": {"keep_prob": 1.0}}),
    )
    def test_frozen_graph(self, name, shape, keywords):
        program, x = load(MODELS / name, data_specs=spec(*shape), **keywords), normal(2, *shape)
        self.assertIsNone(program.batch_size)
        self.assertEmpty(ops(program) & {"Enter", "RandomUniform"})
        with tf.Graph().as_default(), v1.Session() as session:
            tf.import_graph_def(v1.GraphDef.FromString((MODELS / name).read_bytes()), name="")
            feeds = {f"{key}:0": value for key, value in keywords.get("feeds", {}).items()}
            expected = [
                session.run(
                    f"{program.outputs[0].name}:0", {program.inputs[0].tensor: [row], **feeds}
                )
                for row in x
            ]
        self.assertAllClose(run(program, [x])[0], np.concatenate(expected), atol=1e-4)

    def test_checkpoint_with_branches_and_a_baked_batch(self):
        prefix = MODELS / "unmicst/nucleiDAPI/model.ckpt"
        program = load(prefix.parent, outputs=["Softmax"], feeds={"placeholders/training": False})
        self.assertIsNone(program.batch_size)
        self.assertNotIn("Switch", ops(program))
        meta = v1.MetaGraphDef.FromString(pathlib.Path(f"{prefix}.meta").read_bytes())
        for node in meta.graph_def.node:
            node.attr.pop("_output_shapes", None)
        x = normal(16, 128, 128, 1)
        with tf.Graph().as_default(), v1.Session() as session:
            v1.train.import_meta_graph(meta).restore(session, str(prefix))
            feeds = {"placeholders/data:0": x, "placeholders/training:0": False}
            expected = session.run("Softmax:0", feeds)
        self.assertAllClose(run(program, [x[:1]])[0], expected[:1], atol=1e-4)
