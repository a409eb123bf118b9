"""Attaches an audit's probes to what the user watches."""
