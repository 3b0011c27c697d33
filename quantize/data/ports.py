"""Fitting one array to one model input: its shape and its type."""

from __future__ import annotations

import dataclasses

import numpy as np
import tensorflow as tf

from graph_transforms.attributes import Shape
from quantize.errors import DataError
from quantize.ir.program import Port

Sizes = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Slot:
    """What one sample of an input must be."""

    port: Port
    shape: Shape | None  # None where even the rank is unknown.

    @classmethod
    def of(cls, port: Port, batch_size: int | None) -> Slot:
        has_batch_axis = batch_size != 0 and port.shape is not None
        return cls(port, port.shape[1:] if has_batch_axis else port.shape)

    @property
    def names(self) -> list[str]:
        """The keys that stand for this input, best first."""
        port = self.port
        return [port.name, f"{port.name}:0", port.tensor, port.tensor.removesuffix(":0")]

    def takes(self, sizes: Sizes) -> bool:
        """Tells whether a sample has the right shape as it is."""
        if self.shape is None:
            return True
        return len(sizes) == len(self.shape) and all(
            wanted in (None, size) for wanted, size in zip(self.shape, sizes)
        )

    def adapt(self, sizes: Sizes) -> Sizes | None:
        """Returns the right shape for a sample that differs from it only by axes of size 1."""
        forms = [sizes, sizes[1:]] if sizes[:1] == (1,) else [sizes]
        candidates = list(forms)
        if self.shape:
            candidates += [(*form, 1) for form in forms if self.shape[-1] == 1]
            candidates += [(1, *sizes)] if self.shape[0] == 1 else []
        elif sizes == (1, 1):
            candidates.append(())
        return next(filter(self.takes, candidates), None)

    def mismatch(self, sizes: Sizes) -> DataError:
        """Returns the error for data of the wrong shape."""
        if self.shape is not None and self.takes(sizes):
            remedy = "That is one sample: add a first axis that counts samples."
        elif len(sizes) - 1 == len(self.port.shape) > len(self.shape or ()):
            remedy = (
                "If the input has no batch axis, give the shape of one sample in `input_shapes`. "
                "Otherwise, reshape the data so that its first axis counts samples."
            )
        else:
            remedy = "Resize or transpose the data, with the first axis counting samples."
        return DataError(
            f"Input {self.port.name!r} has shape {self.port.shape}, so one sample has shape "
            f"{self.shape}, but the data has shape {sizes}. {remedy}"
        )

    def cast(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns the rows in the input's type. Only floats may be rounded on the way."""
        dtype, name = tf.as_dtype(self.port.dtype), self.port.name
        if dtype == tf.string:
            if rows.dtype.kind not in "OSU":
                raise DataError(f"Input {name!r} takes strings, but the data is {rows.dtype}.")
            return rows.astype(object)
        numbers = _as_numbers(rows, name, allow_complex=dtype.is_complex)

        def refuse(faulty: np.ndarray, problem: str) -> None:
            if faulty.any():
                first = np.unravel_index(np.argmax(faulty), faulty.shape)
                raise DataError(
                    f"Sample {positions[first[0]]} for input {name!r} holds {numbers[first]}: "
                    f"{problem}"
                )

        if numbers.dtype.kind in "fc":
            refuse(~np.isfinite(numbers), "remove or replace every NaN and infinity.")
        with np.errstate(over="ignore", invalid="ignore"):
            result = numbers.astype(dtype.as_numpy_dtype, copy=False)
        if result is not numbers:
            too_large = f"that is outside the range of {dtype.name}. Rescale the data."
            if dtype.is_floating or dtype.is_complex:
                refuse(~np.isfinite(result), too_large)
            else:
                if numbers.dtype.kind == "f":
                    refuse(
                        numbers != np.trunc(numbers),
                        f"the input is {dtype.name} and takes no fractions. Give the data as the "
                        "model takes it, before any scaling.",
                    )
                refuse(result != numbers, too_large)
        return result


def _as_numbers(rows: np.ndarray, name: str, allow_complex: bool) -> np.ndarray:
    problem = f"The data for input {name!r} is of type {rows.dtype}, but it takes real numbers."
    if rows.dtype.kind in ("biufc" if allow_complex else "biuf"):
        return rows
    if rows.dtype.kind not in "OV":  # Tables of mixed columns, and bfloat16.
        raise DataError(problem)
    try:
        return rows.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"{problem} ({error})") from error
