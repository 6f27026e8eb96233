"""The commands other than fit, each as a library function."""
