"""Tools for a user's own job: `check` and `exec` in check/, and `triage` in triage/."""
