"""Backbones and self-supervised heads. Internal."""
