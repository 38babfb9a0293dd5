"""The things that are compared: each turns a case into a trace."""
