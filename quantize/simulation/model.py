"""The Keras model that `prepare` returns."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from graph_transforms.graph import GraphDef
from quantize import tf_internals
from quantize.data.examples import Examples
from quantize.data.signatures import by_port
from quantize.errors import DataError, ModelError, QuantizeError
from quantize.ir.expressions import Expr
from quantize.ir.plan import Plan
from quantize.ir.program import Port, Program, Variable
from quantize.simulation import importing
from quantize.simulation.constraints import keeping_structure
from quantize.simulation.executor import Executor
from quantize.simulation.function import BOUNDS, STEPS, Simulation
from quantize.simulation.schedule import Schedule
from quantize.simulation.strategies import DistributableModel, mean_of_replicas
from quantize.sources.keras_layers import TRAINING_METHODS
from quantize.storage import encoding, identity
from quantize.storage.files import save_atomically

PLAN_KEY = "quantization_plan"
NO_PLAN = (
    "These weights carry no plan, so they cannot be loaded or given to `resume`. If release 0.2 or "
    "earlier saved them, load them with release 0.2 and call `save`, as the changelog shows."
)
_MAX_STRETCH = 8.0  # Learning moves a range by a factor of 3,000 at most.


class _PlanCarrier(tf.train.experimental.PythonState):
    """Puts the plan into a `tf.train.Checkpoint`, and checks it before any variable is restored."""

    def __init__(self, model: QuantizedModel) -> None:
        self._model = weakref.proxy(model)

    def serialize(self) -> str:
        return self._model._header().decode()

    def deserialize(self, string_value: bytes) -> None:
        self._model._check_header(string_value)


class _GraphConstraint(keras.constraints.Constraint):
    def __init__(self, graph_def: GraphDef, shape: Sequence[int]) -> None:
        def constrain(weights: tf.Tensor) -> tf.Tensor:
            graph = importing.import_graph(graph_def, {"before:0": weights})
            return graph.get_tensor_by_name("after:0")

        self._function = importing.trace(constrain, tf.TensorSpec(shape))

    def __call__(self, weights: Any) -> tf.Tensor:
        return self._function(tf.convert_to_tensor(weights))


@keras.saving.register_keras_serializable("quantize")
class QuantizedModel(DistributableModel):
    """Computes what the exported file will, and trains like any Keras model.

    It holds its own copy of the source's weights, and learns the ranges along with them.
    """

    def __init__(
        self,
        program: Program,
        plan: Plan,
        bounds: np.ndarray,
        sample_shapes: Sequence[Sequence[int]],
        tuning: Sequence[Variable] = (),
        examples: Examples | None = None,
        name: str = "quantized",
        range_columns: int = 2,
    ) -> None:
        """`tuning` has the variables that the plan reads besides the program's. `examples` are a
        few samples on which `export` checks the file; they are never saved. Files of format 1 may
        have more `range_columns` than are read."""
        super().__init__(name=name, dtype="float32", autocast=False)
        self.program = program
        self.plan = plan
        self.sample_shapes = tuple(tuple(map(int, shape)) for shape in sample_shapes)
        self.examples = examples
        self.output_names = [port.name for port in program.outputs]
        sources = [*program.variables, *tuning]
        self._tensor_names = tuple(variable.tensor for variable in sources)
        self.parameters = [self._add(v.name, v.value, v.trainable, v.constraint) for v in sources]
        for variable, source in zip(self.parameters, program.variables):
            variable.constraint = keeping_structure(source.value, variable.constraint)
        self.states = [self._add(s.name, s.initial, False) for s in program.states]
        self.calibrated_bounds = self._add("calibrated_bounds", bounds.astype(np.float32), False)
        # In logarithms, so that one learning rate suits ranges of any size.
        stretch = np.zeros((len(bounds), range_columns), np.float32)
        self.range_stretch = self._add("range_stretch", stretch, True)
        self.training_steps = self._add("training_steps", np.zeros((), np.int64), False)
        # tf.train.Checkpoint does not look into Keras's lists.
        for i, variable in enumerate([*self.parameters, *self.states]):
            self._track_trackable(variable, f"variable_{i}")
        self._track_trackable(_PlanCarrier(self), PLAN_KEY)
        self.schedule = None
        self._has_chosen_methods = False
        self._needs_header = False  # A whole saved model has its plan beside its weights.
        specs = {name: tf.TensorSpec(v.shape, v.dtype) for name, v in self._by_tensor().items()}
        specs[BOUNDS] = tf.TensorSpec(bounds.shape)
        self._simulation = Simulation(program, plan, specs)
        self.built = True

    def _add(
        self, name: str, value: np.ndarray, trainable: bool, constraint: GraphDef | None = None
    ) -> keras.Variable:
        return self.add_weight(
            name=name.replace("/", "."),
            shape=value.shape,
            dtype=value.dtype.name,
            initializer=lambda shape, dtype: value,
            trainable=trainable,
            autocast=False,
            constraint=None if constraint is None else _GraphConstraint(constraint, value.shape),
        )

    def _by_tensor(self) -> dict[str, keras.Variable]:
        names = [*self._tensor_names, *(state.read for state in self.program.states), STEPS]
        return dict(zip(names, [*self.parameters, *self.states, self.training_steps]))

    @property
    def schedule(self) -> Schedule | None:
        """How training from scratch goes. Without one, it fine-tunes."""
        return self._schedule

    @schedule.setter
    def schedule(self, schedule: Schedule | None) -> None:
        if not isinstance(schedule, Schedule | None):
            raise QuantizeError(f"schedule is {schedule!r}, but must be a quantize.Schedule.")
        tuning = set(self._tensor_names[len(self.program.variables) :])
        operands = (x for op in self.plan.ops for x in op.inputs if isinstance(x, Expr))
        if schedule and not all(tuning.isdisjoint(operand.tensors()) for operand in operands):
            raise QuantizeError(
                "This model's weights were tuned for fine-tuning. Give the schedule to `prepare`."
            )
        self._schedule = schedule
        # XLA, which Keras turns on by itself for a GPU, may lack an op that has no integer kernel,
        # and cannot differentiate the loop over pieces inside the schedule's branch.
        is_nested = schedule is not None and self.program.batch_size is not None
        self.supports_jit = not is_nested and all(node.is_requested for node in self.plan.floats)
        self.train_function = None

    def bounds(self) -> tf.Tensor:
        """Returns the low and high end of each of the plan's ranges."""
        return self.calibrated_bounds * self._stretch()

    def _stretch(self) -> tf.Tensor:
        # One huge gradient would otherwise overflow the exponential.
        return tf.exp(tf.clip_by_value(self.range_stretch[:, :2], -_MAX_STRETCH, _MAX_STRETCH))

    def parameter_values(self) -> dict[str, tf.Tensor]:
        """Returns the current weights, by the names under which the plan reads them."""
        return dict(zip(self._tensor_names, map(tf.convert_to_tensor, self.parameters)))

    def executor(self) -> Executor:
        """Returns an eager simulation of the model as it is now."""
        return Executor(self.program, self.plan, self.parameter_values(), self.bounds().numpy())

    def reset_states(self) -> None:
        """Puts a stateful model's state back to its start."""
        for variable, state in zip(self.states, self.program.states):
            variable.assign(state.initial)

    def call(self, inputs: Any, training: bool | None = False) -> Any:
        if training and self.program.training.refusal:
            raise ModelError(self.program.training.refusal)
        arrays = list(map(self._as_batch, self.program.inputs, self._flatten(inputs)))
        variables = self._by_tensor()
        values = {name: tf.convert_to_tensor(variable) for name, variable in variables.items()}
        values[BOUNDS] = self.bounds()
        results = self._simulation(values, arrays, bool(training), self.schedule)
        for loss in results.losses:
            self.add_loss(loss)
        masks = results.outputs[len(self.program.outputs) :]
        for index, mask in zip(self.program.training.masks, masks):
            tf_internals.set_mask(results.outputs[index], mask)
        updates = dict(results.updates)
        if training and self.schedule:
            self._take_statistics(values, updates)
        for name, value in updates.items():
            variables[name].assign(value)
        return tf.nest.map_structure(results.outputs.__getitem__, self.program.output_structure)

    def _take_statistics(self, old: Mapping[str, tf.Tensor], updates: dict[str, tf.Tensor]) -> None:
        """Moves the ranges, and leaves in `updates` statistics on which all replicas agree."""
        names = [name for name in (BOUNDS, *self.program.training.norm_updates) if name in updates]
        changes = mean_of_replicas([tf.stop_gradient(updates[n] - old[n]) for n in names])
        for name, change in zip(names, changes):
            if name == BOUNDS:
                self.calibrated_bounds.assign_add(change / self._stretch())
                del updates[name]
            else:
                updates[name] = old[name] + change
        updates[STEPS] = old[STEPS] + 1

    def _flatten(self, inputs: Any) -> list[Any]:
        ports, structure = self.program.inputs, self.program.input_structure
        names = ", ".join(port.name for port in ports)
        if isinstance(inputs, Mapping) and self.program.signatures:
            inputs = by_port(inputs, ports)
        if isinstance(inputs, Mapping) and all(port.name in inputs for port in ports):
            return [inputs[port.name] for port in ports]
        flat = tf.nest.flatten(inputs)
        if len(flat) != len(ports):
            raise DataError(f"The model has {len(ports)} inputs ({names}), but got {len(flat)}.")
        if isinstance(inputs, Mapping) and len(ports) > 1:
            if not isinstance(structure, Mapping) or inputs.keys() != structure.keys():
                raise DataError(f"The model's inputs are {names}, but got {list(inputs)}.")
        elif isinstance(structure, Mapping):
            return flat
        return [x for _, x in sorted(zip(tf.nest.flatten(structure), flat), key=lambda p: p[0])]

    def _as_batch(self, port: Port, x: Any) -> tf.Tensor:
        x, shape = tf.cast(x, port.dtype), port.shape[self.program.batch_size != 0 :]
        if x.shape.rank not in (None, len(shape) + 1) and None not in shape:
            # Samples may lack a channel axis, or carry a batch axis of their own.
            given, wanted = ([n for n in sizes if n != 1] for sizes in (x.shape[1:], shape))
            x = tf.reshape(x, [-1, *shape]) if given == wanted else x
        if not x.shape.is_compatible_with([None, *shape]):
            raise DataError(
                f"The input {port.name!r} takes batches of shape {(None, *shape)}, "
                f"but got {tuple(x.shape)}."
            )
        return x

    def train_like(self, model_class: type) -> None:
        """Takes `train_step`, `test_step`, `compute_loss` and `compute_metrics` from a class.

        They run with this model as `self`. `keras.Model` gives the standard ones.
        """
        for name in TRAINING_METHODS:
            method = getattr(model_class, name)
            is_standard = method.__module__.partition(".")[0] in ("keras", "tf_keras")
            method = getattr(keras.Model, name) if is_standard else method
            setattr(self, name, types.MethodType(method, self))
        parameters = inspect.signature(self.compute_loss).parameters
        self._compute_loss_has_training_arg = "training" in parameters
        self._has_chosen_methods = True
        self.train_function = self.test_function = None

    def make_train_function(self, force: bool = False) -> Any:
        if self.program.training.refusal:
            raise ModelError(self.program.training.refusal)
        lost = [name for name in self.program.training.own_methods if name not in vars(self)]
        if lost and not self._has_chosen_methods:
            raise ModelError(
                f"The source model has its own {' and '.join(lost)}, which `prepare` cannot carry "
                "over. Keep that with `qmodel.train_like(YourModelClass)`, or choose the standard "
                "training with `qmodel.train_like(keras.Model)`."
            )
        if "train_step" not in vars(self):
            self._build_optimizer()  # Or making its variables would take a second trace.
        return super().make_train_function(force)

    def _build_optimizer(self) -> None:
        if getattr(self, "optimizer", None) is not None and not self.optimizer.built:
            with self.distribute_strategy.scope():
                self.optimizer.build(self.trainable_variables)

    def summary(self, *args: Any, print_fn: Callable[[str], Any] | None = None, **_: Any) -> None:
        """Prints each kernel with its widths and ranges, and the number of weights."""
        own = self.parameters[: len(self.program.variables)]
        counts = [
            sum(int(np.prod(v.shape)) for v in own if v.trainable is t) for t in (True, False)
        ]
        (print_fn or print)(
            f'Model: "{self.name}"\n{self.plan}\nTrainable params: {counts[0]:,}\n'
            f"Non-trainable params: {counts[1]:,}\nRanges: {len(self.plan.ranges):,}"
        )

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Writes the simulation, in float, as Keras does. `quantize.export` writes integers."""
        if format == "litert":
            raise QuantizeError("Keras would write a float file. Call `quantize.export` instead.")
        specs = [
            tf.TensorSpec(
                [None, *port.shape[self.program.batch_size != 0 :]], port.dtype, port.name
            )
            for port in self.program.inputs
        ]
        inputs = tf.nest.map_structure(specs.__getitem__, self.program.input_structure)
        super().export(filepath, format, verbose, input_signature or [inputs], **kwargs)

    def save(self, filepath: Any, overwrite: bool = True, **kwargs: Any) -> Any:
        save = functools.partial(super().save, overwrite=overwrite, **kwargs)
        return save_atomically(save, filepath, overwrite)

    def save_weights(self, filepath: Any, overwrite: bool = True, **kwargs: Any) -> Any:
        save = functools.partial(super().save_weights, overwrite=overwrite, **kwargs)
        return save_atomically(save, filepath, overwrite)

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        # Keras would skip the state of an optimizer that has not yet taken a step.
        self._build_optimizer()
        self._needs_header = True
        super().load_weights(*args, **kwargs)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store[PLAN_KEY] = np.frombuffer(self._header(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        keys = set(store.keys())
        if PLAN_KEY in keys:
            self._check_header(np.asarray(store[PLAN_KEY]).tobytes())
        elif self._needs_header:
            raise ModelError(NO_PLAN)
        super().load_own_variables({key: store[key] for key in keys - {PLAN_KEY}})

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "weight_0":  # Only a checkpoint without a plan has it.
            raise ModelError(NO_PLAN)
        return super()._lookup_dependency(name, *args, **kwargs)

    def _header(self) -> bytes:
        """Returns all of the model but its variables and the source's weights."""
        blanks = tuple(map(_blank, self.program.variables))
        program = dataclasses.replace(self.program, variables=blanks)
        return encoding.to_bytes({**self._content(), "program": program})

    def _check_header(self, header: bytes) -> None:
        saved, own = (
            (
                identity.outline(c["plan"], [*c["program"].variables, *c["tuning"]]),
                c.get("range_columns"),
            )
            for c in (encoding.from_bytes(header), self._content())
        )
        if saved != own:
            raise ModelError(
                "These weights were saved under another plan: a plan depends on the model, the "
                "samples and the arguments. Call `quantize.prepare(model, resume=path)`, which "
                "takes the plan from the file."
            )

    def _content(self) -> dict[str, Any]:
        count = len(self.program.variables)
        # The file's weights have their values.
        tuning = [
            Variable(name, v.name, np.zeros(v.shape, v.dtype), v.trainable)
            for name, v in zip(self._tensor_names[count:], self.parameters[count:])
        ]
        return {
            "program": self.program,
            "plan": self.plan,
            "bounds": self.calibrated_bounds.numpy(),
            "sample_shapes": self.sample_shapes,
            "tuning": tuning,
            "schedule": self.schedule and dataclasses.asdict(self.schedule),
            "frozen": [i for i, variable in enumerate(self.weights) if not variable.trainable],
            "range_columns": self.range_stretch.shape[1],
        }

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, **encoding.to_config(self._content())}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> QuantizedModel:
        return cls.from_content({**encoding.from_config(config), "name": config["name"]})

    @classmethod
    def from_content(cls, content: dict[str, Any]) -> QuantizedModel:
        schedule, frozen = content.pop("schedule"), set(content.pop("frozen"))
        model = cls(**content)
        model.schedule = None if schedule is None else Schedule(**schedule)
        for i, variable in enumerate(model.weights):
            variable.trainable = i not in frozen
        return model


def _blank(variable: Variable) -> Variable:
    return dataclasses.replace(variable, value=np.zeros(variable.value.shape, variable.value.dtype))
