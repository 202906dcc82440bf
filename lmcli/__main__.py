"""`python -m lmcli`, which is how torchrun starts it."""

from lmcli.cli.main import main

if __name__ == "__main__":
    main()
