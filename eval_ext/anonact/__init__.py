"""AnonAct (arXiv 2411.02631): steering a model towards what it was made to forget."""
