"""One module for each way in which quantisers spell a checkpoint. Each turns its config into a `Reader`."""
