"""Graphs on any back end, their layouts, their export and their lint."""
