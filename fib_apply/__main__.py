import sys

from fib_apply.cli import main

if __name__ == "__main__":
    sys.exit(main())
