"""Every use of Numba's internals: decorators, the compile cache, structs and SIMD."""
