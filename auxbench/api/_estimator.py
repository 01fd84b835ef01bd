"""The classifier with scikit-learn's interface. Importing this module loads torch and scikit-learn."""

from auxbench.model.classifier.estimator import FewShotClassifier

__all__ = ["FewShotClassifier"]
