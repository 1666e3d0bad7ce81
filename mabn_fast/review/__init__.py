"""Checking sites on a few labels: which images to ask for, the folder that asks, and what its answers say."""
