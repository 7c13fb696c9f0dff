source: hf:google-bert/bert-base-uncased
