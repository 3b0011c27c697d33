"""Builds and trains small graphs in the classic style."""

import os
import tempfile

import numpy as np
import tensorflow.compat.v1 as tf

import quantize
from tests import oracles
from tests.quantize.contrib_fixtures import models

IMAGES = np.random.RandomState(0).normal(size=(32, *models.SHAPE)).astype(np.float32)


class Script:
    """A graph with a network in it, `build(x, training)`, and a session."""

    def __init__(self, build, training, batch=None, dtype=tf.float32, shape=models.SHAPE):
        self.graph = tf.Graph()
        self.session = tf.Session(graph=self.graph)
        with self.graph.as_default():
            tf.set_random_seed(0)
            self.x = tf.placeholder(dtype, (batch, *shape), name="x")
            self.flag = tf.placeholder_with_default(False, [], name="training")
            self.y = build(self.x, self.flag if training == "flag" else training)
            if training:
                target = np.random.RandomState(1).normal(size=(len(IMAGES), *self.y.shape[1:]))
                self.loss = tf.losses.mean_squared_error(target.astype(np.float32), self.y)

    def start(self, rate=0.02):
        with self.graph.as_default():
            with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
                self.step = tf.train.GradientDescentOptimizer(rate).minimize(self.loss)
            self.session.run(tf.global_variables_initializer())
        return self

    def train(self, steps, x=IMAGES):
        feeds = {self.x: x, self.flag: True}
        return [self.session.run([self.loss, self.step], feeds)[0] for _ in range(steps)]

    def save(self):
        with self.graph.as_default():
            path = os.path.join(tempfile.mkdtemp(dir=tf.test.get_temp_dir()), "model")
            return tf.train.Saver().save(self.session, path)

    def restore(self, path):
        with self.graph.as_default():
            tf.train.Saver().restore(self.session, path)
        return self

    def __call__(self, x=IMAGES):
        return self.session.run(self.y, {self.x: x})

    @property
    def variables(self):
        return {v.op.name: v for v in self.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)}

    @property
    def ranges(self):
        return {name.removesuffix("/max") for name in self.variables if name.endswith("/max")}

    def value(self, name):
        return self.session.run(self.variables[name])

    def export(self, **options):
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "model.tflite")
            report = quantize.export_session(self.session, [self.x], [self.y], path, **options)
            with open(path, "rb") as file:
                return oracles.File(file.read(), report)


def trained(build, steps=20, training=True, x=IMAGES, rate=0.02, **options):
    script = Script(build, training, shape=x.shape[1:])
    quantize.experimental_create_training_graph(script.graph, **options)
    script.losses = script.start(rate).train(steps, x)
    return script


def evaluated(build, checkpoint, training=False, options=None, **placeholder):
    """The result has `y` after its quantizer, as a metric would read it."""

    def with_reader(x, training):
        return tf.identity(build(x, training), name="result")

    script = Script(with_reader, training, **placeholder)
    quantize.experimental_create_eval_graph(script.graph, **(options or {}))
    return script.restore(checkpoint)
