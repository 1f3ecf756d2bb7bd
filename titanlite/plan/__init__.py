"""`titanlite plan`: what a job needs, from a trace of its real step on fake tensors."""
