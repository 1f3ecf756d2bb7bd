"""The one decoder and its parts, written as single-device maths."""
