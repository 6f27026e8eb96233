"""Running a trained network: exact evaluation, Correct & Smooth, and the Predictor."""
