cores: all
# A failed combination leaves the others running.
keep-going: true
# After a kill, the same command carries on. bitsweep's own lock dies with its process.
rerun-incomplete: true
nolock: true
# The default starts a solver whenever jobs compete, which takes longer than many of them do.
scheduler: greedy
