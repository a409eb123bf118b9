"""Answers a plan with a trace."""
