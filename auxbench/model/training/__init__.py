"""Training: the optimization loop, recipes and their presets, and the stages that a method lists."""
