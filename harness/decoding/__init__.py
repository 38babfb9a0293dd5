"""The one decode loop and its rules, over any graphs."""
