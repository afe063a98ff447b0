"""The mixture-of-experts epilogue."""
