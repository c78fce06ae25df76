"""`python -m tokenjet` is the `tokenjet` command."""

from tokenjet.cli import main

if __name__ == "__main__":
    main()
