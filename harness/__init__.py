"""Checks that the speech or seq2seq model you ship is the model you trained."""
