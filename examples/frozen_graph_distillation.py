"""Quantizes a frozen graph to 4-bit weights, and fine-tunes it without labels or its code."""

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

import quantize

x, y = load_digits(return_X_y=True)
x = x.astype("float32") / 16

# A stand-in for the .pb file that you were given.
trained = MLPClassifier([32], learning_rate_init=0.02, tol=0.01, random_state=0)
trained.fit(x[:1400], y[:1400])
with tf.Graph().as_default() as graph:
    pixels = tf.compat.v1.placeholder(tf.float32, [1, 64], name="pixels")
    hidden = tf.nn.relu(pixels @ trained.coefs_[0] + trained.intercepts_[0])
    tf.nn.softmax(hidden @ trained.coefs_[1] + trained.intercepts_[1], name="scores")
tf.io.write_graph(graph, ".", "frozen.pb", as_text=False)

qmodel = quantize.prepare("frozen.pb", x[:1400], outputs=["scores"], weight_bits=4)
print(quantize.distill(qmodel, x[:1400], steps=200))

print(f"float:   {trained.score(x[1400:], y[1400:]):.1%}")
print(f"integer: {np.mean(np.argmax(qmodel(x[1400:]), 1) == y[1400:]):.1%}")
print(quantize.export(qmodel, "digits.tflite"))
