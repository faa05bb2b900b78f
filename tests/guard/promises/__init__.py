"""What the guard promises, in a file for each patch.

test_guard.py runs each `case_` function in a process of its own, on each torch.
"""
