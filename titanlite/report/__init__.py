"""`titanlite report`: many runs side by side, as text, as JSON, or as a page."""
