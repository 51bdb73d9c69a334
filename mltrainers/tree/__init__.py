"""Training and prediction of tree ensembles on arrays, for every backend."""
