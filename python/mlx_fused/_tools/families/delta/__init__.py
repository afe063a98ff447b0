"""The step of a gated delta layer."""
