"""How a change to torch is made, listed and taken back. Nothing here knows what any patch is for."""
