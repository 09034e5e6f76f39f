"""A traced loop, the passes that rewrite it and the strategies that run it."""
