"""`python -m nxgraph`."""

from nxgraph.cli import main

if __name__ == "__main__":
    main()
