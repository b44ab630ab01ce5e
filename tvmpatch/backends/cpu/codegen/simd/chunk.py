"""Translation of one lane's program into the program of one vector of lanes."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx

from tvmpatch.lowering.nests import found_in, integer, nest, sequence
from tvmpatch.schedules.primitives import Transposed

from . import masks, memory, streaming
from .columns import Columns
from .interior import Interior
from .lanes import OPERATIONS, Algebra, Expr, Lanes, constant, stretch
from .masks import Mask
from .stack import on_stack


class Private(NamedTuple):
    """A local buffer, with a copy for each lane."""

    buffer: Expr
    width: int
    slots: Lanes  # This is the number of each lane's copy.
    guards: int  # So many guards were around its allocation.


def _pieces(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


@dataclass(frozen=True)
class Chunk:
    """One vector of lanes. `statement` translates a lane's program for it, `value` an expression, and `mask` a test."""

    algebra: Algebra
    vector_bits: int
    masked_bits: int  # The processor loads no narrower elements under a mask.
    level: int  # Prefetches fill this level of the cache.
    limit: int  # A vector has at most so many lanes.
    aligned: bool  # Loads are then of whole vectors: see `memory.load`.
    store_ahead: Expr  # Each store prefetches so many elements ahead, unless this is None.
    load_ahead: Expr  # So does each load of the value that is stored.
    stream: bool = False  # If so, stores bypass the cache where they can.
    on_line: bool = False  # If so, the lanes were chosen so that their stores are aligned.
    interior: Interior | None = None  # With one, the conditions for reading and storing are taken to hold.
    count: int = 1  # So many lanes are in use. The rest of the vector repeats the last one.
    variables: dict[int, Lanes] = field(default_factory=dict)  # These are the loops' variables, by handle.
    private: dict[int, Private] = field(default_factory=dict)  # The key is the handle of one lane's buffer.
    # It is set inside a nested vectorized loop, which only reads the private buffers around it.
    columns: Columns | None = None
    guards: tuple[Expr, ...] = ()  # One lane sees these conditions around this point.
    fetched: set[tuple[int, ...]] = field(default_factory=set)  # These cache lines have been prefetched.
    valid: bool = True  # If so, every lane may read what it asks for.
    reading: Expr | None = None  # Otherwise these lanes may, where they are known.

    @property
    def width(self) -> int:
        return max(2, 1 << (self.count - 1).bit_length())

    @property
    def has_masks(self) -> bool:
        """Whether the processor masks elements of every size."""
        return self.masked_bits == 8

    def spread(self, variables: list[Expr], points: list[Lanes], has_gaps: bool = False) -> Iterator["Chunk"]:
        """Give each lane one new lane per point, a value of `variables`, and cut the result into vectors.
        With `has_gaps`, a vector holds those of one old lane."""
        lanes = list(itertools.product(range(self.count), points))
        runs = _pieces(lanes, len(points)) if has_gaps else [lanes]
        for piece in (piece for run in runs for piece in _pieces(run, self.limit)):
            chunk = replace(self, count=len(piece))
            taken = [piece[min(i, chunk.count - 1)] for i in range(chunk.width)]

            def follow(old: Lanes, taken: list[tuple[int, Lanes]] = taken) -> Lanes:
                return old if len(old) == 1 else tuple(old[lane] for lane, _ in taken)

            values = {key: follow(old) for key, old in self.variables.items()}
            values |= {v.__chandle__(): tuple(point[i] for _, point in taken) for i, v in enumerate(variables)}
            private = {key: each._replace(slots=follow(each.slots)) for key, each in self.private.items()}
            yield replace(chunk, variables=values, private=private, reading=None, fetched=set())

    def statement(self, node: Any) -> tirx.Stmt:
        """A statement, done for all the lanes at once."""
        if isinstance(node, tirx.SeqStmt):
            return sequence(*(self.statement(child) for child in node.seq))
        if isinstance(node, tirx.AllocBuffer):
            shape = [node.buffer.ty.shape[0] * self.width]
            wide = tirx.decl_buffer(shape, node.buffer.dtype, node.buffer.name, scope="local")
            self.private[node.buffer.__chandle__()] = Private(
                wide, self.width, constant(*range(self.width)), len(self.guards)
            )
            return on_stack(wide)
        if isinstance(node, tirx.For):
            return self._loop(node)
        if isinstance(node, tirx.IfThenElse):
            cases = [(node.condition, node.then_case), (tirx.Not(node.condition), node.else_case)]
            return sequence(*(self.guarded(condition, body) for condition, body in cases if body is not None))
        if isinstance(node, tirx.Evaluate):
            return node
        return self._store(node)

    def guarded(self, condition: Expr, body: tirx.Stmt) -> tirx.Stmt:
        mask = self.mask(condition, usually=True)
        if mask.some is False:
            return sequence()
        inner = self if mask.vector is None else replace(self._only(mask), guards=(*self.guards, condition))
        return inner.statement(body) if mask.some is True else tirx.IfThenElse(mask.some, inner.statement(body), None)

    def _only(self, mask: Mask) -> "Chunk":
        """The same chunk where only the lanes of a mask are on."""
        known = None if self.reading is None else tirx.And(self.reading, mask.vector)
        return replace(self, valid=False, reading=mask.vector if self.valid else known)

    def _maskable(self, buffer: Expr) -> Expr | None:
        return self.reading if buffer.dtype.bits >= self.masked_bits else None

    def _loop(self, node: tirx.For) -> tirx.Stmt:
        """A loop inside the vector. A vectorized one adds lanes, an unrolled one is written out, and a serial one
        stays."""
        if node.kind == tirx.ForKind.VECTORIZED:
            loops, body = nest(node)
            ranges = [range(int(loop.extent)) for loop in loops]
            points = [constant(*point) for point in itertools.product(*ranges)]
            columns = Columns() if isinstance(body, tirx.BufferStore | tirx.IfThenElse) else None
            has_gaps = Transposed.marks(node) and Transposed.of(node).has_gaps and 2 * len(points) > self.limit
            chunks = replace(self, columns=columns).spread([loop.loop_var for loop in loops], points, has_gaps)
            statements = [chunk.statement(body) for chunk in chunks]
            return sequence(*(columns.bindings if columns else []), *statements)

        def at(value: Lanes) -> Chunk:
            return replace(self, variables=self.variables | {node.loop_var.__chandle__(): value})

        if node.kind == tirx.ForKind.UNROLLED:
            return sequence(*(at(constant(i)).statement(node.body) for i in range(int(node.extent))))
        # Where the lanes have ranges of their own, the loop spans them all, and each is on in its own.
        counter = tirx.Var(node.loop_var.name, "int64")
        end = node.min + node.extent
        starts, stops = self.index(node.min), self.index(end)
        start = self.algebra.extreme(tirx.min, starts)
        stop = self.algebra.extreme(tirx.max, stops)
        own = []
        if len(starts) > 1:
            own.append(node.min <= node.loop_var)
        if len(stops) > 1:
            own.append(node.loop_var < end)
        body = at(self.algebra.counter(counter)).guarded(tirx.all(integer(1, "bool"), *own), node.body)
        return tirx.For(counter, start, stop - start, tirx.ForKind.SERIAL, body)

    def _store(self, node: tirx.BufferStore) -> tirx.Stmt:
        """A store that leaves alone the elements of lanes that are off."""
        buffer, addresses = self._locate(node.buffer, node.indices[0])
        value, mask, stream = node.value, masks.ON, 0
        private = self.private.get(node.buffer.__chandle__())
        if private:
            # A lane that was off when the buffer was made never stores what it accumulated.
            later = self.guards[private.guards :]
            if later:
                value = tirx.Select(tirx.all(*later), value, tirx.BufferLoad(node.buffer, node.indices))
        else:
            mask = functools.reduce(masks.intersection, map(self.mask, self.guards), mask)
            stream = streaming.alignment(self.algebra, buffer, addresses, self.on_line) if self.stream else 0
        if mask.some is False:
            return sequence()
        has_masks = self.has_masks and not private
        result = memory.store(self.algebra, buffer, addresses, self.value(value), mask, stream, has_masks)
        result = result if stream else sequence(*self._prefetches(node), result)
        return result if mask.some is True else tirx.IfThenElse(mask.some, result, None)

    def _prefetches(self, node: tirx.BufferStore) -> Iterator[tirx.Stmt]:
        accesses = [(node.buffer, node.indices[0], self.store_ahead)]
        if self.load_ahead is not None:
            note = (tvm.ir.TensorLoad, lambda load: accesses.append((load.source, load.indices[0], self.load_ahead)))
            tvm_ffi.structural_walk(node.value, note)
        for buffer, index, ahead in accesses:
            lanes = None if ahead is None or buffer.scope() == "local" else self.index(index)
            if lanes:
                base, offset = lanes[0]
                line = buffer.__chandle__(), base, offset * buffer.dtype.bits // (8 * streaming.LINE)
                if line not in self.fetched:
                    self.fetched.add(line)
                    yield memory.prefetch(buffer, self.algebra.scalar(lanes[0]) + ahead, self.level)

    def _locate(self, buffer: Expr, index: Expr) -> tuple[Expr, Lanes]:
        addresses = self.index(index)
        if buffer.__chandle__() in self.private:
            buffer, width, slots, _ = self.private[buffer.__chandle__()]
            addresses = self.algebra.apply(tirx.Add, self.algebra.apply(tirx.Mul, addresses, constant(width)), slots)
        return buffer, stretch(addresses, self.width)

    def index(self, node: Expr) -> Any:
        """The `Lanes` of an integer expression, or None if it is data that differs between them."""
        if isinstance(node, tirx.IntImm):
            return constant(node.value)
        if isinstance(node, tirx.Var):
            return self.variables.get(node.__chandle__()) or self.algebra.symbol(node)
        if type(node) in OPERATIONS:
            a = self.index(node.a)
            b = a and self.index(node.b)
            if not b:
                return None
            # Divided by a variable, no two lanes would be near.
            is_scattered = isinstance(node, tirx.FloorDiv | tirx.FloorMod) and len(a) > 1 and b[0][0]
            return None if is_scattered else self.algebra.apply(type(node), a, b)
        if (
            isinstance(node, tvm.ir.TensorLoad)
            and node.ty.dtype == "int64"
            and node.source.__chandle__() not in self.private
        ):
            return self._entries(node.source, self.index(node.indices[0]))
        return None

    def _entries(self, table: Expr, addresses: Lanes | None) -> Lanes | None:
        """Entries of a table of indices are read one by one if lanes share them. Each may then start a dense load,
        which is several times as fast as a gather."""
        if not addresses:
            return None
        are_shared = len(addresses) == 1 or (self.valid and 2 * len(set(addresses)) <= len(addresses))
        return tuple(self.algebra.entry(table, address)[0] for address in addresses) if are_shared else None

    def mask(self, node: Expr, usually: bool | None = None) -> Mask:
        """In the `interior`, the condition is taken to be as it `usually` is."""
        if isinstance(node, tirx.IntImm):
            return Mask(bool(node.value), bool(node.value))
        if isinstance(node, tirx.And):
            return masks.intersection(self.mask(node.a, usually or None), self.mask(node.b, usually or None))
        if isinstance(node, tirx.Not):
            return masks.complement(self.mask(node.a, None if usually is None else not usually), self.width)
        if isinstance(node, tirx.Or):
            return self.mask(tirx.Not(tirx.And(tirx.Not(node.a), tirx.Not(node.b))), usually)
        a, b = self.index(node.a), self.index(node.b)
        if not (a and b):
            return Mask(True, False, type(node)(self.value(node.a), self.value(node.b)))
        if isinstance(node, tirx.EQ | tirx.NE):
            equal = tirx.And(tirx.LE(node.a, node.b), tirx.LE(node.b, node.a))
            return self.mask(equal if isinstance(node, tirx.EQ) else tirx.Not(equal))
        gap = self.algebra.apply(tirx.Sub, *((a, b) if isinstance(node, tirx.LT | tirx.LE) else (b, a)))
        if isinstance(node, tirx.LE | tirx.GE):
            gap = self.algebra.apply(tirx.Sub, gap, constant(1))
        if self.interior and usually is not None and self.interior.assume(gap, negative=usually):
            return Mask(usually, usually)
        return masks.negative(self.algebra, gap, self.vector_bits)

    def value(self, node: Expr) -> Expr:
        """An expression, as a vector of all the lanes' values."""
        dtype = f"{node.ty.dtype}x{self.width}"
        if isinstance(node, tirx.IntImm | tirx.FloatImm) or (isinstance(node, tirx.Var) and node.ty.dtype != "int64"):
            return tirx.Broadcast(node, self.width)
        if isinstance(node, tirx.Var):
            return self.algebra.vector(self.index(node), self.width)
        if isinstance(node, tvm.ir.TensorLoad):
            private = self.private.get(node.source.__chandle__())
            if self.index(node.indices[0]) is None:
                return memory.gather(node.source, self.value(node.indices[0]), self.valid)
            buffer, addresses = self._locate(node.source, node.indices[0])
            column = self.columns.read(buffer, private.width, addresses) if private and self.columns else None
            if column is not None:
                return column
            if private:
                return memory.load(self.algebra, buffer, addresses, valid=True, aligned=True)
            reading = self._maskable(buffer)
            return memory.load(self.algebra, buffer, addresses, self.valid, self.aligned, reading, self.interior)
        if isinstance(node, tirx.Cast):
            return tirx.Cast(dtype, self.value(node.value))
        if isinstance(node, tirx.Select):
            return self._choose(node.condition, node.true_value, node.false_value, lazy=False)
        if isinstance(node, tvm.ir.Call) and node.op.name.endswith("if_then_else"):
            return self._choose(*node.args, lazy=True)  # type: ignore[misc]
        if isinstance(node, tvm.ir.Call):
            return tirx.call_intrin(dtype, node.op, *map(self.value, node.args))
        return type(node)(self.value(node.a), self.value(node.b))

    def _choose(self, condition: Expr, yes: Expr, no: Expr, lazy: bool) -> Expr:
        """A `lazy` choice must not fault on the side that it does not take."""
        # It either guards a read, or puts an exception before one.
        mask = self.mask(condition, not found_in(no, tvm.ir.TensorLoad) if lazy else None)
        if mask.some is False or mask.every is True:
            return self.value(yes if mask.some else no)
        masked = lazy and mask.vector is not None
        chosen = (self._only(mask) if masked else self).value(yes)
        otherwise = (replace(self, valid=False, reading=None) if masked else self).value(no)
        if mask.vector is not None and mask.some is not True and not isinstance(otherwise, tirx.Broadcast):
            # With this, the code for `no` appears only once.
            skipped = tirx.Broadcast(tirx.const(0, str(yes.ty.dtype)), self.width)
            return tirx.Select(mask.lanes(self.width), tirx.if_then_else(mask.some, chosen, skipped), otherwise)
        if mask.vector is not None:
            chosen = tirx.Select(mask.vector, chosen, otherwise)
        return chosen if mask.some is True else tirx.if_then_else(mask.some, chosen, otherwise)
