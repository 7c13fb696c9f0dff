# Direct convolutions only.
base: O3
remove: [use_winograd]
