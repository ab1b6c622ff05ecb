"""`python -m quickwood` is the `quickwood` command."""

from quickwood.cli import main

main()
