"""Experiments that are neither a hazard nor a benchmark arm. Each runs in a throwaway process."""
