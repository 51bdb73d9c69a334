"""SIMD operations for kernels, as portable LLVM code.

A :class:`Vector` has ``LANES`` or ``WIDE_LANES`` float64 lanes. The function that creates it fixes
the width (``load`` or ``load_wide``, ``splat`` or ``splat_wide``); all others accept either.
"""

from mltrainers.kernels.compiler.simd.arithmetic import (
    exp2_from_low_bits,
    get_exponent,
    get_lane,
    make_vector,
    maximum,
    multiply_add,
    reduce_max,
    reduce_sum,
    round_to_float32,
    select,
    set_low_byte,
    sort_pair,
    splat,
    splat_wide,
    where,
)
from mltrainers.kernels.compiler.simd.comparison import (
    LANES_32BIT,
    apply_split,
    count_less_equal,
    get_less_equal_bits,
)
from mltrainers.kernels.compiler.simd.memory import (
    load,
    load_deinterleaved,
    load_masked,
    load_pair_twice,
    load_pair_with_count,
    load_wide,
    prefetch,
    store,
    store_masked,
    store_pair,
)
from mltrainers.kernels.compiler.simd.tile import accumulate_tile
from mltrainers.kernels.compiler.simd.vector import LANES, WIDE_LANES, Mask, Vector, round_up

__all__ = [
    "LANES",
    "LANES_32BIT",
    "WIDE_LANES",
    "Mask",
    "Vector",
    "accumulate_tile",
    "apply_split",
    "count_less_equal",
    "exp2_from_low_bits",
    "get_exponent",
    "get_lane",
    "get_less_equal_bits",
    "load",
    "load_deinterleaved",
    "load_masked",
    "load_pair_twice",
    "load_pair_with_count",
    "load_wide",
    "make_vector",
    "maximum",
    "multiply_add",
    "prefetch",
    "reduce_max",
    "reduce_sum",
    "round_to_float32",
    "round_up",
    "select",
    "set_low_byte",
    "sort_pair",
    "splat",
    "splat_wide",
    "store",
    "store_masked",
    "store_pair",
    "where",
]
