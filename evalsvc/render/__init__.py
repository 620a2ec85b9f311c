"""Render reports and gate results as text, Markdown, JUnit XML and HTML."""
