"""Detections are matched by overlap, in whatever order and number they come."""

import numpy as np
import tensorflow as tf

import quantize
from quantize.analysis.selections import Matching
from tests.oracles import normal
from tests.quantize.inspection_helpers import convert

CORNERS = np.float32(
    [[row, column, row + 0.9, column + 0.9] for row in range(4) for column in (0, 1)]
)


@tf.function(input_signature=[tf.TensorSpec((1, 6))], autograph=False)
def detector(x):
    scores = tf.sigmoid(tf.matmul(x, normal(6, 8, seed=1), name="scores"))[0]
    boxes = CORNERS + tf.reshape(tf.matmul(x, normal(6, 32, seed=2) / 50, name="boxes"), (8, 4))
    rows = tf.image.non_max_suppression(boxes, scores, 8, score_threshold=0.5)
    return tf.gather(boxes, rows), tf.gather(scores, rows)


class DetectorsTest(tf.test.TestCase):
    def test_matching(self):
        shifted = CORNERS[[2, 0, 7]] + [0, 0.1, 0, 0.1]
        padded = np.vstack([shifted, np.zeros((2, 4))])
        matching = Matching(CORNERS[:4], padded, is_batch=False)
        self.assertEqual((matching.unmatched, matching.total), (3, 7))
        self.assertAllClose(matching.overlaps, [0.8, 0.8])
        self.assertAllEqual(matching.aligned(np.arange(4), np.arange(5))[1], [[1], [0]])

    def test_compare_takes_a_detector(self):
        model, x = detector, normal(60, 6)
        sound, coarse = (
            quantize.compare(model, convert(model, x, allow_float=True, rules=rules)[1], x)
            for rules in ((), {"^scores": {"weight_bits": 2}})
        )
        self.assertLess(sound.changed, 0.02)
        self.assertGreater(sound.outputs[0].overlap, 0.95)
        self.assertGreater(sound.sqnr, 20)
        self.assertGreater(coarse.changed, 0.08)
        self.assertEqual(coarse.ranking[0].name, "scores")
        self.assertIn("of boxes unmatched", str(coarse))
        self.assertIn("of boxes", coarse._repr_html_())
