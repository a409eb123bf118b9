"""An eager run that goes on from a candidate's anchors. docs/tolerances.md gives the method."""
