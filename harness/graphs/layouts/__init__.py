"""One small driver for each way of cutting a model into graphs."""
