"""All that runs under Lightning: the two modules, the trainer and its callbacks."""
