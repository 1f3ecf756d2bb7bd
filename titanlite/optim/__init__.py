"""The update: optimizers, parameter groups, schedules and the skip policy."""
