"""The experts of a decoding step."""
