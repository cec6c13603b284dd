"""Looking at a trained model and at its run."""
