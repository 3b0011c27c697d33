"""Every replica ends with the weights and ranges that one device would."""

import contextlib
import functools
import json
import os
import pathlib
import socket
import subprocess
import sys

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests.quantize import distribute_worker


@functools.cache
def on_one_device():
    qmodel, losses = distribute_worker.with_fit(tf.distribute.get_strategy())
    return qmodel.get_weights(), losses


def cluster():
    """Returns the environment of each of two workers on loopback."""
    with socket.socket() as first, socket.socket() as second:
        for listener in (first, second):
            listener.bind(("127.0.0.1", 0))
        workers = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in (first, second)]
    tasks = [
        {"cluster": {"worker": workers}, "task": {"type": "worker", "index": i}} for i in (0, 1)
    ]
    return [{"TF_CONFIG": json.dumps(task), "no_grpc_proxy": "127.0.0.1"} for task in tasks]


class DistributeTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.named_parameters(("mirrored", lambda: [{}]), ("multi_worker", cluster))
    def test_two_replicas(self, environments):
        paths, processes = [], []
        with contextlib.ExitStack() as stack:
            for i, environment in enumerate(environments()):
                paths.append(pathlib.Path(self.get_temp_dir(), f"{i}.npz"))
                process = subprocess.Popen(
                    [sys.executable, "-m", distribute_worker.__name__, paths[-1]],
                    cwd=pathlib.Path(__file__).parents[3],
                    env=os.environ | environment,
                )
                processes.append(stack.enter_context(process))
                stack.callback(process.kill)
            weights, losses = on_one_device()
            self.assertEqual({process.wait(300) for process in processes}, {0})
        files = list(map(np.load, paths))
        self.assertAllClose(files[0]["losses"], losses, rtol=0.02)
        for name in set(files[0]) - {"losses"}:
            first, second = np.concatenate([file[name] for file in files])
            self.assertAllEqual(first, second, name)
            kind, index = name.split("/")
            if kind != "scratch":
                self.assertAllClose(first, weights[int(index)], atol=2e-3, msg=name)
        self.assertLen({pathlib.Path(f"{path}.tflite").read_bytes() for path in paths}, 1)
