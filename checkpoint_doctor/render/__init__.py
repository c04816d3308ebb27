"""Turns a document into text, Markdown or HTML."""
