"""Models that find objects: their heads, their boxes' labels, and mAP."""
