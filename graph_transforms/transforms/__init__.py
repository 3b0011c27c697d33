"""The built-in transforms. Importing this package registers them."""

from graph_transforms.transforms import (  # noqa: F401
    affine_folds,
    backports,
    branches,
    convolutions,
    eight_bit,
    folding,
    inference,
    labels,
    range_logs,
    sparse_tables,
    structure,
    trivial,
    weights,
)

_REMOTE = (
    "it prepares graphs for RemoteFusedGraphExecute, the Hexagon and remote executor op that "
    "TensorFlow 2 removed. Export a .tflite file and use a LiteRT delegate instead."
)
REFUSED = {
    "fuse_remote_graph": _REMOTE,
    "place_remote_graph_arguments": _REMOTE,
    "rewrite_quantized_stripped_model_for_hexagon": _REMOTE,
}
