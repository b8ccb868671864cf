"""Altair charts. Rows are reduced in the engine that holds them, and lines are our own."""
