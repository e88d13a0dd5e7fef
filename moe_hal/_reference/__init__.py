"""The ops in float64, the contract's tolerances, and the probes that compare a kernel with them."""
