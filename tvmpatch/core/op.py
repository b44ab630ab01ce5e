"""What an operator is. Calls, gradients, tuning, export and the benchmark follow from what it states here."""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

import numpy as np

from .dtypes import DTYPES, known_type, words
from .geometry import Axis, Dim

OPS: dict[str, type["Op"]] = {}


class Buffer(NamedTuple):
    """A kernel's array. Its axes are named: n batch, c channel, g group, and per spatial axis i,
    xi position in the image, oi window, ki tap, si shift."""

    name: str
    dtype: str
    axes: dict[str, Dim]

    @property
    def shape(self) -> tuple[Dim, ...]:
        return tuple(self.axes.values())

    @property
    def nbytes(self) -> Dim:
        return math.prod(self.shape) * DTYPES[self.dtype].size


class Gradient(NamedTuple):
    """An input's gradient is one result of another operator. Inputs that share that operator share its call."""

    op: "Op"
    # Its inputs are the forward operator's arrays of these names. "d_out" stands for the gradient of "out".
    operands: tuple[str, ...]
    result: int = 0


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
@dataclasses.dataclass(frozen=True)
class Op:
    """An operator with its sizes. A subclass, `class Mine(Op, name="mine")`, is a frozen record of its fields, which
    are JSON values or axes.

    With None for some sizes it stands for a kernel, which takes those dynamic sizes as arguments. A call has these
    kernels:

    - `exact` fixes all its sizes but the batch. The first few sizes of a program get this one.
    - `generalised` leaves dynamic the sizes that a program has changed, and `generalisations` lists all that it might
      give.
    - `generic` serves every size, as a bundle may have to.

    Its `family` is no kernel. It is the key under which calls count as the same but for their sizes.
    """

    name: ClassVar[str]
    sizes: ClassVar[tuple[str, ...]] = ("batch",)  # These fields hold sizes, which may be symbols or dynamic.
    fixed: ClassVar[tuple[str, ...]] = ()  # A kernel cannot leave these dynamic.
    options: ClassVar[dict[str, tuple[Any, ...]]] = {}  # These fields take one of a few values.
    meanings: ClassVar[dict[str, str]] = {}  # A bundle's header explains the axes that are its own by these words.
    in_place: ClassVar[bool] = False  # If so, it adds to its result: see `lowering.in_place`.
    ordered = False  # If so, a GPU must add the terms of a scatter in turn, and not atomically.

    dtype: str
    batch: Dim

    def __init_subclass__(cls, name: str | None = None) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        if name:
            cls.name = name
            OPS[name] = cls

    # What an operator must state.

    @property
    def inputs(self) -> list[Buffer]:
        raise NotImplementedError

    @property
    def results(self) -> list[Buffer]:
        raise NotImplementedError

    def define(self, *words: Any) -> list[Any]:
        """The `te.compute`: the inputs' placeholders, then the results, as stages named like their buffers.
        `words` are the bits of the `constants`."""
        raise NotImplementedError

    # What it may state.

    @property
    def algorithms(self) -> dict[str, Callable[..., list[Any]]]:
        """Definitions of the same results, by name. A schedule's table picks the default, or else it is the first."""
        return {"direct": self.define}

    @property
    def constants(self) -> dict[str, str]:
        """The fields that are arguments of the kernel, with the types that it takes them in. They hold numbers as
        text, so that NaN equals itself and JSON can hold it."""
        return {}

    @property
    def gradients(self) -> dict[str, Gradient]:
        """The operator that gives each input's gradient, by the input's name."""
        return {}

    @property
    def all_gradients(self) -> Gradient | None:
        """One operator with a result for each input that has a gradient, if those share much work. It needs no
        derivative."""
        return None

    @property
    def through_others(self) -> Callable[..., list[Any]] | None:
        """A way to differentiate for an input that has no entry in `gradients`.

        It is a function of an array library, `run` and the inputs. It gives the same results from `run(op, *inputs)`
        and that library's functions, which the library can differentiate.
        """
        return None

    def to_onnx(self, *inputs: Any) -> list[Any]:
        """The same results in ONNX's operators, from and to the `Value`s of `ops.onnx`, in any type."""
        raise ValueError(f"this use of {self.name} has no form in ONNX")

    @property
    def flops(self) -> Dim:
        return 2 * self.products

    def why_no_gradient(self, name: str) -> str:
        return f"{self.name} has no derivative for {name}"

    @property
    def layouts(self) -> Iterable[Self]:
        """The same operator on buffers whose axes lie in other orders, for arrays that are permuted views."""
        return ()

    @property
    def repeatable(self) -> Self:
        """The same operator, such that a GPU gives the same bits on every run."""
        return self

    @property
    def products(self) -> Dim:
        """The multiply-adds, if they outweigh the bytes moved."""
        return 0

    @property
    def effort(self) -> Dim:
        """About how many bytes could be copied in the time of a call. A small one stays on one thread."""
        return self.nbytes + self.products

    @property
    def reach(self) -> Dim | None:
        """A bound on the positions that are computed, padding included; None if data gives them."""
        return None

    def check_fields(self) -> None:
        """Refuse what no planner would give, for fields that come from a file."""
        known_type("dtype", self.dtype)
        if not all(type(dim) is int for dim in self.dims):
            raise TypeError(f"the sizes must be integers, got {self.dims}")
        for name, options in self.options.items():
            if getattr(self, name) not in options:
                raise ValueError(f"{name} must be one of {options}, got {getattr(self, name)!r}")

    def check_effort(self) -> None:
        """Refuse a call that would take long for nothing. The sizes are integers."""

    def example_input(self, buffer: Buffer, generator: np.random.Generator) -> np.ndarray:
        """Values for an input that would show a fault. Sums of small whole numbers are exact in any order."""
        return generator.integers(0 if DTYPES[buffer.dtype].integral else -4, 5, buffer.shape, np.int8)

    @property
    def extents(self) -> tuple[Dim, ...]:
        """The sizes by which a tuning record counts as nearby."""
        return self.dims[1:]

    @property
    def needs_exact_sizes(self) -> bool:
        """Whether a kernel with dynamic sizes would be far slower."""
        return False

    def generalised(self, others: Collection[Self]) -> Self:
        """The kernel for these sizes after those of `others`, which share all else: what has changed is dynamic."""
        columns = zip(self.exact.dims, *(other.dims for other in others))
        return self.exact.with_dims(column[0] if len(set(column)) == 1 else None for column in columns)

    @property
    def generalisations(self) -> list[Self]:
        """All the kernels with dynamic sizes that `generalised` may give for these, the most specific first."""
        batch, *sizes = self.exact.dims
        exact_or_dynamic = [(size, None) for size in sizes]
        kernels = (self.exact.with_dims([batch, *dims]) for dims in itertools.product(*exact_or_dynamic))
        return [kernel for kernel in kernels if kernel != self.exact]

    # What follows.

    @property
    def output(self) -> Buffer:
        """The first result."""
        return self.results[0]

    @property
    def has_only_reverse_mode(self) -> bool:
        """Whether its gradients have none of their own. Then it has no tangents either."""
        return bool(self.gradients) and not any(each.op.gradients for each in self.gradients.values())

    def tangent(self, name: str) -> Gradient:
        """What the tangent of that input adds to the first result's. A gradient is linear in the result's gradient, so
        this is its gradient for that. Among the operands, "t_" and a name stands for the tangent."""
        gradient = self.gradients.get(name)
        if gradient is None or len(self.results) > 1:
            raise NotImplementedError(self.why_no_gradient(name))
        given = dict(zip((buffer.name for buffer in gradient.op.inputs), gradient.operands))
        (linear,) = (own for own, operand in given.items() if operand == f"d_{self.output.name}")
        back = gradient.op.gradients.get(linear)
        if back is None:
            raise NotImplementedError(gradient.op.why_no_gradient(linear))
        given[f"d_{gradient.op.results[gradient.result].name}"] = f"t_{name}"
        return back._replace(operands=tuple(given[operand] for operand in back.operands))

    @property
    def nbytes(self) -> Dim:
        return sum(buffer.nbytes for buffer in (*self.inputs, *self.results))

    def replace(self, **fields: Any) -> Self:
        return type(self)(**{**vars(self), **fields})

    def become(self, name: str, **fields: Any) -> Any:
        """Another operator, with the fields that the two share."""
        shared = {key: value for key, value in vars(self).items() if key in OPS[name].__dataclass_fields__}
        return OPS[name](**{**shared, **fields})

    @property
    def dims(self) -> tuple[Dim, ...]:
        """All the sizes in a row. An `Axis` has three: its size, its windows and the padding before it."""
        return tuple(dim for name in self.sizes for dim in _dims(getattr(self, name)))

    def with_dims(self, dims: Iterable[Dim]) -> Self:
        remaining = iter(dims)
        return self.replace(**{name: _refilled(getattr(self, name), remaining) for name in self.sizes})

    @property
    def without_constants(self) -> Self:
        return self.replace(**dict.fromkeys(self.constants, "0"))

    @property
    def exact(self) -> Self:
        """The kernel for these sizes. The batch is always dynamic."""
        return self.without_constants.replace(batch=None)

    @property
    def family(self) -> Self:
        """What stays the same when only the sizes and the constants change."""
        return self.without_constants.with_dims(None for _ in self.dims)

    @property
    def generic(self) -> Self:
        """The kernel that serves every size."""
        return self.family.replace(**{name: getattr(self, name) for name in self.fixed})

    @property
    def words(self) -> tuple[int, ...]:
        """The bits of the `constants`, as the kernel takes them."""
        return tuple(word for name, dtype in self.constants.items() for word in words(getattr(self, name), dtype))

    def dynamic_sizes(self, kernel: "Op") -> tuple[Dim, ...]:
        """The sizes that `kernel`, a version of this operator, leaves dynamic."""
        return tuple(dim for dim, fixed in zip(self.dims, kernel.dims) if fixed is None)

    def scalars(self, kernel: "Op") -> tuple[Dim, ...]:
        """What to pass to `kernel` after the arrays."""
        return *self.dynamic_sizes(kernel), *self.words

    def to_json(self) -> dict[str, Any]:
        """The operator as records and saved programs store it. Fields at their defaults are left out."""
        changed = (field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return {"op": self.name, **{name: _stored(getattr(self, name)) for name in changed}}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Op":
        if fields["op"] not in OPS:
            raise ValueError(f"there is no operator {fields['op']!r}")
        return OPS[fields["op"]](**{name: _restored(value) for name, value in fields.items() if name != "op"})

    @property
    def key(self) -> str:
        return json.dumps(self.to_json(), sort_keys=True)


def _dims(value: Any) -> Iterable[Dim]:
    if isinstance(value, Axis):
        return value[:3]
    return [dim for each in value for dim in _dims(each)] if isinstance(value, tuple) else [value]


def _refilled(value: Any, dims: Iterator[Dim]) -> Any:
    if isinstance(value, Axis):
        return Axis(next(dims), next(dims), next(dims), *value[3:])
    return tuple([_refilled(each, dims) for each in value]) if isinstance(value, tuple) else next(dims)


def _stored(value: Any) -> Any:
    if isinstance(value, Axis):
        return {key: each for key, each in value._asdict().items() if each != Axis._field_defaults.get(key, ...)}
    return [_stored(each) for each in value] if isinstance(value, tuple) else value


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        return Axis(**value)
    return tuple(map(_restored, value)) if isinstance(value, list) else value
