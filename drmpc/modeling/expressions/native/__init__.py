"""Compiles tapes to machine code, through the LLVM that Numba brings."""
