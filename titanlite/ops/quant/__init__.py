"""8-bit formats, and a linear layer that computes in them."""
