"""Triton reads a kernel's source, and finds the names in it only among a module's globals."""

import triton
import triton.language as tl


@triton.jit
def increment(values, COUNT: tl.constexpr):
    places = values + tl.arange(0, COUNT)
    tl.store(places, tl.load(places) + 1)
