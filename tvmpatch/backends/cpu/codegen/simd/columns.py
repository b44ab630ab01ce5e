"""Transposing vectors in registers."""

from tvm import tirx

from tvmpatch.lowering.nests import integer

from .lanes import Expr, Lanes, shuffle

FEWEST = 4  # Picking from fewer rows is as fast with no shared work.


class Columns:
    """Reads across the rows of a private buffer by interleaving them in pairs, those in pairs, and so on. Neighbouring
    reads share most of those shuffles, so each is computed once, by a statement in `bindings`; left to LLVM, they would
    be specialised before they were merged."""

    def __init__(self) -> None:
        self.bindings: list[tirx.Stmt] = []
        self._known: dict[tuple[int, ...], Expr] = {}

    def read(self, buffer: Expr, width: int, addresses: Lanes) -> Expr | None:
        """Read those addresses of a buffer of vectors. This gives None unless they are known, and lie in enough of its
        rows."""
        places = [divmod(offset, width) for _, offset in addresses]
        if any(base for base, _ in addresses) or len({row for row, _ in places}) < FEWEST:
            return None
        count = int(buffer.ty.shape[0]) // width
        group = min(width, 1 << (count - 1).bit_length())

        def zipped(start: int, rows: int, part: int) -> Expr:
            """One of the `rows` vectors that hold that many rows, lane by lane."""
            if rows == 1:
                return tirx.BufferLoad(buffer, [tirx.Ramp(integer(min(start, count - 1) * width), integer(1), width)])
            key = (buffer.__chandle__(), start, rows, part)
            if key not in self._known:
                half = rows // 2
                halves = [zipped(at if at < count else start, half, part // 2) for at in (start, start + half)]
                lanes = range(part % 2 * width // 2, (part % 2 + 1) * width // 2, half)
                value = shuffle(halves, [side + lane + i for lane in lanes for side in (0, width) for i in range(half)])
                self._known[key] = tirx.Var("rows", value.ty)
                self.bindings.append(tirx.Bind(self._known[key], value))
            return self._known[key]

        holders = [(row - row % group, lane * group // width) for row, lane in places]
        used = list(dict.fromkeys(holders))
        picks = [
            used.index(held) * width + (lane * group + row % group) % width
            for held, (row, lane) in zip(holders, places)
        ]
        return shuffle([zipped(start, group, part) for start, part in used], picks)
