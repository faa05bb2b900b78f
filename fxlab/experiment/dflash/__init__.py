"""The incident's workload: a DFlash drafter (arXiv 2602.06036). No CUDA path here has run on a GPU."""
