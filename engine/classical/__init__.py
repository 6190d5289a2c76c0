"""Hand-made features and scikit-learn classifiers: the score that a network has to beat."""
