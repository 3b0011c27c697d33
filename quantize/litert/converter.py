"""Float islands: TensorFlow's own converter lowers each, and its operators join the file."""

from __future__ import annotations

import collections
import contextlib
import io
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from graph_transforms import attributes, signatures
from graph_transforms.commands import silenced_stderr
from graph_transforms.graph import Graph, Node
from graph_transforms.importing import first_line
from quantize import tf_internals
from quantize.data import Samples
from quantize.errors import ExportError, UnsupportedError
from quantize.ir.graph import LoweredGraph, listed
from quantize.ir.ops import Op, Tensor
from quantize.ir.program import Program
from quantize.kernels import island
from quantize.litert import checking
from quantize.litert.operators import ABSENT, FileGraph, FileTensor, Operator, copying
from quantize.litert.runtime import RuntimeFailure
from quantize.passes.lowering.control import unrolling_hint
from quantize.settings import Settings
from quantize.simulation.executor import Executor, batches
from quantize.targets import TARGETS

_CODES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
# The custom operators that LiteRT's interpreter comes with.
_CUSTOM = frozenset({"AudioSpectrogram", "Mfcc", "TFLite_Detection_PostProcess"})
_REMEDY = "Change that part of the model, or cut it off with `inputs` and `outputs`."


def splice(graph: FileGraph, target: str) -> None:
    """Replaces each "FLOAT" operator by what the converter makes of its island."""
    operators = []
    for op in graph.operators:
        operators += _converted(op, target) if op.code == "FLOAT" else [op]
    graph.operators = operators


def refuse_unconvertible(
    program: Program, lowered: LoweredGraph, settings: Settings, samples: Samples
) -> None:
    """Converts and runs each island, to find out before training what `export` would refuse."""
    waiting = [op for op in lowered.ops if op.kernel == "FLOAT"]
    if not waiting:
        return
    batch = [
        x if program.batch_size is not None else x[:1] for x in next(batches(program, samples))
    ]
    executor = Executor(program, lowered, {v.tensor: v.value for v in program.variables})
    simulator = executor.simulator(batch)
    for op in lowered.ops[: lowered.ops.index(waiting[-1]) + 1]:
        results = simulator.run(op)
        if op.kernel == "FLOAT":
            _rehearse(op, simulator.operands(op), results, settings.target)


def _rehearse(op: Op, operands: Sequence[Any], results: Sequence[Any], target: str) -> None:
    def like(value: tf.Tensor) -> FileTensor:
        return FileTensor("", tuple(value.shape), value.dtype.name)

    inputs, outputs = list(map(like, operands)), list(map(like, results))
    fed = {}
    for tensor, operand, value in zip(inputs, op.inputs, operands):
        if isinstance(operand, Tensor):
            fed[tensor] = tensor.encode(value.numpy())
        else:
            tensor.data = np.asarray(value)
    graph = FileGraph([Operator("FLOAT", inputs, outputs, {"island": op})], list(fed), outputs)
    splice(graph, target)
    try:
        for actual, result in zip(checking.outputs_of(graph, list(fed.values())), results):
            checking.judge_float(op, actual, result.numpy())
    except (ExportError, RuntimeFailure) as error:
        is_wrong = isinstance(error, ExportError)
        cause = "Its results differ from TensorFlow's." if is_wrong else error
        raise UnsupportedError(
            f"LiteRT cannot run the float ops at {listed(op.nodes)}: {cause} {_REMEDY}"
        ) from None


def _located(planned: Op, ops: Iterable[str]) -> str:
    """Names ops, each with the island's nodes of that type, or else with the island."""
    nodes = collections.defaultdict(list)
    for node in island.view(planned.attrs):
        nodes[node.op].append(node.name)
    return "; ".join(f"{op} at {listed(nodes[op] or planned.nodes)}" for op in dict.fromkeys(ops))


def _converted(op: Operator, target: str) -> list[Operator]:
    planned: Op = op.attrs["island"]
    fed = [x for x in op.inputs if x.data is None]
    body = _custom_op(planned, op) or _read(_convert(planned, op.inputs))
    _refuse_missing_kernels(planned, body, target)
    ours, copies = dict(zip(body.inputs, fed)), []
    for theirs, tensor in zip(body.outputs, op.outputs):
        if theirs.open_axes:
            tensor.shape, tensor.open_axes = theirs.shape, theirs.open_axes
        if theirs in ours or theirs.data is not None:
            copies += copying(ours.get(theirs, theirs), tensor)
        else:
            ours[theirs] = tensor
    for inner in body.operators:
        inner.inputs = [ours.get(x, x) for x in inner.inputs]
        inner.outputs = [ours.get(y, y) for y in inner.outputs]
    return [*body.operators, *copies]


def _custom_op(planned: Op, op: Operator) -> FileGraph | None:
    """Returns one of LiteRT's custom operators with its options, if that is all of an island."""
    graph = island.view(planned.attrs)
    opaque = {f.signature.name: f for f in graph.library.function if signatures.is_opaque(f)}
    if (node := next((node for node in graph if node.op in opaque), None)) is None:
        return None
    function = opaque[node.op]
    implemented = function.attr["_implements"].func
    code = schema.OperatorCodeT()
    table: Any = schema.OperatorT()
    code.customCode = implemented.name
    options = {name: attributes.decode(attr) for name, attr in sorted(implemented.attr.items())}
    table.customOptions = np.frombuffer(flexbuffers.Dumps(options), np.uint8)
    given = dict(zip(map(graph.value, planned.attrs["feeds"]), op.inputs))
    inputs = [given[value] for value in node.inputs]
    outputs = [
        FileTensor(f"{node.name}:{index}", shape, "float32")
        for index, shape in enumerate(attributes.decode(function.attr[signatures.RESULT_SHAPES]))
    ]
    return FileGraph(
        [Operator(implemented.name, inputs, outputs, tables=(code, table))],
        [x for x in op.inputs if x.data is None],
        [outputs[value.index] for value in graph.outputs],
    )


def _is_unpadded(node: Node) -> bool:
    is_suppression = re.fullmatch("NonMaxSuppressionV[2-5]", node.op)
    return bool(is_suppression) and not node.attr("pad_to_max_output_size", False)


def _trim_suppression(graph: Graph) -> None:
    """LiteRT's NMS always pads its results with zeros, and the converter leaves them on."""
    for proto in (node for function in graph.library.function for node in function.node_def):
        if _is_unpadded(Node(proto.name, proto.op, proto)):
            raise UnsupportedError(
                f"Inside a loop or branch, LiteRT would pad the results of {proto.op} at "
                f"{proto.name} with zeros. Use tf.raw_ops.NonMaxSuppressionV4 with "
                "pad_to_max_output_size, and its count of valid results."
            )
    for node in filter(_is_unpadded, graph):
        if node.op.endswith("2"):
            lowest = graph.add_constant(f"{node.name}/threshold", np.finfo(np.float32).min)
            node.set_inputs([*node.inputs, lowest])
        node.op = max(node.op, "NonMaxSuppressionV4")
        node.set_attr("pad_to_max_output_size", True)
        *dtypes, _ = signatures.output_types(node)
        count = graph.add("Pack", f"{node.name}/count", [node.output(len(dtypes))], N=1, T=tf.int32)
        bounds = [graph.add_constant(f"{node.name}/start", np.zeros(1, np.int32)), count.output()]
        for index, dtype in enumerate(dtypes):
            padded, types = node.output(index), {"T": dtype, "Index": tf.int32}
            valid = graph.add("Slice", f"{node.name}/valid", [padded, *bounds], **types)
            padded.replace_uses(valid.output())


def _convert(op: Op, operands: Sequence[FileTensor]) -> bytes:
    graph = island.view(op.attrs)
    _trim_suppression(graph)

    def compute(*fed: tf.Tensor) -> list[tf.Tensor]:
        given = iter(fed)
        values = [next(given) if x.data is None else tf.constant(x.data) for x in operands]
        return island.build(graph, op.attrs["feeds"], values)

    specs = [tf.TensorSpec(x.signature, x.dtype) for x in operands if x.data is None]
    with silenced_stderr(), contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with tf.init_scope():
            function = tf.compat.v1.wrap_function(compute, specs)
        converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
        converter.allow_custom_ops = True
        # A recurrent layer's lists need a batch size. The check notices if it is not one.
        tf_internals.assume_one_sample_in_lists(converter)
        try:
            return bytes(converter.convert())
        except Exception as error:  # Its ConverterError is not public, and derives from no other.
            ops = re.findall(r"'tf\.(\w+)'", str(error))
            causes = re.findall(r"error: (?:loc\(.*\): )?(.*)", str(error)) or [first_line(error)]
            raise UnsupportedError(
                "TensorFlow's converter has no LiteRT form for "
                f"{_located(op, ops or ['the ops'])}: {causes[0][:300].rstrip('.')}. {_REMEDY}"
                + unrolling_hint(node.op for node in graph)
            ) from None


def _refuse_missing_kernels(planned: Op, body: FileGraph, target: str) -> None:
    def is_known(op: Operator) -> bool:
        if (available := TARGETS[target].float_operators) is not None:
            return op.code in available
        return op.code in _CUSTOM or op.code in _CODES.values()

    graphs = body.subgraphs
    if missing := [op.code for graph in graphs for op in graph.operators if not is_known(op)]:
        raise UnsupportedError(
            f"The target {target!r} has no kernel, not even in float, for "
            f"{_located(planned, missing)}. {_REMEDY}{unrolling_hint(missing)}"
        )
    is_open = any(x.open_axes for graph in graphs for x in graph.tensors)
    if is_open and not TARGETS[target].has_open_sizes:
        raise UnsupportedError(
            f"The target {target!r} needs fixed sizes, but those at {listed(planned.nodes)} depend "
            f"on the data. {_REMEDY}"
        )


def _read(content: bytes) -> FileGraph:
    """Returns the main graph of a file that the converter wrote."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    graphs = [FileGraph([], [], []) for _ in model.subgraphs]

    def tensor(table: Any) -> FileTensor:
        shape = tuple(_numbers(table.shape))
        made = FileTensor(table.name.decode()[:200], shape, _TYPES[table.type], table=table)
        made.open_axes = tuple(i for i, n in enumerate(_numbers(table.shapeSignature)) if n < 0)
        made.data = model.buffers[table.buffer].data
        return made

    def operator(table: Any, tensors: list[FileTensor]) -> Operator:
        code = model.operatorCodes[table.opcodeIndex]
        builtin = _CODES[max(code.builtinCode, code.deprecatedBuiltinCode)]
        inputs, outputs = ([tensors[i] for i in _numbers(n)] for n in (table.inputs, table.outputs))
        options = getattr(table.builtinOptions or table.builtinOptions2, "__dict__", {})
        calls = {key: graphs[n] for key, n in options.items() if key.endswith("SubgraphIndex")}
        name = code.customCode.decode() if code.customCode else builtin
        return Operator(name, inputs, outputs, tables=(code, table), calls=calls)

    for graph, table in zip(graphs, model.subgraphs):
        tensors = [*map(tensor, table.tensors), ABSENT]  # An absent operand has the index -1.
        graph.operators = [operator(op, tensors) for op in table.operators or ()]
        graph.inputs = [tensors[i] for i in _numbers(table.inputs)]
        graph.outputs = [tensors[i] for i in _numbers(table.outputs)]
    return graphs[0]


def _numbers(vector: np.ndarray | None) -> list[int]:
    return [] if vector is None else vector.tolist()
