"""A recording and a runtime give a trace. A runtime's files are compared with the reference's whole."""
