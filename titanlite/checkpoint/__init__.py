"""Weights on disk: our checkpoints, Hugging Face's and torchtitan's."""
