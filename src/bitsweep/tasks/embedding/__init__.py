"""Models that give a vector: its pooling, and the recall of its neighbours."""
