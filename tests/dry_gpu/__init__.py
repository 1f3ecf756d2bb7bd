"""The dry GPU: PyTorch's real CUDA path on a machine with no card. CONTRIBUTING.md has its manual."""
