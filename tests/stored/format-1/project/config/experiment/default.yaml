# The sweep as config.yaml describes it.
{}
