"""The HTML page about a fit."""
