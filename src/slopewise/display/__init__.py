"""Estimates as text, sentences, charts and a report."""
