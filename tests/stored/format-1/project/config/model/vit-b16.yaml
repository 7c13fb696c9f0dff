source: hf:google/vit-base-patch16-224
