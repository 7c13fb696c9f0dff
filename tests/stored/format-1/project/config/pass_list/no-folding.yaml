# Constants that no kernel took are computed on every call.
base: O3
remove: [fold_constants]
