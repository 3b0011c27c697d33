"""A small trained classifier, and ways to harm one of its layers."""

import functools
import pathlib
import tempfile

import keras
import numpy as np

import quantize

CLASSES = 6
_FOLDER = tempfile.TemporaryDirectory()


def scratch(name):
    """Returns a path in a new folder."""
    return str(pathlib.Path(tempfile.mkdtemp(dir=_FOLDER.name), name))


def blobs(count=400, seed=0):
    """Returns labelled points in overlapping clusters."""
    centres = np.random.default_rng(0).normal(size=(CLASSES, 24))
    random = np.random.default_rng(seed + 1)
    y = random.integers(CLASSES, size=count)
    return (centres[y] + 1.3 * random.normal(size=(count, 24))).astype(np.float32), y


def classifier(names=("first", "second", "third", "logits")):
    """Returns a new model: random hidden layers, and a last one fitted by least squares."""
    keras.utils.set_random_seed(0)
    x = points = keras.Input((24,), name="points")
    for name, width in zip(names, (48, 64, 96)):
        x = keras.layers.Dense(width, activation="relu", name=name)(x)
    last = keras.layers.Dense(CLASSES, name=names[-1])
    model = keras.Model(points, last(x))
    samples, labels = blobs(2000, seed=9)
    features = np.c_[keras.Model(points, x)(samples), np.ones(len(samples))]
    gram = features.T @ features + 10 * np.eye(features.shape[1])
    solution = np.linalg.solve(gram, features.T @ np.eye(CLASSES)[labels])
    last.set_weights([solution[:-1], solution[-1]])
    return model


def with_outlier(model, layer, reader):
    """Makes one unit of a layer so large that 8 bits leave nothing for the others."""
    kernel, bias = model.get_layer(layer).get_weights()
    kernel[:, 0], bias[0] = 0, 400
    model.get_layer(layer).set_weights([kernel, bias])
    kernel, bias = model.get_layer(reader).get_weights()
    kernel[0] = 0
    model.get_layer(reader).set_weights([kernel, bias])
    return model


def convert(model, data=None, export=None, **options):
    """Returns the simulation and the path of its file."""
    options = {"effort": "fast", **options}
    qmodel = quantize.prepare(model, blobs() if data is None else data, **options)
    export = {"allow_inaccurate": True, **(export or {})}
    return qmodel, quantize.export(qmodel, scratch("model.tflite"), **export).path


@functools.cache
def converted(weight_bits=8):
    """Returns the classifier, its simulation and its file, which tests must leave unchanged."""
    model = classifier()
    return model, *convert(model, weight_bits=weight_bits)
