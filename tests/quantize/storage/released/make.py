"""Writes this folder's files. Run it as a script, with release 0.2 installed."""

import pathlib

import keras
import numpy as np
import tensorflow as tf

import quantize

L = keras.layers
FOLDER = pathlib.Path(__file__).parent
X = np.random.default_rng(0).normal(size=(32, 3, 4)).astype("float32")
CASES = {
    "plain": (lambda: [L.Dense(4, "relu")], {}),
    "narrow": (lambda: [L.Dense(4, "relu")], {"rules": [{"pattern": "", "weight_bits": 4}]}),
    "norm": (lambda: [L.LayerNormalization(), L.Dense(4)], {}),
    "widened": (lambda: [L.Dense(4), L.Rescaling(1.0, 300.0)], {}),
    "recurrent": (lambda: [L.LSTM(2)], {}),
    "island": (lambda: [L.Dense(4, name="kept"), L.Dense(4)], {"rules": [("kept", "float")]}),
}


def source(name):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((3, 4)), *CASES[name][0]()])


def fit(qmodel, name):
    """Takes one step towards results that are a little off the float model's."""
    qmodel.fit(X, source(name)(X) + 0.1, shuffle=False, verbose=0)


if __name__ == "__main__":
    results = {}
    for name, (_, options) in CASES.items():
        qmodel = quantize.prepare(source(name), X, **options)
        assert bool(qmodel.plan.widened) == (name == "widened")
        qmodel.compile(keras.optimizers.Adam(1e-3), "mse")
        fit(qmodel, name)
        qmodel.save(FOLDER / f"{name}.keras")
        if name == "norm":
            qmodel.save_weights(FOLDER / "norm.weights.h5")
            tf.train.Checkpoint(model=qmodel).write(FOLDER / "norm")
        results[name] = qmodel(X)
        fit(qmodel, name)
        results[f"{name}_trained_on"] = qmodel(X)
    np.savez_compressed(FOLDER / "results.npz", **results)
    quantize.save_recipe([("kept", "float"), ("", {"weight_bits": 4})], FOLDER / "recipe.json")
