"""The ways in which a plan has a run depart from the loop as written."""
