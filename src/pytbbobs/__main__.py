"""`python -m pytbbobs`."""

from pytbbobs._cli.commands import main

if __name__ == "__main__":
    main()
