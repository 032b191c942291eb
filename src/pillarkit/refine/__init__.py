"""The second stage: RoI-aware pooling of each proposal's points, then a small network that corrects box and score."""
