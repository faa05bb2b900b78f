"""`fxlab exec`: the user's own script, guarded or watched. Needs only torch and the standard library."""
