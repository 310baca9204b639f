import argparse
import sys

from linfuse.bench import command

parser = argparse.ArgumentParser(prog="python -m linfuse.bench", description=command.__doc__)
command.add_arguments(parser)
sys.exit(command.run(parser.parse_args()))
