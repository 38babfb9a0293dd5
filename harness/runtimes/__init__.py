"""Opens what ships. Each module here opens one kind of artefact, and names its class as `RUNTIME`."""
