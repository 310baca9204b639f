"""`python -m linfuse`."""

from linfuse._cli import main

raise SystemExit(main())
