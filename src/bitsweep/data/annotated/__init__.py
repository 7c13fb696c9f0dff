"""Images with boxes or masks: COCO JSON, YOLO label files and PNG masks."""
