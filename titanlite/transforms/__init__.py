"""What is done to a model on one device, from outside: LoRA, 8 bits, recompute and compile."""
