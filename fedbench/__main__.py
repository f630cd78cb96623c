"""`python -m fedbench` is the `fedbench` command."""

import sys

from fedbench.cli.main import main

sys.exit(main())
