"""The command line: parse, call a stage, print. The only code that knows the terminal."""
