"""The command line: one small module for each command, with `add_arguments(parser)` and `main(arguments)`."""
