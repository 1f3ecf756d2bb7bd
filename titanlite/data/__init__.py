"""The data pipeline, which turns text into the rows of each step."""
