"""What a run reports: each step's statistics, the loggers, the profiler and the run folder."""
