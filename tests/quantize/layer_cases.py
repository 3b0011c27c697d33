"""Keras layers in the forms that Keras 3 and Keras 2 trace them to."""

import numpy as np

from tests.oracles import normal

IMAGE, SEQUENCE, VOLUME, IDS = (8, 8, 4), (6, 8), (4, 6, 6, 2), "ids"
FIRST = {"data_format": "channels_first"}


def attention(L, x, **options):
    return L.MultiHeadAttention(2, 4, dropout=0.1)(x, x, **options)


def embedded(L, ids):
    return L.Embedding(20, 8, mask_zero=True)(ids)


def conv_bn_first(L, x):
    return L.ReLU()(L.BatchNormalization(axis=1)(L.Conv2D(4, 3, padding="same", **FIRST)(x)))


# Each entry has the input's shape and a function of `keras.layers` and the input.
LAYERS = {
    "conv_1d_causal": (SEQUENCE, lambda L, x: L.Conv1D(4, 2, padding="causal", dilation_rate=2)(x)),
    "conv_1d_transpose": (SEQUENCE, lambda L, x: L.Conv1DTranspose(4, 3, 2, activation="relu")(x)),
    "separable_1d": (SEQUENCE, lambda L, x: L.SeparableConv1D(4, 3, 2, depth_multiplier=2)(x)),
    "depthwise_1d": (SEQUENCE, lambda L, x: L.DepthwiseConv1D(3, dilation_rate=2)(x)),
    "conv_grouped": (IMAGE, lambda L, x: L.Conv2D(6, 3, groups=2)(x)),
    "conv_transpose_dilated": (IMAGE, lambda L, x: L.Conv2DTranspose(3, 3, dilation_rate=2)(x)),
    "conv_transpose_padded": (IMAGE, lambda L, x: L.Conv2DTranspose(3, 3, 2, output_padding=1)(x)),
    "conv_3d": (VOLUME, lambda L, x: L.BatchNormalization()(L.Conv3D(3, 3, padding="same")(x))),
    "conv_3d_transpose": (VOLUME, lambda L, x: L.Conv3DTranspose(3, 3, 2, padding="same")(x)),
    "channels_first": (IMAGE, lambda L, x: L.MaxPooling2D(**FIRST)(conv_bn_first(L, x))),
    "channels_first_flatten": (
        IMAGE,
        lambda L, x: L.Dense(3)(L.Flatten(**FIRST)(conv_bn_first(L, x))),
    ),
    "channels_first_upsampling": (IMAGE, lambda L, x: L.UpSampling2D(**FIRST)(x)),
    "average_pool_3d": (VOLUME, lambda L, x: L.AveragePooling3D(2)(x)),
    "upsampling_1d": (SEQUENCE, lambda L, x: L.UpSampling1D(3)(x)),
    "upsampling_3d": (VOLUME, lambda L, x: L.UpSampling3D()(x)),
    "upsampling_bicubic": (IMAGE, lambda L, x: L.UpSampling2D(interpolation="bicubic")(x)),
    "cropping": (IMAGE, lambda L, x: L.ZeroPadding2D(2)(L.Cropping2D(((1, 0), (2, 1)))(x))),
    "resizing": (IMAGE, lambda L, x: L.CenterCrop(5, 5)(L.Resizing(11, 7)(x))),
    "normalization": (IMAGE, lambda L, x: L.Normalization(mean=[1, 2, 3, 4], variance=[4] * 4)(x)),
    "augmentation": (IMAGE, lambda L, x: L.Conv2D(2, 1)(L.RandomRotation(0.1)(L.RandomFlip()(x)))),
    "repeat_vector": ((5,), lambda L, x: L.Permute((2, 1))(L.RepeatVector(3)(x))),
    "time_distributed": (VOLUME, lambda L, x: L.TimeDistributed(L.Conv2D(3, 3))(x)),
    "einsum_dense": (SEQUENCE, lambda L, x: L.EinsumDense("abc,bcd->abd", (6, 3), "relu", "d")(x)),
    "merges": (SEQUENCE, lambda L, x: L.Average()([x, L.Maximum()([x, L.Dense(8)(x)])])),
    "cosine": ((8,), lambda L, x: L.Dot(1, normalize=True)([x, L.Dense(8)(x)])),
    "layer_norm": (SEQUENCE, lambda L, x: L.LayerNormalization()(x)),
    "layer_norm_axes": (IMAGE, lambda L, x: L.LayerNormalization([1, 2], 1e-6)(x)),
    "group_norm": (IMAGE, lambda L, x: L.Activation("swish")(L.GroupNormalization(2)(x))),
    "instance_norm": (IMAGE, lambda L, x: L.GroupNormalization(-1)(x)),
    "rms_norm": (SEQUENCE, lambda L, x: L.RMSNormalization()(x)),
    "unit_norm": (SEQUENCE, lambda L, x: L.UnitNormalization()(x)),
    "batch_norm": (SEQUENCE, lambda L, x: L.BatchNormalization()(x)),
    "relu_general": (IMAGE, lambda L, x: L.ReLU(2.0, 0.1, 0.0)(x)),
    "elu_scaled": (IMAGE, lambda L, x: L.ELU(0.5)(x)),
    "prelu_each": (IMAGE, lambda L, x: L.PReLU("random_normal")(x)),
    "softmax_axes": (SEQUENCE, lambda L, x: L.Softmax(1)(x)),
    **{
        name: (SEQUENCE, lambda L, x, name=name: L.Dense(8, name)(x))
        for name in (
            "softplus",
            "softsign",
            "selu",
            "mish",
            "exponential",
            "hard_sigmoid",
            "celu",
            "glu",
            "log_sigmoid",
            "squareplus",
            "soft_shrink",
            "log_softmax",
        )
    },
    "attention": (SEQUENCE, attention),
    "attention_causal": (SEQUENCE, lambda L, x: attention(L, x, use_causal_mask=True)),
    "attention_images": (IMAGE, attention),
    "attention_masked": (
        IDS,
        lambda L, x: L.GlobalAveragePooling1D()(attention(L, embedded(L, x))),
    ),
    "attention_grouped": (SEQUENCE, lambda L, x: L.GroupQueryAttention(4, 4, 2)(x, x)),
    "attention_dot": (
        SEQUENCE,
        lambda L, x: L.Attention(use_scale=True)([x, x], use_causal_mask=True),
    ),
    "attention_additive": (SEQUENCE, lambda L, x: L.AdditiveAttention()([x, x])),
    "simple_rnn": (SEQUENCE, lambda L, x: L.SimpleRNN(4, return_sequences=True)(x)),
    "lstm_stacked": (SEQUENCE, lambda L, x: L.LSTM(4)(L.LSTM(4, return_sequences=True)(x))),
    "lstm_state": (SEQUENCE, lambda L, x: list(L.LSTM(4, return_state=True, go_backwards=True)(x))),
    "lstm_masked": (IDS, lambda L, x: L.LSTM(4)(embedded(L, x))),
    "lstm_masking": (SEQUENCE, lambda L, x: L.LSTM(4)(L.Masking()(x))),
    "gru_before": (SEQUENCE, lambda L, x: L.GRU(4, reset_after=False, unroll=True)(x)),
    "bidirectional": (SEQUENCE, lambda L, x: L.Bidirectional(L.GRU(4, return_sequences=True))(x)),
    "conv_lstm": (VOLUME, lambda L, x: L.ConvLSTM2D(2, 3, padding="same")(x)),
}
KERAS_3_ONLY = {
    *("rms_norm", "attention_grouped"),
    *("celu", "glu", "log_sigmoid", "squareplus", "soft_shrink"),
}


def build(keras, name):
    """Returns a model of one entry, with weights away from their neutral starts, and samples."""
    shape, function = LAYERS[name]
    keras.utils.set_random_seed(0)
    if shape == IDS:
        random = np.random.default_rng(0)
        is_used = np.arange(6) < random.integers(2, 7, (16, 1))
        x = (random.integers(1, 20, (16, 6)) * is_used).astype(np.int32)
    else:
        x = normal(16, *shape)
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = keras.Model(inputs, function(keras.layers, inputs))
    for i, weight in enumerate(model.trainable_weights):
        weight.assign_add(normal(*weight.shape, seed=i) * 0.1)
    return model, [x]
