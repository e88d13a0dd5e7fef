"""`python -m moe_hal <command>`."""

import sys

from moe_hal._cli import main

if __name__ == "__main__":
    sys.exit(main())
