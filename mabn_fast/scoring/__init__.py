"""Scoring a method on a dataset, an adapter's answers against targets, and a site against a few labels."""
