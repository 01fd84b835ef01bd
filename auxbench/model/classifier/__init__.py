"""`fit` and `predict`: a classifier for custom classes, which needs no benchmark."""
