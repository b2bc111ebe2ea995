"""Where each forget token is to end, and how far a run goes."""
