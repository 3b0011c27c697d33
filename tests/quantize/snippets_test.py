"""Every snippet and command in the manual runs as it is written, on stand-ins for what it names."""

import contextlib
import io
import os
import pathlib
import re
import shlex
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from PIL import Image

import quantize
from graph_transforms import cli as graph_cli
from graph_transforms import registry, write_graph
from quantize import cli, testing
from tests.oracles import normal
from tests.quantize.docs_test import blocks, read
from tests.quantize.inspection_helpers import scratch

v1, L = tf.compat.v1, keras.layers
PROGRAMS = {
    "quantize": cli.main,
    "transform_graph": graph_cli.transform_graph,
    "summarize_graph": graph_cli.summarize_graph,
    "compare_graphs": graph_cli.compare_graphs,
}


class MyModel(keras.Model):
    def train_step(self, data):
        return keras.Model.train_step(self, data)


def classifier():
    """Has the layers that the manual's rules name, and classes that are far apart."""
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((4, 4, 2))
    x = L.Conv2D(4, 1, name="front_end")(x)
    x = L.Flatten()(L.DepthwiseConv2D(2, name="depthwise")(x))
    last = L.Dense(3, name="logits")
    hidden = keras.Model(inputs, L.Dense(8, name="head")(x))
    y = np.arange(48) % 3
    samples = normal(3, 4, 4, 2)[y] + normal(48, 4, 4, 2) / 10
    model = keras.Model(inputs, last(hidden.output))
    last.set_weights([np.linalg.lstsq(hidden(samples), np.eye(3)[y], rcond=0.05)[0], np.zeros(3)])
    return model, samples, y


def keras_names():
    model, x, y = classifier()
    model.save("model.keras")
    for name in ("samples", "train", "test"):
        np.savez(name, x=x, y=y)
    qmodel = quantize.prepare(model, x, effort="fast")
    qmodel.compile("sgd", "sparse_categorical_crossentropy")
    qmodel.save_weights("q.weights.h5")
    return {
        **dict.fromkeys(["x", "x_train", "x_test", "x_validation", "samples", "data"], x),
        **dict.fromkeys(["y", "y_train", "y_test"], y),
        "model": model,
        "qmodel": qmodel,
        "calibration_data": x,
        "options": {},
        "dataset": tf.data.Dataset.from_tensor_slices((x, y)).batch(24),
        "loss_fn": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        "optimizer": keras.optimizers.SGD(1e-3),
        "strategy": tf.distribute.MirroredStrategy(["CPU:0"]),
        "MyModel": MyModel,
    }


def command_files():
    names = keras_names()
    pooled = [keras.Input((96, 96, 3)), L.Conv2D(2, 2, 16), L.Flatten(), L.Dense(2)]
    keras.Sequential(pooled).export("saved_model", verbose=False)
    os.mkdir("photos")
    for i in range(3):
        Image.fromarray(np.uint8(normal(20, 30, 3, seed=i) * 30 + 128)).save(f"photos/{i}.jpg")
    return names


def network(x, training, keep_prob=1.0):
    weights = v1.get_variable("weights", initializer=normal(4, 3))
    hidden = tf.nn.dropout(x, 1 - keep_prob)
    return tf.matmul(hidden, weights) + v1.get_variable("biases", initializer=normal(3))


def graph_files():
    x = normal(48, 4)
    np.savez("clips", x=x)
    np.save("tiles", x)
    for path, first, last in (("model.pb", "x", "y"), ("kws.pb", "Mfcc", "labels_softmax")):
        with tf.Graph().as_default() as graph:
            sums = v1.placeholder(tf.float32, [None, 4], first) @ normal(4, 80)
            tf.identity(tf.minimum(tf.nn.relu(sums), 6.0), last)
        write_graph(path, graph.as_graph_def())
    with tf.Graph().as_default(), v1.Session() as session:
        data = v1.placeholder(tf.float32, [None, 4], "data")
        is_training = v1.placeholder(tf.bool, [], "is_training")
        data = tf.cond(is_training, lambda: data + tf.random.normal([4]), lambda: data)
        tf.nn.softmax(network(data, is_training, v1.placeholder(tf.float32, [], "keep_prob")))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, "checkpoints/model")
    return {"samples": x, "tiles": x}


def session_names():
    def build_model(training):
        images, labels = tf.constant(normal(6, 4)), np.arange(6) % 3
        return v1.losses.sparse_softmax_cross_entropy(labels, network(images, training))

    def train(train_op):
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            session.run(train_op)
            v1.train.Saver().save(session, "trained/model.ckpt")

    with tf.Graph().as_default(), v1.Session() as session:
        network(tf.zeros([1, 4]), False)
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, "float_or_contrib/model.ckpt")
    return {
        "build_model": build_model,
        "train": train,
        "network": lambda image, training: network(image[:, 0, :4, 0], training),
        "checkpoint": "trained/model.ckpt",
        "optimizer": v1.train.GradientDescentOptimizer(0.1),
    }


def tflite_names():
    names = keras_names()
    content = tf.lite.TFLiteConverter.from_keras_model(names["model"]).convert()
    pathlib.Path("float.tflite").write_bytes(content)
    return names


def image_names():
    return {"qmodel": quantize.prepare(lambda x: tf.reduce_mean(x, [1, 2]), normal(16, 4, 4, 3))}


def run(command):
    arguments = shlex.split(command, comments=True)
    with mock.patch.dict(os.environ, TF_CPP_MIN_LOG_LEVEL="2"):  # Leaves the loggers as they are.
        return PROGRAMS[arguments[0]](arguments)


class SnippetsTest(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(scratch(""))
        self.enterContext(contextlib.redirect_stdout(io.StringIO()))

    @parameterized.parameters(
        ("keras", keras_names),
        ("lost-accuracy", keras_names),
        ("targets", keras_names),
        ("reference", keras_names),
        ("tflite-files", tflite_names),
        ("metadata", image_names),
        ("commands", command_files),
        ("frozen-graphs", graph_files),
        ("graph-transforms", graph_files),
    )
    def test_page(self, page, stand_ins):
        self.addCleanup(registry.TRANSFORMS.pop, "use_relu6", None)
        names, given = {"quantize": quantize, "keras": keras, "tf": tf}, stand_ins()
        found = re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", read(f"docs/{page}.md"))
        self.assertNotEmpty(found)
        for language, text in found:
            text = text.replace("steps=500", "steps=5")
            names.update(given)  # Each snippet stands alone.
            if "qmodel" in names:
                quantize.export(names["qmodel"], "model.tflite")
            if file := re.match(r"# (\w+\.py)\n", text):
                pathlib.Path(file[1]).write_text(text)
            elif language == "python":
                if "strategy" in text:  # One optimizer serves one model.
                    with names["strategy"].scope():
                        names["optimizer"] = keras.optimizers.SGD(1e-3)
                exec(text, names)
            else:
                for command in filter(None, text.replace("\\\n", "").splitlines()):
                    # Comparing a graph with its rewrite finds differences.
                    self.assertEqual(run(command), int("compare_graphs" in command), command)

    def test_sessions(self):
        script, warm_start = blocks("docs/sessions.md", "python")
        names = session_names()
        exec(script.replace("...  #", "train(train_op)  #"), names)
        testing.assert_fully_integer("model.tflite")
        with tf.Graph().as_default():
            names["loss"] = names["build_model"](training=True)
            names["optimizer"] = v1.train.AdamOptimizer()
            exec(warm_start, names)
