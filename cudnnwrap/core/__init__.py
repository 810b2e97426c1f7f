"""Floor 0: the vocabulary and the logic that both backends share."""
