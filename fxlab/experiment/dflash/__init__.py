"""The incident's workload: a DFlash drafter (arXiv 2602.06036). It has run on one GPU, but not on several."""
