"""The bits that a row may carry above its token ids. `loader.to_microbatch` reads and clears them."""

UNCOUNTED = 1 << 31
"""The token is read, and adds nothing to the loss: it is a prompt's, or padding."""
STARTS = 1 << 32
"""An example starts here. In a row that starts with one, no other token ends a document."""
ID_BITS = UNCOUNTED - 1
