"""The gate as pytest tests."""
