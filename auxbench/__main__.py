"""Entry point for `python -m auxbench`."""

from auxbench.cli import main

if __name__ == "__main__":
    main(prog_name="auxbench")
