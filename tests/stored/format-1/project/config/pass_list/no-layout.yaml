# Each kernel packs its input and unpacks its result.
base: O3
remove: [cancel_layouts]
