# Requantization in integers, as on hardware without floats.
base: O3
add:
  - {name: lower_integers, args: {requantization: fixed}}
