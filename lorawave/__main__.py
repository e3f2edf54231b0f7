"""`python -m lorawave` is the `lorawave` command."""

from lorawave.cli import main

if __name__ == "__main__":
    main()
