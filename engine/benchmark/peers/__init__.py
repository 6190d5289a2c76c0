"""The same jobs in Keras and PyTorch. Each module is a program that takes one JSON job."""
