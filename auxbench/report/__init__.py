"""Rendering of command output: plain text, CSV, Markdown, LaTeX, HTML and plots."""
