"""The layers' dense matrix products. Large ones on a CPU are ours, and the others the array library's."""

import math

from ..core.plan import Plan, Spec
from ..frontends.libraries import Array
from ..ops import MatrixProduct
from . import array_ops
from .function import public

WORTH_A_KERNEL = 2**26  # Fewer multiply-adds take under a millisecond in any library.
THIN = 32  # A product with a shorter side mostly waits for memory, and copying its panels would not pay.


@public("a", "b", listed=False)
def matrix_product(a: Spec, b: Spec, order: str) -> Plan:
    batch, groups, terms, columns = b.shape
    op = MatrixProduct(b.dtype, batch, groups, a.shape[order.index("i")], columns, int(terms), order)
    return Plan.of(op, ("a", "b"))


def by_filters(filters: Array, columns: Array) -> Array:
    """`(groups, rows, terms)` times `(N, groups, terms, columns)`."""
    if _is_ours(filters, columns, filters.shape[1]):
        return matrix_product(filters, columns, "gik")
    return array_ops.product(filters, columns)


def of_pixels(features: Array, others: Array) -> Array:
    """The products of the pixels of `(N, C, groups, rows)` with those of `(N, groups, C, columns)`."""
    if _is_ours(features, others, features.shape[3]):
        return matrix_product(features, others, "nkgi")
    return array_ops.product(array_ops.permuted(features, 0, 2, 3, 1), others)


def _is_ours(a: Array, b: Array, rows: int) -> bool:
    """A graph keeps the library's product, which its compiler or its runtime knows."""
    if not array_ops.are_plain(a, b) or not array_ops.backend_of(b).multiplies_matrices:
        return False
    return a.dtype.itemsize >= 4 and min(rows, *b.shape[2:]) >= THIN and rows * math.prod(b.shape) >= WORTH_A_KERNEL
