"""The user's own job: guarded, watched or checked. Needs only torch and the standard library."""
