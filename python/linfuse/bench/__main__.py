import sys

from linfuse.cli import main

sys.exit(main(["bench", *sys.argv[1:]]))
