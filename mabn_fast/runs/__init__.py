"""The run folder and its stored formats. Internal."""
