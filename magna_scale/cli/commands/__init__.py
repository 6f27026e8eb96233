"""One file for each command, with a function of its name that takes the parsed config. ``cli.keys`` lists them."""
