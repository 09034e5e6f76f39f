"""The search for an `Eigenbasis`, from a Laplace approximation that is built on the host."""
