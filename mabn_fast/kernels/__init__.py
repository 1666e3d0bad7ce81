"""The primitives, once for each back end. Internal."""
