"""Torch as it comes."""
