"""Run experiments in throwaway processes."""
