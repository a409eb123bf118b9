"""Records op tapes, from which the checker tells the cause of a fault."""
