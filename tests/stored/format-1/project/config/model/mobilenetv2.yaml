source: timm:mobilenetv2_100.ra_in1k
