"""Turns results into rich renderables, for the command line, the terminal browser and notebooks."""
