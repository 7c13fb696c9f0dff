source: timm:densenet121.ra_in1k
