"""Audits, recordings and stored traces."""
