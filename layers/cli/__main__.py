"""`python -m layers.cli`, for a checkout that is not installed."""

import sys

from layers.cli import main

sys.exit(main())
