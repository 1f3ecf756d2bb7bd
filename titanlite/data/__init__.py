"""From text to the rows of a step."""
