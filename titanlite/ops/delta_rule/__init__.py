"""The gated delta rule: its operator, its chunked form, and flash-linear-attention's kernels."""
