"""Quantizes a Keras model to 4-bit weights, fine-tunes it with `fit`, and exports it."""

import keras
from sklearn.datasets import load_digits

import quantize

keras.utils.set_random_seed(0)
digits = load_digits()
x, y = digits.images[..., None].astype("float32") / 16, digits.target
train, test = (x[:1400], y[:1400]), (x[1400:], y[1400:])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        keras.layers.Conv2D(8, 3, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(10),
    ]
)
model.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])
model.fit(*train, epochs=4, verbose=0)

qmodel = quantize.prepare(model, train, weight_bits=4)
qmodel.compile(keras.optimizers.Adam(1e-3), loss, metrics=["accuracy"])
qmodel.fit(*train, epochs=2, callbacks=[quantize.QuantizationLogger(test)], verbose=2)

print(f"float:   {model.evaluate(*test, verbose=0)[1]:.1%}")
print(f"integer: {qmodel.evaluate(*test, verbose=0)[1]:.1%}")
print(quantize.export(qmodel, "digits.tflite"))
