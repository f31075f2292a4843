"""``python -m surroundlab``."""

from surroundlab.cli.app import main

if __name__ == "__main__":
    main()
