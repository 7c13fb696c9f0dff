"""Models that give each pixel a class: their masks, and mean IoU."""
