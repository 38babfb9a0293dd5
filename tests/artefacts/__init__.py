"""Makes the artefacts that users bring: other tools' exports, quantised graphs and rewrites."""
