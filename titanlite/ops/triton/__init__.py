"""Triton kernels for sm_80 and later. Import this only once they have been chosen.

Every grid is static, nothing reads the host, sums are fp32 in a fixed order with no atomics, and
offsets that can pass 2^31 are 64-bit.
"""
