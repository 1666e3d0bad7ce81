"""Settings, stages, evaluation, run folders and reports. Internal."""
