"""The process and its machine: the process group, signals, the watchdog and the device."""
