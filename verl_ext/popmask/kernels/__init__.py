"""Ways to compute attention, short convolutions and the gated delta rule on a tree."""
