"""One config translation and weight-name map for each model family."""
