"""Models that embed or classify: which task a checkpoint is for, and the head that it ends in."""
